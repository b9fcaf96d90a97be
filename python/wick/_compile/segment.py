"""A run of compiled nodes, as a segment of a function.

Each node is a call. Calls that differ only in which tensors they take have one kind, and share what `builder`
makes of them.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from wick import _device, _function, _native, _stats
from wick import _torch_private as private
from wick._compile import builder, frozen, nodes
from wick._compile.cuda import programs
from wick._compile.region import Region
from wick._reports import sources
from wick._reports.graphs import note_compile


class Lowerer:
    def __init__(self, settings: builder.Settings, cut_around: Callable[[Node], _native.Function]) -> None:
        self.nodes: list[Node] = []  # by call
        self.settings = settings
        self._cut_around = cut_around
        self._cuts: dict[Node, _native.Function] = {}

    def lower(self, call: int, operands: tuple[_function.Operand, ...]) -> object:
        return _native.call_uninterrupted(self._lower, self.nodes[call], operands)

    def _lower(self, node: Node, operands: tuple[_function.Operand, ...]) -> object:
        with _stats.compiling(), private.plain_dispatch():
            try:
                return builder.lower(node, self.settings, operands).native
            except builder.RefusedError:  # With these arguments PyTorch has to run that node.
                if node not in self._cuts:
                    self._cuts[node] = self._cut_around(node)
                return self._cuts[node]


def describe(
    region: Region, device: torch.device, cut_around: Callable[[Node], _native.Function]
) -> _function.Segment:
    on_cpu, options = device.type == "cpu", region.options
    lowerer = Lowerer(builder.Settings(device, options.fused_random, region.is_standalone), cut_around)
    calls = _Calls(region, lowerer.nodes)
    for node in region.nodes:
        # A view is not read until it is used, since a write may come between.
        if not nodes.is_view(node):
            calls.term(node)
    results = [(calls.term(node), node in region.any_layout) for node in region.outputs]
    writes = [
        (index, calls.term(node)) for index, node in enumerate(region.inputs) if calls.term(node) != index
    ]
    sizes = region.size_inputs()
    parameters = [_parameter(node, region, node in sizes, on_cpu) for node in region.inputs]
    segment = _function.Segment(lowerer, parameters, calls.calls, results, writes, options.precision)
    if device.type == "cuda":
        return segment._replace(delegate=partial(programs.delegate, device))
    if not on_cpu:  # The device tells of its own compiles.
        return segment._replace(delegate=partial(_on_device, region, device.index or 0))
    return segment._replace(
        observer=lambda *arguments: note_compile(region.nodes, arguments),
        weights=frozen.Weights(options.samples),
    )


def _parameter(node: Node, region: Region, is_size: bool, on_cpu: bool) -> _function.Parameter:
    is_frozen = node in region.frozen and not nodes.is_complex(node)  # Its parts are a new view in each call.
    flags = _function.IS_SIZE * is_size | _function.IS_FROZEN * (is_frozen and on_cpu)
    is_reduced = is_frozen and node not in region.in_float
    precision = (
        (region.options.weights or region.options.precision) | region.frozen[node] if is_reduced else 0
    )
    if node not in region.any_layout:
        return _function.Parameter(flags, precision)
    example = nodes.example(node)
    if nodes.is_static(example):
        return _function.Parameter(flags | _function.LISTS_STRIDES, precision, example.stride())
    return _function.Parameter(
        flags | _function.LISTS_AXES, precision, nodes.axis_order(nodes.meta_of(example))
    )


def _on_device(region: Region, index: int, *specialized: Any) -> Callable[..., Any]:
    for node in filter(nodes.is_builtin, region.nodes):
        _device.count_recorded(nodes.op_of(node).name())
    with _stats.compiling():
        return _device.delegate(len(region.inputs), index, *specialized)


class _Calls:
    def __init__(self, region: Region, called: list[Node]) -> None:
        self.calls: list[_function.Call] = []
        self._called = called
        self._term_count = len(region.inputs)
        # A node with several results has a list of their terms, nested as they are.
        self._terms: dict[Node, Any] = {node: term for term, node in enumerate(region.inputs)}
        self._views: defaultdict[Node, list[Node]] = defaultdict(list)
        self._kinds: dict[Hashable, int] = {}

    def term(self, node: Node) -> Any:
        if node not in self._terms:
            self._terms[node] = self._add(node)
            if nodes.is_view(node):
                self._views[nodes.owner(node)].append(node)
        return self._terms[node]

    def _add(self, node: Node) -> Any:
        if nodes.is_item(node):
            return self.term(nodes.first_input(node))[node.args[1]]
        operands = [self.term(operand) for operand in builder.operands_of(node)]
        kind, first = self._kinds.setdefault(builder.kind_of(node), len(self._kinds)), self._term_count
        terms = self._new_terms(nodes.example(node))
        self.calls.append(_function.Call(kind, sources.number_of(node), self._term_count - first, operands))
        self._called.append(node)
        if nodes.is_write(node):
            target = nodes.first_input(node)
            self._terms[target] = terms
            for view in self._views.pop(target, ()):
                del self._terms[view]
        return terms

    def _new_terms(self, example: Any) -> Any:
        if isinstance(example, list | tuple):
            return [self._new_terms(item) for item in example]
        self._term_count += 1
        return self._term_count - 1
