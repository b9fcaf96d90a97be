"""Turns one FX node into a symbolic graph. The sizes that the trace knows are plain numbers in it."""

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from wick import _function, _native, _ops
from wick import _torch_private as private
from wick._compile import moving, nodes, random_inputs, strided
from wick._compile.cuda import lowering as cuda_lowering
from wick._device import is_device
from wick._ops import symbols
from wick._ops.lowered import OFFSET, SEED, Argument, Fresh, Input, Result, TensorMeta
from wick._ops.probes import map_tree, numbered_leaves

aten = torch.ops.aten

_CONSTANT, _CAST, _ADD, _MUL = map(_native.OPS.index, ("constant", "cast", "add", "mul"))
_GATHER, _SCATTER = map(_native.OPS.index, ("gather", "scatter"))

_COUNTER = TensorMeta(torch.int64, (), ())

_MEASURES: dict[Any, Callable[..., Any]] = {
    aten.sym_size.int: lambda x, axis: x.shape[axis],
    aten.sym_stride.int: lambda x, axis: x.strides[axis],
    aten.sym_numel.default: lambda x: math.prod(x.shape),
}
# Any other function of numbers gets them pinned.
ON_SYMBOLS: dict[Any, Any] = {
    **{
        function: function
        for function in (*filter(callable, vars(operator).values()), math.floor, math.ceil, math.trunc, round)
    },
    torch.sym_max: symbols.larger,
    torch.sym_min: symbols.smaller,
    torch.sym_float: symbols.real,
    torch.sym_int: math.trunc,
    torch.sym_sum: sum,
    torch.sym_sqrt: symbols.root,
    **_MEASURES,
}

# What eager raises for a call that it refuses.
_EAGER_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, ArithmeticError)


class RefusedError(Exception):
    """PyTorch has to run this node: Wick lacks it, or eager would raise."""


@dataclass(frozen=True)
class Value:
    id: int
    meta: TensorMeta


@dataclass(eq=False)
class Number:
    """An input that is a Python number, with what the program assumes about it."""

    id: int
    symbol: Any
    fixed: bool = False
    bounds: tuple[Any, Any] | None = None

    def restrict(self, low: float, high: float) -> None:
        self.bounds = (max(low, self.bounds[0]), min(high, self.bounds[1])) if self.bounds else (low, high)
        if not low <= self.symbol <= high:
            raise RefusedError


class Settings(NamedTuple):
    device: torch.device
    fused_random: bool
    is_standalone: bool


def is_assertion(node: Node) -> bool:
    return node.target is aten._assert_scalar.default


def is_arithmetic(node: Node) -> bool:
    """Whether the node makes a number out of numbers and shapes."""
    return nodes.is_number(node) and (
        node.target in _MEASURES or all(map(nodes.is_number, node.all_input_nodes))
    )


def operands_of(node: Node) -> list[Node]:
    operands = node.all_input_nodes
    if node.target in strided.READS and (base := nodes.owner(operands[0])) not in operands:
        return [*operands, base]
    return operands


def kind_of(node: Node) -> Hashable:
    """Equal for nodes that the same symbolic graphs serve, and that mostly need the same one."""
    if node.target in strided.OPS or moving.position_of(node):
        return node
    # No argument of an op is a slice, and unlike a number's value its text tells 1 from 1.0.
    places = {operand: slice(index) for index, operand in enumerate(node.all_input_nodes)}
    text = repr((map_arg((node.args, node.kwargs), places.__getitem__), _known(node), _read_results(node)))
    return (
        node.target,
        text,
        *(nodes.layout_of(nodes.example(operand)) for operand in places if nodes.is_tensor(operand)),
    )


def _read_results(node: Node) -> list[Any]:
    return sorted(user.args[1] for user in node.users if nodes.is_item(user) and user.users)


def lower(
    node: Node, settings: Settings, operands: Sequence[_function.Operand], with_symbols: bool = True
) -> _function.CallGraph:
    """The result of a write is its target's new value."""
    if with_symbols and not all(
        nodes.is_tensor(x) and nodes.is_static(nodes.example(x)) for x in operands_of(node)
    ):
        with suppress(RefusedError):  # Some rules, and some of PyTorch's functions, take only plain numbers.
            return _Builder(settings, with_symbols=True).build(node, operands)
    return _Builder(settings, with_symbols=False).build(node, operands)


def size_of(expression: Any, values: Mapping[Any, Any]) -> Any:
    """A formula of the trace's, where some of its parts have those values."""
    if isinstance(expression, int) or expression in values:
        return values.get(expression, expression)
    function, parts = private.take_apart(expression) or (None, [])
    if function is None:
        raise ValueError(f"wick: the size {expression} is too complex to compute")
    return reduce(ON_SYMBOLS[function], (size_of(part, values) for part in parts))


def _flatten(result: Any, example: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(example, list | tuple):
        for pair in zip(result, example, strict=True):
            yield from _flatten(*pair)
    else:
        yield result, example


def _as_on_gpu(result: Any, example: Any, node: Node) -> Any:
    if not (isinstance(result, Value) and isinstance(example, torch.Tensor)) or nodes.is_write(node):
        return result
    meta = cuda_lowering.as_traced(result.meta, example, nodes.is_view(node))
    if meta is None:
        raise RefusedError
    return Value(result.id, meta)


class _Builder:
    def __init__(self, settings: Settings, with_symbols: bool) -> None:
        self.graph = _function.CallGraph()
        self.values: dict[Node, Any] = {}
        self.random_count = 0
        self._with_symbols = with_symbols
        self._symbols: dict[Hashable, Any] = {}  # by the trace's formulas
        self._device, self._is_standalone = settings.device, settings.is_standalone
        self._on_gpu = settings.device.type == "cuda"
        self._has_own_generator = is_device(settings.device)
        self._fuses_random = settings.fused_random or self._has_own_generator

    def build(self, node: Node, operands: Sequence[_function.Operand]) -> _function.CallGraph:
        for index, (source, operand) in enumerate(zip(operands_of(node), operands, strict=True)):
            self.values[source] = self._declare(index, operand, nodes.example(source), node)
        try:
            answer = self.evaluate(node)
            if any(answer[index] is None for index in _read_results(node)):
                raise RefusedError  # The rule leaves out a result that is wanted after all.
            if self._on_gpu and not cuda_lowering.runs(self.graph.example):
                raise RefusedError
            for result, example in _flatten(answer, nodes.example(node)):
                self._add_result(_as_on_gpu(result, example, node) if self._on_gpu else result)
            numbers = [(index, x) for index, x in enumerate(self.values.values()) if isinstance(x, Number)]
            limits = [(index, None if x.fixed else x.bounds) for index, x in numbers if x.fixed or x.bounds]
            self.graph.finish(limits, self.random_count)
        except _EAGER_ERRORS as error:
            raise RefusedError from error
        return self.graph

    def _declare(self, index: int, operand: _function.Operand, example: Any, user: Node) -> Any:
        if not isinstance(example, torch.Tensor):
            node, symbol = self.graph.number(index, operand)
            return self._as_traced(symbol, example) if node is None else Number(node, symbol)
        node, (dtype, shape, strides) = self.graph.tensor(index, operand)
        if example.is_complex():
            dtype, shape, strides = example.dtype, shape[1:], tuple(stride // 2 for stride in strides[1:])
        shape = tuple(map(self._as_traced, shape, example.shape))
        if self._is_standalone and user.target in strided.OPS:
            strides = nodes.dense_strides(shape, nodes.axis_order(nodes.meta_of(example)))
        elif self._is_standalone:
            strides = nodes.row_major(shape)
        elif nodes.is_static(example) or not self._with_symbols:
            strides = tuple(map(symbols.pinned, strides))
        return Value(node, TensorMeta(dtype, shape, strides))

    def _as_traced(self, symbol: Any, traced: Any) -> Any:
        """What is one variable in the trace is one symbol here."""
        formula = private.expression_of(traced)
        if not self._with_symbols or isinstance(formula, int | float | torch.SymBool):
            return symbols.pinned(symbol)
        if isinstance(formula, torch.SymFloat):
            return symbol
        first = self._symbols.setdefault(formula, symbol)
        return first if first is symbol or first == symbol else symbol

    def _add_result(self, result: Any) -> None:
        if isinstance(result, Value):
            _, shape, strides = result.meta.stacked()
            self.graph.add_tensor_result(
                result.id, nodes.row_major(shape) if self._is_standalone else strides
            )
        elif result is None:
            self.graph.emit("no_result")
        else:
            self.graph.add_number_result(result)

    def evaluate(self, node: Node) -> Any:
        args = tuple(map(self._resolve, node.args))
        kwargs = {name: self._resolve(value) for name, value in node.kwargs.items()}
        if is_assertion(node):
            if not _fix(args[0]):
                raise RefusedError
            return None
        if is_arithmetic(node):
            function = nodes.op_of(node) if node.meta.get("takes_symbols") else ON_SYMBOLS.get(node.target)
            return function(*_shaping(args)) if function else nodes.op_of(node)(*_fix(args), **_fix(kwargs))
        if node.target in strided.OPS:
            return self._strided(node, args, kwargs)
        if not (self._fuses_random or self._on_gpu) and random_inputs.can_draw_ahead(node):
            drawn = random_inputs.of_call(node.target, _fix(args), _fix(kwargs))
            return Value(self.graph.extra(drawn, drawn.meta.stacked()), drawn.meta)
        if node.target is aten.narrow.default:
            _shaping(args[3])
        try:
            return self._at_moving_position(node, args) or self._lower(node, args, kwargs)
        except RefusedError:
            counts = (math.prod(x.meta.shape) for x in self.values.values() if isinstance(x, Value))
            if not self._is_standalone or all(counts):
                raise
            return map_tree(self._without_elements, nodes.example(node))

    def _without_elements(self, example: Any) -> Value:
        """A saved model has no PyTorch for the empty operands that a rule declines."""
        if not isinstance(example, torch.Tensor):
            raise RefusedError
        shape = tuple(size_of(private.expression_of(size), self._symbols) for size in example.shape)
        if math.prod(shape):
            raise RefusedError
        meta = TensorMeta(example.dtype, shape, nodes.row_major(shape))
        code, sizes, _ = _function.operand_of(meta)
        return Value(self.graph.add(_CONSTANT, [], [code, 0, *sizes]), meta)

    def _resolve(self, argument: Any) -> Any:
        if isinstance(argument, Node):
            return self.values[argument]
        return [*map(self._resolve, argument)] if isinstance(argument, list | tuple) else argument

    def _lower(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = nodes.op_of(node)
        if op is aten.narrow.default:
            op, args = aten.slice.Tensor, _narrow_as_slice(args[0], *_shaping(args[1:]))
        operands = numbered_leaves(args, kwargs)
        numbers = {index: leaf for index, leaf in enumerate(operands) if isinstance(leaf, Number)}
        spliced = _ops.splice(
            self.graph,
            lambda source: self._operand(source, operands),
            op,
            _plain(args),
            _plain(kwargs),
            variable_scalars=bool(numbers),
            known=_known(node),
        )
        if spliced is None or (spliced[0].writes and not nodes.is_write(node)):
            raise RefusedError
        lowered, outputs = spliced
        for index, number in numbers.items():
            if index not in lowered.variable_leaves:
                _fix(number)
        for source in lowered.inputs:
            if source.limits and source.leaf in numbers and not numbers[source.leaf].fixed:
                numbers[source.leaf].restrict(*source.limits)
        self.random_count = lowered.random_count
        if nodes.is_write(node):
            new = [Value(outputs[output], args[0].meta) for _, output in lowered.writes]
            return new[0] if new else args[0]
        return map_tree(partial(_result, outputs, operands), lowered.result)

    def _operand(self, source: Input, operands: list[Any]) -> int:
        if source.leaf == SEED:
            if not self._fuses_random:
                raise RefusedError
            key = SEED if self._has_own_generator else random_inputs.philox_key(self._device)
            return self.graph.extra(key, _COUNTER, shared=1)
        if source.leaf == OFFSET:
            made = self._constant(self.graph.symbol(0, "random_count"))
            if not self._has_own_generator:
                return made
            return self.graph.add(_ADD, [self.graph.extra(OFFSET, _COUNTER, shared=2), made], [])
        leaf = operands[source.leaf]
        if isinstance(leaf, Value):
            return leaf.id
        number = leaf.id if isinstance(leaf, Number) else self._constant(leaf)
        return self.graph.add(_CAST, [number], [_ops.TORCH_DTYPES.index(source.dtype)])

    def _strided(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        viewed = nodes.first_input(node)
        reads = node.target in strided.READS
        base = nodes.owner(viewed) if reads else viewed
        if nodes.is_complex(viewed) or not nodes.fills_storage(nodes.example(base)):
            raise RefusedError
        sizes, strides, offset, *_ = _shaping([*args[1 if reads else 2 :], kwargs.get("storage_offset")])
        if offset is None:
            offset = 0 if viewed is base else nodes.example(viewed).storage_offset()
        if isinstance(offset, torch.SymInt):
            raise RefusedError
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
        first = -window.axis_size if position.symbol < 0 else 0
        if not first <= position.symbol <= first + window.last_position:
            return None
        position.restrict(first, first + window.last_position)
        place = self.graph.add(_ADD, [position.id, self._constant(-first)], [])
        offset = self.graph.add(_MUL, [place, self._constant(window.pitch)], [])
        if moving.writes(node):
            new = self.graph.add(_SCATTER, [args[0].id, args[1].id, offset], [False, 0, *window.strides])
        else:
            new = self.graph.add(_GATHER, [args[0].id, offset], [0, *window.sizes, *window.strides])
        return Value(new, window.result)

    def _constant(self, number: Any) -> int:
        return self.graph.add(
            _CONSTANT, [], [_ops.TORCH_DTYPES.index(_function.dtype_of(symbols.hint(number))), number]
        )


def _narrow_as_slice(x: Value, axis: int, start: int, length: int) -> tuple[Any, ...]:
    size = x.meta.shape[axis]
    start += size if start < 0 else 0
    if not 0 <= start <= start + length <= size:
        raise IndexError("narrow leaves its tensor")
    return x, axis, start, start + length


def _plain_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Number):
        return symbols.hint(leaf.symbol)
    return leaf.meta if isinstance(leaf, Value) else leaf


def _shaping_leaf(leaf: Any) -> Any:
    if not isinstance(leaf, Number):
        return _plain_leaf(leaf)
    leaf.fixed = True
    return symbols.pinned(leaf.symbol) if isinstance(leaf.symbol.value, bool) else leaf.symbol


def _fixed_leaf(leaf: Any) -> Any:
    leaf = _shaping_leaf(leaf)
    if isinstance(leaf, TensorMeta):
        return TensorMeta(leaf.dtype, *(tuple(map(symbols.pinned, numbers)) for numbers in leaf[1:]))
    return symbols.pinned(leaf)


_plain = partial(map_tree, _plain_leaf)  # the arguments as the lowering takes them
_shaping = partial(map_tree, _shaping_leaf)  # for a use that builds their present numbers into the program
_fix = partial(map_tree, _fixed_leaf)  # the same, with no symbols


def _known(node: Node) -> Any:
    """The result's metadata where the trace has it for every call, which saves the lowering a fake run."""
    result = nodes.example(node)
    if nodes.is_number(node) or not all(map(nodes.is_static, nodes.tensors_in(result))):
        return None
    return map_tree(lambda leaf: nodes.meta_of(leaf) if isinstance(leaf, torch.Tensor) else leaf, result)


def _result(outputs: tuple[int, ...], operands: list[Any], result: Result) -> Any:
    if isinstance(result, Fresh):
        return Value(outputs[result.output], result.meta)
    return operands[result.leaf] if isinstance(result, Argument) else None
