"""Turns one FX node into a fragment of the IR, for given shapes."""

import struct
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from wick import _native, _ops
from wick._compile import draws, moving, nodes, strided
from wick._ops.lowered import OFFSET, SEED, Argument, Fresh, Input, Lowered, Result, TensorMeta

aten = torch.ops.aten

_INPUT, _CONSTANT, _CAST, _ADD, _MUL = map(_native.OPS.index, ("input", "constant", "cast", "add", "mul"))

_COUNTER = TensorMeta(torch.int64, (), ())

# What eager raises for a call that it refuses.
_EAGER_ERRORS = (RuntimeError, ValueError, TypeError, IndexError)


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


class Settings(NamedTuple):
    on_cpu: bool
    fused_random: bool


class Fragment(NamedTuple):
    """Its graph's inputs are the node's operands, less the numbers that are known, and then the `extras`."""

    graph: _native.Graph
    limits: tuple[tuple[float, ...] | None, ...]  # for each of the former
    # A draw; SEED or OFFSET, which all fragments share; or None, for the count of random values made before.
    extras: tuple[draws.Draw | int | None, ...]
    # Eager's strides for each of the node's results, which are the graph's outputs; or None for no tensor.
    results: tuple[tuple[int, ...] | None, ...]
    random_count: int


def operands_of(node: Node) -> list[Node]:
    operands = node.all_input_nodes
    if node.target in strided.READS and (base := nodes.owner(operands[0])) not in operands:
        return [*operands, base]
    return operands


def kind_of(node: Node) -> Hashable:
    """Equal for nodes that have the same fragment whenever their operands are alike."""
    if node.target in strided.OPS or moving.position_of(node):
        return node
    # No argument of an op is a slice, and unlike a number's value its text tells 1 from 1.0.
    places = {operand: slice(index) for index, operand in enumerate(node.all_input_nodes)}
    return node.target, repr((map_arg((node.args, node.kwargs), places.__getitem__), _known(node)))


def fragment(node: Node, settings: Settings, *operands: tuple[Any, ...]) -> Fragment:
    """An operand is (dtype's code, shape, eager's strides), or (number, whether it is an input).

    The result of a write is its target's new value.
    """
    builder = _Builder(settings)
    for source, operand in zip(operands_of(node), operands, strict=True):
        builder.declare(source, operand)
    try:
        results = list(_flatten(builder.evaluate(node), nodes.example(node)))
    except _EAGER_ERRORS as error:
        raise RefusedError(node) from error
    for result in filter(None, results):
        builder.graph.output(result.id)
    inputs = [value for value in builder.values.values() if isinstance(value, Value | Number)]
    return Fragment(
        builder.graph,
        tuple(value.limits if isinstance(value, Number) else () for value in inputs),
        tuple(builder.extras),
        tuple(result.meta.strides if result else None for result in results),
        builder.random_count,
    )


def _flatten(result: Any, example: Any) -> Iterator[Value | None]:
    if isinstance(example, list | tuple):
        for pair in zip(result, example, strict=True):
            yield from _flatten(*pair)
    else:
        yield result


class _Builder:
    def __init__(self, settings: Settings) -> None:
        self.graph = _native.Graph()
        self.values: dict[Node, Any] = {}
        self.extras: list[draws.Draw | int | None] = []
        self.random_count = 0
        self._on_cpu = settings.on_cpu
        self._draws_ahead = settings.on_cpu and not settings.fused_random

    def declare(self, node: Node, operand: tuple[Any, ...]) -> None:
        match operand:
            case dtype, shape, strides:
                meta = TensorMeta(_ops.TORCH_DTYPES[dtype], shape, strides)
                self.values[node] = Value(self._input(meta), meta)
            case number, True:
                self.values[node] = Number(self._input(TensorMeta(_dtype_of(number), (), ())), number)
            case number, False:
                self.values[node] = number

    def evaluate(self, node: Node) -> Any:
        args = tuple(map(self._resolve, node.args))
        kwargs = {name: self._resolve(value) for name, value in node.kwargs.items()}
        if node.target in strided.OPS:
            return self._strided(node, args, kwargs)
        if self._draws_ahead and draws.can_draw_ahead(node):
            return self._draw(draws.draw(node.target, _fix(args), _fix(kwargs)))
        if node.target is aten.narrow.default:
            _fix(args[3])
        return self._at_moving_position(node, args) or self._lower(node, args, kwargs)

    def _resolve(self, argument: Any) -> Any:
        if isinstance(argument, Node):
            return self.values[argument]
        return [*map(self._resolve, argument)] if isinstance(argument, list | tuple) else argument

    def _lower(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = nodes.op_of(node)
        if op is aten.narrow.default:
            op, args = aten.slice.Tensor, _narrow_as_slice(args[0], *_fix(args[1:]))
        leaves = [
            leaf for item in (*args, *kwargs.values()) for leaf in (item if type(item) is list else [item])
        ]
        numbers = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Number)}
        lowered = _ops.lower(
            op,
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
        if nodes.is_write(node):
            new = [Value(outputs[output], args[0].meta) for _, output in lowered.writes]
            return new[0] if new else args[0]
        return _result(lowered.result, outputs, leaves)

    def _inline(self, lowered: Lowered, leaves: list[Any]) -> tuple[int, ...]:
        operands = [self._operand(source, leaves) for source in lowered.inputs]
        self.random_count = lowered.random_count
        return self.graph.inline(lowered.fragment, operands)

    def _operand(self, source: Input, leaves: list[Any]) -> int:
        if source.leaf == SEED:
            return self._extra(SEED, _COUNTER)
        if source.leaf == OFFSET:
            made = self._extra(None, _COUNTER)
            return made if self._on_cpu else self.graph.add(_ADD, [self._extra(OFFSET, _COUNTER), made], [])
        leaf = leaves[source.leaf]
        if isinstance(leaf, Value):
            return leaf.id
        if isinstance(leaf, Number) and source.limits:
            leaf.restrict(*source.limits)
        number = leaf.id if isinstance(leaf, Number) else self._constant(leaf)
        return self.graph.add(_CAST, [number], [_ops.TORCH_DTYPES.index(source.dtype)])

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
        whole = self.values[base]
        if not reads:
            return Value(
                strided.write(self.graph, whole.id, whole.meta, args[1].id, strides, offset), whole.meta
            )
        window = strided.read(self.graph, whole.id, whole.meta, sizes, strides, offset)
        if not nodes.is_view(node):
            strides = nodes.row_major(sizes)
        return Value(window, TensorMeta(whole.meta.dtype, tuple(sizes), tuple(strides)))

    def _at_moving_position(self, node: Node, args: tuple[Any, ...]) -> Value | None:
        source = moving.position_of(node)
        position = source and self.values[source]
        window = isinstance(position, Number) and moving.window(node, _plain(args))
        if not (window and isinstance(position, Number)):
            return None
        # A negative position counts from the end.
        first = -window.axis_size if position.value < 0 else 0
        if not first <= position.value <= first + window.last_position:
            return None
        position.restrict(first, first + window.last_position)
        place = self.graph.add(_ADD, [position.id, self._constant(-first)], [])
        offset = self.graph.add(_MUL, [place, self._constant(window.pitch)], [])
        if moving.writes(node):
            return Value(window.write(self.graph, args[0].id, args[1].id, offset), window.result)
        return Value(window.read(self.graph, args[0].id, offset), window.result)

    def _draw(self, draw: draws.Draw) -> Value:
        return Value(self._extra(draw, draw.meta), draw.meta)

    def _extra(self, source: draws.Draw | int | None, meta: TensorMeta) -> int:
        self.extras.append(source)
        return self._input(meta)

    def _input(self, meta: TensorMeta) -> int:
        return self.graph.add(_INPUT, [], [_ops.TORCH_DTYPES.index(meta.dtype), *meta.shape, *meta.strides])

    def _constant(self, value: bool | int | float) -> int:
        bits = struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else int(value)
        return self.graph.add(_CONSTANT, [], [_ops.TORCH_DTYPES.index(_dtype_of(value)), bits])


def _narrow_as_slice(x: Value, axis: int, start: int, length: int) -> tuple[Any, ...]:
    size = x.meta.shape[axis]
    start += size if start < 0 else 0
    if not 0 <= start <= start + length <= size:
        raise IndexError("narrow leaves its tensor")
    return x, axis, start, start + length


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
