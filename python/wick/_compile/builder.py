"""Turns FX nodes into one graph of the IR, for given shapes."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from wick import _native, _ops
from wick._compile import draws, moving, nodes, strided
from wick._ops.lowered import OFFSET, SEED, Argument, Fresh, Input, Lowered, Result, TensorMeta

aten = torch.ops.aten

_INPUT, _CONSTANT, _CAST, _ADD, _MUL = map(_native.OPS.index, ("input", "constant", "cast", "add", "mul"))

# What eager raises for a call that it refuses.
_EAGER_ERRORS = (RuntimeError, ValueError, TypeError, IndexError)

_MEASURES: dict[Any, Callable[..., int]] = {
    aten.sym_size.int: lambda meta, axis: int(meta.shape[axis]),
    aten.sym_stride.int: lambda meta, axis: int(meta.strides[axis]),
    aten.sym_numel.default: lambda meta: torch.Size(meta.shape).numel(),
}


class RefusedError(Exception):
    """PyTorch has to run this node: Wick lacks it, or eager would raise."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.name)
        self.node = node


@dataclass(frozen=True)
class Value:
    id: int
    meta: TensorMeta


@dataclass(eq=False)
class Number:
    """An input that is a Python number, with what the graph assumes about it."""

    id: int
    value: bool | int | float
    fixed: bool = False
    bounds: tuple[float, float] | None = None

    def restrict(self, low: float, high: float) -> None:
        self.bounds = (max(low, self.bounds[0]), min(high, self.bounds[1])) if self.bounds else (low, high)

    @property
    def limits(self) -> tuple[float, ...] | None:
        """As _native.Signature takes them."""
        return None if self.fixed else self.bounds or ()


def is_arithmetic(node: Node) -> bool:
    """Whether the node makes a number out of numbers and shapes."""
    return nodes.is_number(node) and (
        node.target in _MEASURES or all(map(nodes.is_number, node.all_input_nodes))
    )


class Builder:
    """The graph's inputs are those declared, then on a CPU the `draws`, or else the generator's state."""

    def __init__(self, on_cpu: bool, fused_random: bool) -> None:
        self.graph = _native.Graph()
        self.values: dict[Node, Any] = {}
        self.inputs: list[Input] = []
        self.draws: list[draws.Draw] = []
        self.written: set[Node] = set()
        self.random_count = 0
        self._on_cpu = on_cpu
        self._draws_ahead = on_cpu and not fused_random
        self._generator: tuple[int, int] | None = None
        self._views: set[Node] = set()

    def declare_tensor(self, node: Node, meta: TensorMeta, strides_in_memory: Sequence[int]) -> None:
        self.values[node] = Value(
            self._input(len(self.inputs), meta._replace(strides=tuple(strides_in_memory))), meta
        )

    def declare_number(self, node: Node, value: bool | int | float) -> None:
        self.values[node] = Number(self._input(len(self.inputs), TensorMeta(_dtype_of(value), (), ())), value)

    def add(self, node: Node) -> None:
        """A view is not read until it is used, since a write may come between."""
        if nodes.is_view(node):
            self._views.add(node)
        else:
            self.get(node)

    def get(self, node: Node) -> Any:
        if node not in self.values:
            try:
                self.values[node] = self._evaluate(node)
            except _EAGER_ERRORS as error:
                raise RefusedError(node) from error
        return self.values[node]

    def _evaluate(self, node: Node) -> Any:
        args = tuple(map(self._resolve, node.args))
        kwargs = {name: self._resolve(value) for name, value in node.kwargs.items()}
        if nodes.is_item(node):
            return args[0][args[1]]
        if is_arithmetic(node):
            return _MEASURES.get(node.target, nodes.op_of(node))(*_fix(args))
        if node.target in strided.OPS:
            return self._strided(node, args, kwargs)
        if self._draws_ahead and draws.can_draw_ahead(node):
            return self._draw(draws.draw(node.target, _fix(args), _fix(kwargs)))
        return self._at_moving_position(node) or self._lower(node, args, kwargs)

    def _resolve(self, argument: Any) -> Any:
        if isinstance(argument, Node):
            return self.get(argument)
        return [*map(self._resolve, argument)] if isinstance(argument, list | tuple) else argument

    def _lower(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves = [
            leaf for item in (*args, *kwargs.values()) for leaf in (item if type(item) is list else [item])
        ]
        numbers = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Number)}
        lowered = _ops.lower(
            nodes.op_of(node),
            _plain(args),
            _plain(kwargs),
            variable_scalars=bool(numbers),
            known=_known(node),
        )
        if lowered is None or (lowered.writes and not nodes.is_write(node)):
            raise RefusedError(node)
        if self._draws_ahead and any(source.leaf == SEED for source in lowered.inputs):
            raise RefusedError(node)
        for index, number in numbers.items():
            number.fixed |= index not in lowered.variable_leaves
        outputs = self._inline(lowered, leaves)
        for _, output in lowered.writes:
            self._write(nodes.first_input(node), outputs[output])
        return _result(lowered.result, outputs, leaves)

    def _inline(self, lowered: Lowered, leaves: list[Any]) -> tuple[int, ...]:
        operands = [self._operand(source, leaves) for source in lowered.inputs]
        self.random_count += lowered.random_count
        return self.graph.inline(lowered.fragment, operands)

    def _operand(self, source: Input, leaves: list[Any]) -> int:
        if source.leaf == SEED:
            return self._generator_state()[0]
        if source.leaf == OFFSET:
            return self.graph.add(_ADD, [self._generator_state()[1], self._constant(self.random_count)], [])
        leaf = leaves[source.leaf]
        if isinstance(leaf, Value):
            return leaf.id
        if isinstance(leaf, Number) and source.limits:
            leaf.restrict(*source.limits)
        number = leaf.id if isinstance(leaf, Number) else self._constant(leaf)
        return self.graph.add(_CAST, [number], [_ops.TORCH_DTYPES.index(source.dtype)])

    def _write(self, target: Node, value: int) -> None:
        self.values[target] = replace(self.values[target], id=value)
        self.written.add(target)
        for view in [view for view in self._views if nodes.owner(view) is target]:
            self.values.pop(view, None)

    def _strided(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        viewed = nodes.first_input(node)
        reads = node.target in strided.READS
        base = nodes.owner(viewed) if reads else viewed
        if not nodes.fills_storage(nodes.example(base)):
            raise RefusedError(node)
        sizes, strides, offset, *_ = _fix([*args[1 if reads else 2 :], kwargs.get("storage_offset")])
        if offset is None:
            offset = 0 if viewed is base else nodes.example(viewed).storage_offset()
        if not isinstance(offset, int):
            raise RefusedError(node)
        whole = self.get(base)
        if not reads:
            return Value(
                strided.write(self.graph, whole.id, whole.meta, args[1].id, strides, offset), whole.meta
            )
        window = strided.read(self.graph, whole.id, whole.meta, sizes, strides, offset)
        if not nodes.is_view(node):
            strides = nodes.row_major(sizes)
        return Value(window, TensorMeta(whole.meta.dtype, tuple(sizes), tuple(strides)))

    def _at_moving_position(self, node: Node) -> Value | None:
        window = moving.window(node)
        position = window and self.get(window.position)
        if not (window and isinstance(position, Number) and 0 <= position.value <= window.last_position):
            return None
        position.restrict(0, window.last_position)
        offset = self.graph.add(_MUL, [position.id, self._constant(window.pitch)], [])
        whole = self.get(nodes.first_input(node)).id
        if window.source:
            result = window.write(self.graph, whole, self.get(window.source).id, offset)
        else:
            result = window.read(self.graph, whole, offset)
        return Value(result, nodes.meta_of(nodes.example(node)))

    def _draw(self, draw: draws.Draw) -> Value:
        self.draws.append(draw)
        return Value(self._input(len(self.inputs), draw.meta), draw.meta)

    def _generator_state(self) -> tuple[int, int]:
        if self._generator is None and self._on_cpu:
            self._generator = self._draw(draws.PHILOX_SEED).id, self._constant(0)
        elif self._generator is None:
            self._generator = (
                self._input(SEED, draws.PHILOX_SEED.meta),
                self._input(OFFSET, draws.PHILOX_SEED.meta),
            )
        return self._generator

    def _input(self, leaf: int, meta: TensorMeta) -> int:
        self.inputs.append(Input(leaf, meta.dtype))
        return self.graph.add(_INPUT, [], [_ops.TORCH_DTYPES.index(meta.dtype), *meta.shape, *meta.strides])

    def _constant(self, value: bool | int | float) -> int:
        bits = struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else int(value)
        return self.graph.add(_CONSTANT, [], [_ops.TORCH_DTYPES.index(_dtype_of(value)), bits])


def _dtype_of(number: bool | int | float) -> torch.dtype:
    return (
        torch.bool if isinstance(number, bool) else torch.int64 if isinstance(number, int) else torch.float64
    )


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) is dict:
        return {name: _map(function, item) for name, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_map(function, item) for item in tree)
    return function(tree)


def _plain_leaf(leaf: Any) -> Any:
    return leaf.meta if isinstance(leaf, Value) else leaf.value if isinstance(leaf, Number) else leaf


def _fixed_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Number):
        leaf.fixed = True
    return _plain_leaf(leaf)


def _plain(arguments: Any) -> Any:
    """The arguments as the lowering takes them."""
    return _map(_plain_leaf, arguments)


def _fix(arguments: Any) -> Any:
    """As `_plain`, for a use that builds each number's present value into the graph."""
    return _map(_fixed_leaf, arguments)


def _known(node: Node) -> Any:
    """The result's metadata where the trace has it for every call, which saves the lowering a fake run."""
    result = nodes.example(node)
    if not all(map(nodes.is_static, nodes.tensors_in(result))):
        return None
    return _map(lambda leaf: nodes.meta_of(leaf) if isinstance(leaf, torch.Tensor) else leaf, result)


def _result(result: Result, outputs: tuple[int, ...], leaves: list[Any]) -> Any:
    if isinstance(result, Fresh):
        return Value(outputs[result.output], result.meta)
    if isinstance(result, Argument):
        return leaves[result.leaf]
    return None if result is None else [_result(item, outputs, leaves) for item in result]
