"""Decides who runs each node: a program, or PyTorch between two programs."""

from collections.abc import Collection, Hashable
from enum import Enum, auto
from typing import Any

import torch
from torch.fx import Node

from wick import _function, _ops
from wick._compile import builder, nodes, random_inputs, strided
from wick._compile.cuda.lowering import is_library_call
from wick._compile.region import Region

aten = torch.ops.aten

# The builder lowers them itself.
_WITHOUT_RULES = (*strided.OPS, aten.narrow.default)
# The trace need not show the storage that these keep.
_KEEP_STORAGE = (
    *(getattr(aten, name).default for name in _ops.KEEP_STORAGE),
    aten.as_strided_scatter.default,
)


class Placement(Enum):
    INPUT = auto()
    COMPILED = auto()
    # A view, with no place of its own. Each program that uses it reads it from its base; where a real
    # tensor is needed, PyTorch makes the view, so it aliases and has strides as in eager. Arithmetic on
    # sizes floats too: a program is made for its sizes, so it does that once, while it is built.
    FLOATING = auto()
    PYTHON = auto()


def assign(region: Region, refused: Collection[Node]) -> dict[Node, Placement]:
    placed = dict.fromkeys(region.inputs, Placement.INPUT)
    foreign = _addressed_foreign_storages(region)
    lowers, sizes = _Trials(region), region.size_inputs()
    draws_eagerly = not (region.is_standalone or region.options.fused_random)
    for node in region.nodes:
        if node in refused or node in foreign or (draws_eagerly and random_inputs.is_only_returned(node)):
            placed[node] = Placement.PYTHON
        elif region.is_standalone and (builder.is_arithmetic(node) or builder.is_assertion(node)):
            placed[node] = Placement.COMPILED
        elif builder.is_arithmetic(node) and node.all_input_nodes and sizes.issuperset(node.all_input_nodes):
            placed[node] = Placement.FLOATING
            sizes.add(node)
        else:
            placed[node] = _place(node, placed, lowers)
    return placed


def base(node: Node, placed: dict[Node, Placement]) -> Node:
    return nodes.strip(node, lambda view: placed[view] is Placement.FLOATING)


def _place(node: Node, placed: dict[Node, Placement], lowers: "_Trials") -> Placement:
    if nodes.is_item(node):
        parent = placed[nodes.first_input(node)]
        return Placement.PYTHON if parent is Placement.INPUT else parent
    sources = [placed[base(source, placed)] for source in node.all_input_nodes]
    if builder.is_arithmetic(node):
        # The shapes inside a program are known when it is built, so asking for one need not cut it.
        return Placement.COMPILED if Placement.COMPILED in sources and node.users else Placement.PYTHON
    if node.target in strided.READS and sources[0] is not Placement.COMPILED:
        return Placement.PYTHON
    if not (_is_candidate(node, placed) and lowers(node)):
        return Placement.PYTHON
    return Placement.FLOATING if nodes.is_view(node) else Placement.COMPILED


def _addressed_foreign_storages(region: Region) -> set[Node]:
    """The nodes that hand memory which no program has on to an op that addresses it."""
    addressing = [node for node in region.nodes if node.target in strided.OPS]
    if not addressing:
        return set()
    foreign: set[Node] = set()
    for node in region.nodes:
        if _has_gaps(node) or (
            node.target in _KEEP_STORAGE and _may_be_part(nodes.first_input(node), foreign)
        ):
            foreign.add(node)
    found = {node for node in addressing if _has_gaps(node)}
    pending = [nodes.first_input(node) for node in addressing]
    while pending:
        node = nodes.owner(pending.pop())
        if node in foreign and node not in found:
            found.add(node)
            pending += node.all_input_nodes[:1]
    return found


def _has_gaps(node: Node) -> bool:
    """Whether the trace shows that the node makes more memory than its elements take."""
    return nodes.is_tensor(node) and not nodes.is_view(node) and not nodes.fills_storage(nodes.example(node))


def _may_be_part(node: Node, foreign: Collection[Node]) -> bool:
    return node.op == "placeholder" or nodes.is_view(node) or node in foreign


def _is_candidate(node: Node, placed: dict[Node, Placement]) -> bool:
    results = nodes.tensors_in(nodes.example(node))
    if not (results and nodes.is_builtin(node)):
        return False
    if not (
        _ops.has_rule(nodes.op_of(node))
        or node.target in _WITHOUT_RULES
        or random_inputs.can_draw_ahead(node)
    ):
        return False
    if nodes.mutates(node) and not (nodes.is_write(node) and not results[0].is_conj()):
        return False
    if not all(nodes.is_tensor(source) or nodes.is_number(source) for source in node.all_input_nodes):
        return False
    device = results[0].device
    if device.type == "cuda" and is_library_call(node.target):
        return False
    operands = [source for source in node.all_input_nodes if nodes.is_tensor(source)]
    is_plain = all(nodes.is_plain(result, nodes.is_view(node)) for result in results) and all(
        nodes.is_plain(nodes.example(source), placed[source] is Placement.FLOATING) for source in operands
    )
    return is_plain and all(
        nodes.device_of(source) == device or (device.type != "cpu" and _is_cpu_scalar(source))
        for source in operands
    )


def _is_cpu_scalar(node: Node) -> bool:
    return nodes.device_of(node).type == "cpu" and nodes.example(nodes.owner(node)).dim() == 0


class _Trials:
    """Tries a node alone, at the traced shapes. Should other shapes be refused, the segment is cut then."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._answers: dict[Hashable, bool] = {}

    def __call__(self, node: Node) -> bool:
        settings = builder.Settings(
            nodes.device_of(node), self._region.options.fused_random, self._region.is_standalone
        )
        try:
            operands = [_as_traced(nodes.example(source)) for source in builder.operands_of(node)]
        except nodes.NoHintError:
            return True
        key = builder.kind_of(node), settings, repr(operands)
        if key not in self._answers:
            try:
                builder.lower(node, settings, operands, with_symbols=False)
                self._answers[key] = True
            except builder.RefusedError:
                self._answers[key] = False
        return self._answers[key]


def _as_traced(example: Any) -> tuple[Any, ...]:
    if not isinstance(example, torch.Tensor):
        return nodes.hint(example), True
    return _function.operand_of(nodes.meta_of(example))
