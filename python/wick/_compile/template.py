"""A segment's nodes in the form that `_native.specialize` walks for each new set of shapes.

Values lie in numbered slots: the inputs, and then each step's results in turn. A step is (kind, function,
the slots of its operands, its source's number). Calls that differ only in their operands have one kind,
whose function makes the fragment for a signature that C has not met.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from wick._compile import builder, nodes
from wick._compile.region import Region
from wick._debug import sources

aten = torch.ops.aten

# The kinds of step that C does alone.
_CONSTANT, _ARITHMETIC = -1, -2
_MEASURES = {aten.sym_size.int: -3, aten.sym_stride.int: -4, aten.sym_numel.default: -5}
# C's memo of fragments serves all templates, so their kinds differ.
_kinds = itertools.count()

_ON_NUMBERS: dict[Any, Callable[..., Any]] = {torch.sym_max: max, torch.sym_min: min}


class Template(NamedTuple):
    # For each input that may lie in any layout: eager's strides, or a list of its axes, the fastest first.
    layouts: tuple[tuple[int, ...] | list[int] | None, ...]
    steps: tuple[tuple[int, Any, tuple[int, ...], int], ...]
    outputs: tuple[int, ...]  # the region's, then the new value of each input that is written
    slot_count: int


def is_arithmetic(node: Node) -> bool:
    """Whether the node makes a number out of numbers and shapes."""
    return nodes.is_number(node) and (
        node.target in _MEASURES or all(map(nodes.is_number, node.all_input_nodes))
    )


def make(region: Region, on_cpu: bool) -> tuple[Template, list[int]]:
    """The template, and the indices of the inputs that it writes."""
    writer = _Writer(region, on_cpu)
    for node in region.nodes:
        # A view is not read until it is used, since a write may come between.
        if not nodes.is_view(node):
            writer.slot(node)
    written = [
        index
        for index, node in enumerate(region.inputs)
        if nodes.is_tensor(node) and writer.slot(node) != index
    ]
    outputs = [*region.outputs, *(region.inputs[index] for index in written)]
    slots = tuple(map(writer.slot, outputs))
    layouts = tuple(_layout(node) if node in region.any_layout else None for node in region.inputs)
    return Template(layouts, tuple(writer.steps), slots, writer.slot_count), written


def _layout(node: Node) -> tuple[int, ...] | list[int]:
    example = nodes.example(node)
    return tuple(example.stride()) if nodes.is_static(example) else nodes.axis_order(nodes.meta_of(example))


class _Writer:
    def __init__(self, region: Region, on_cpu: bool) -> None:
        self.steps: list[tuple[int, Any, tuple[int, ...], int]] = []
        self.slot_count = len(region.inputs)
        self._settings = builder.Settings(on_cpu, region.options.fused_random)
        # A node with several results has a list of their slots, nested as they are.
        self._slots: dict[Node, Any] = {node: slot for slot, node in enumerate(region.inputs)}
        self._views: defaultdict[Node, list[Node]] = defaultdict(list)
        self._kinds: dict[Hashable, tuple[int, Callable[..., builder.Fragment]]] = {}
        # A program is made for its sizes, so they need not be its inputs: arithmetic gives known numbers.
        for node in sorted(region.size_inputs(), key=self._slots.__getitem__):
            self._step(_ARITHMETIC, int, [self._slots[node]])
            self._slots[node] = self._new_slots(None)

    def slot(self, node: Node) -> Any:
        if node not in self._slots:
            self._slots[node] = self._add(node)
            if nodes.is_view(node):
                self._views[nodes.owner(node)].append(node)
        return self._slots[node]

    def _add(self, node: Node) -> Any:
        if nodes.is_item(node):
            return self.slot(nodes.first_input(node))[node.args[1]]
        if is_arithmetic(node):
            return self._add_arithmetic(node)
        key = builder.kind_of(node)
        if key not in self._kinds:
            self._kinds[key] = next(_kinds), partial(builder.fragment, node, self._settings)
        self._step(
            *self._kinds[key],
            [self.slot(operand) for operand in builder.operands_of(node)],
            sources.number_of(node),
        )
        slots = self._new_slots(nodes.example(node))
        if nodes.is_write(node):
            target = nodes.first_input(node)
            self._slots[target] = slots
            for view in self._views.pop(target, ()):
                del self._slots[view]
        return slots

    def _add_arithmetic(self, node: Node) -> Any:
        if node.target in _MEASURES:
            tensor, axis = (*node.args, 0)[:2]
            assert isinstance(tensor, Node) and isinstance(axis, int)
            self._step(_MEASURES[node.target], axis % (nodes.example(tensor).dim() or 1), [self.slot(tensor)])
        elif nodes.takes_flat_arguments(node):
            operands = [self.slot(x) if isinstance(x, Node) else self._constant(x) for x in node.args]
            self._step(_ARITHMETIC, _ON_NUMBERS.get(node.target, node.target), operands)
        else:
            operands = [self.slot(operand) for operand in node.all_input_nodes]
            self._step(_ARITHMETIC, nodes.as_function(node, nodes.op_of(node)), operands)
        return self._new_slots(None)

    def _constant(self, value: Any) -> Any:
        self._step(_CONSTANT, value, [])
        return self._new_slots(None)

    def _step(self, kind: int, function: Any, operands: list[int], source: int = 0) -> None:
        self.steps.append((kind, function, tuple(operands), source))

    def _new_slots(self, example: Any) -> Any:
        if isinstance(example, list | tuple):
            return [self._new_slots(item) for item in example]
        self.slot_count += 1
        return self.slot_count - 1
