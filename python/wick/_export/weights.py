"""Quantizes a graph's weights ahead of time, so that its file holds them in place of the floats."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from wick import _native, _quantized
from wick import _torch_private as private
from wick._compile import nodes
from wick._export.programs import Stored
from wick._importance import Importance, key_of
from wick._precision import Precision

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _as_weight(matrix: Tensor) -> Tensor:
    """The second operand of a product, as [batch, columns, channels]."""
    return (matrix if matrix.dim() == 3 and matrix.stride(0) else matrix[(0,) * (matrix.dim() - 2)][None]).mT


def _identity(weight: Tensor) -> Hashable:
    return weight.data_ptr(), weight.dtype, weight.shape, weight.stride()[len(weight) == 1 :]


class Quantizer:
    """Graphs that share one share their weights."""

    def __init__(self, precision: Precision, importance: Importance | None = None) -> None:
        self._precision, self._importance = precision, importance or {}
        # The floats stay, so that no other tensor takes their address.
        self._made: dict[Hashable, tuple[int, Stored, Tensor]] = {}

    def rewrite(self, graph: Graph, stored: dict[Node, Stored]) -> None:
        """`stored` gains the new placeholders. A weight that nothing else reads is left without users."""
        if not self._precision:
            return
        fixed = {node for node, each in stored.items() if not each.is_state}
        for node in graph.nodes:
            is_pure = isinstance(node.target, private.OpOverload) and not nodes.is_random(node)
            if is_pure and node.all_input_nodes and fixed.issuperset(node.all_input_nodes):
                fixed.add(node)
        # Products come first, since a table that one of them reads is quantized whatever its shape.
        for target in (*_PRODUCTS, aten.embedding.default):
            for node in graph.find_nodes(op="call_function", target=target):
                if node not in fixed and not node.kwargs and nodes.example(node).dtype in _DTYPES:
                    with graph.inserting_before(node):
                        self._replace(node, fixed, stored)

    def made(self, name: str, weight: Tensor, is_table: bool = False) -> tuple[int, Stored] | None:
        """The format and the bytes of [batch, columns, channels], unless it stays as it is."""
        key = _identity(weight)
        if not self._precision:
            return None
        if key not in self._made:
            format = _native.choose_format(self._precision, weight.shape[1], weight.shape[2], is_table)
            if format is None or not len(weight):
                return None
            data = _quantized.quantize(
                weight.cpu(), format, self._importance.get(key_of(weight, weight.shape[2]))
            )
            self._made[key] = format, Stored(f"{name}.{_native.FORMATS[format]}", data, False), weight
        return self._made[key][:2]

    def _replace(self, node: Node, fixed: set[Node], stored: dict[Node, Stored]) -> None:
        is_table = node.target is aten.embedding.default
        arguments: Any = node.args
        source, operand = (arguments[1], arguments[0]) if is_table else arguments[-2:]
        while operand not in fixed and _repeats(operand):
            operand = nodes.first_input(operand)
        if operand not in fixed:
            return
        with private.plain_dispatch(), torch.no_grad():
            matrix, name = _evaluate(operand, stored)
            weight = matrix[None] if is_table else _as_weight(matrix)
            if (made := self.made(name, weight, is_table)) is None:
                return
        format, data = made
        with node.graph.inserting_before(next(iter(node.graph.nodes))):
            given = node.graph.placeholder(f"quantized_{len(stored)}")
        with private.faking(nodes.example(node)):
            given.meta["val"] = torch.empty(data.tensor.shape, dtype=torch.uint8, device="cpu")
        stored[given] = data
        if is_table:
            node.target = _quantized.embedding
            node.args = source, given, format, *weight.shape[1:], weight.dtype
        else:
            node.target = _quantized.linear
            node.args = source, given, arguments[0] if len(arguments) == 3 else None, format, weight.shape[1]
        _erase_unused(arguments[0 if is_table else -1])


def _repeats(node: Node) -> bool:
    """Whether the node is a view that only repeats one matrix, as for a batch whose size varies."""
    if not nodes.is_view(node):
        return False
    whole, part = nodes.example(node), nodes.example(nodes.first_input(node))
    facts = [(*each.shape[-2:], *each.stride()[-2:], each.storage_offset()) for each in (whole, part)]
    steps = [
        (size, step)
        for each in (whole, part)
        for size, step in zip(each.shape[:-2], each.stride(), strict=False)
    ]
    return (
        part.dim() >= 2
        and all(map(nodes.is_same_number, *facts))
        and all(nodes.is_same_number(size, 1) or nodes.is_same_number(step, 0) for size, step in steps)
    )


def _evaluate(node: Node, stored: Mapping[Node, Stored]) -> tuple[Tensor, str]:
    """Its value, and the name of the first weight that goes into it."""
    if node in stored:
        return stored[node].tensor.detach(), stored[node].name
    operands = {each: _evaluate(each, stored) for each in node.all_input_nodes}
    args, kwargs = map_arg((node.args, node.kwargs), lambda each: operands[each][0])
    return nodes.op_of(node)(*args, **kwargs), next(iter(operands.values()))[1]


def _erase_unused(node: Node) -> None:
    if not node.users and node.op == "call_function" and nodes.is_tensor(node):
        operands = node.all_input_nodes
        node.graph.erase_node(node)
        for each in operands:
            _erase_unused(each)
