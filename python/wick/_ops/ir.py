"""What rules are written in, besides the operators of `Value`: views, updates, reductions and checks.

Dimensions may be negative, and a value without dimensions accepts 0 and -1, as in PyTorch.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

import torch

from wick._ops import values
from wick._ops.dtypes import accumulator_dtype, compute_dtype
from wick._ops.faults import fault_tag
from wick._ops.symbols import is_symbolic, same
from wick._ops.values import Fragment, Number, Operand, Shape, Value, code, constant, need, node, row_major

floor, ceil, trunc, sqrt = map(values.unary, ("floor", "ceil", "trunc", "sqrt"))
exp, expm1, log, log1p = map(values.unary, ("exp", "expm1", "log", "log1p"))
sin, cos, erf, tanh, sigmoid = map(values.unary, ("sin", "cos", "erf", "tanh", "sigmoid"))
maximum, minimum, power, fmod = map(values.binary, ("maximum", "minimum", "pow", "rem"))


def fma(x: Value, factor: Operand, addend: Operand) -> Value:
    if not x.is_float:
        return x * factor + addend
    return node("fma", x, x.peer(factor), x.peer(addend))


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return node("clamp", x, x.peer(low), x.peer(high))


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """At least one branch is a value, which gives the dtype."""
    typed = if_true if isinstance(if_true, Value) else if_false
    assert isinstance(typed, Value)
    return node("select", condition, typed.peer(if_true), typed.peer(if_false))


def is_nan(x: Value) -> Value:
    return x.ne(x)


def sign(x: Value) -> Value:
    """Zero for NaN, as in PyTorch."""
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def hypot(x: Value, y: Value) -> Value:
    x, y = abs(x), abs(y)
    if x.dtype == torch.float32:
        wide_x, wide_y = x.to(torch.float64), y.to(torch.float64)
        length = sqrt(wide_x * wide_x + wide_y * wide_y).to(x.dtype)
    else:
        # A power of two keeps the squares in range and rounds nothing, so whole lengths are exact.
        larger = maximum(x, y)
        scale = select(larger > 2.0**500, 2.0**-600, select(larger < 2.0**-400, 2.0**600, x.peer(1)))
        length = sqrt((x * scale) * (x * scale) + (y * scale) * (y * scale)) / scale
    return select(x.eq(math.inf) | y.eq(math.inf), math.inf, length)


def promote(x: Value | Number, dtype: torch.dtype) -> Value:
    """An operand rounded to an op's common dtype, in the dtype that the op computes in."""
    return x.to(dtype).to(compute_dtype(dtype))


def require(x: Value, ok: Value, kind: type[Exception], message: str, size: int = 0) -> Value:
    """`x`; the run fails where `ok` is false. The message gets the op's name, x's element at `{}`, and the
    size at `{size}`."""
    tag = fault_tag(kind, f"{Fragment.current().op_name}: {message}", x.is_float, size)
    return node("require", x, ok, attributes=(tag,))


def write(target: Value, new: Value) -> None:
    """Makes `new` the value of an argument once the call is over."""
    need(target.leaf is not None and new.shape == target.shape, "an argument of the same shape to write to")
    assert target.leaf is not None
    Fragment.current().writes[target.leaf] = new.to(target.dtype)


# Sources


def iota(*shape: int) -> Value:
    return node("iota", attributes=shape)


def undefined(dtype: torch.dtype, shape: Sequence[int]) -> Value:
    if dtype.is_complex:
        return Value.of_stacked(undefined(dtype.to_real(), (2, *shape)))
    return node("undefined", attributes=(code(dtype), *shape))


def zeros(dtype: torch.dtype, shape: Sequence[int]) -> Value:
    return constant(0, dtype, shape)


# Views and updates


def axis(x: Value, dim: int) -> int:
    rank = max(x.rank, 1)
    need(-rank <= dim < rank, "a dimension in range")
    return dim % rank


def replaced(sizes: Sequence[int], dim: int, *new: int) -> Shape:
    """`sizes`, with `new` in place of entry `dim`, which is not negative."""
    return (*sizes[:dim], *new, *sizes[dim + 1 :])


def view(x: Value, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Value:
    """The strides and offset count x's elements in row-major order."""
    if 0 in shape:
        return zeros(x.dtype, shape)
    if len(shape) == x.rank and same((offset, *shape, *strides), (0, *x.shape, *row_major(shape))):
        return x
    return Value(node("view", x, attributes=(offset, *shape, *strides)).id, x.dtype, tuple(shape))


def update(base: Value, source: Value, strides: Sequence[int], offset: int = 0) -> Value:
    if not (is_symbolic(source.shape) or source.count):
        return base
    return node("update", base, source, attributes=(offset, *strides))


def reshape(x: Value, shape: Sequence[int]) -> Value:
    need(math.prod(shape) == x.count, "as many elements")
    return view(x, shape, row_major(shape))


def at_least_1d(x: Value) -> Value:
    return x if x.rank else reshape(x, (1,))


def unsqueeze(x: Value, dim: int) -> Value:
    dim %= x.rank + 1
    return reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


def along(x: Value, dim: int, rank: int) -> Value:
    """x's elements along one dimension of a value of that rank, ready to broadcast."""
    return reshape(x, replaced((1,) * rank, dim % rank, x.count))


def permute(x: Value, order: Sequence[int]) -> Value:
    strides = row_major(x.shape)
    return view(x, [x.shape[dim] for dim in order], [strides[dim] for dim in order])


def transpose(x: Value) -> Value:
    """Swaps the last two dimensions."""
    return permute(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


def expand(x: Value, shape: Sequence[int]) -> Value:
    added = len(shape) - x.rank
    need(added >= 0 and all(x.shape[d] in (1, shape[added + d]) for d in range(x.rank)), "to broadcast")
    kept = zip(x.shape, shape[added:], row_major(x.shape), strict=True)
    return view(x, shape, [0] * added + [stride if old == new else 0 for old, new, stride in kept])


def distinct(x: Value, whole: Collection[int] = ()) -> Value:
    """Undoes the expansions that x's strides show, except along the dimensions in `whole`."""
    repeats = [stride == 0 and dim not in whole for dim, stride in enumerate(x.meta.strides)]
    sizes = [min(size, 1) if is_repeat else size for size, is_repeat in zip(x.shape, repeats, strict=True)]
    return view(x, sizes, row_major(x.shape))


def broadcast_shape(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            need(size == 1 or result[dim] in (1, size), "to broadcast")
            if size != 1:
                result[dim] = size
    return tuple(result)


def narrow(x: Value, dim: int, start: int, length: int) -> Value:
    dim, strides = axis(x, dim), row_major(x.shape)
    return view(x, replaced(x.shape, dim, length), strides, start * strides[dim])


def place(base: Value, source: Value, dim: int, start: int) -> Value:
    """`base`, with `source` from position `start` of one dimension on."""
    strides = row_major(base.shape)
    return update(base, source, strides, start * strides[dim])


def concatenate(parts: Sequence[Value], dim: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    dim = axis(parts[0], dim)
    total = sum(part.shape[dim] for part in parts)
    result, start = undefined(parts[0].dtype, replaced(parts[0].shape, dim, total)), 0
    for part in parts:
        result = place(result, part, dim, start)
        start += part.shape[dim]
    return result


# Computed positions. No index is checked here.


def gather(x: Value, shift: Value, shape: Sequence[int], strides: Sequence[int]) -> Value:
    if 0 in shape:
        return zeros(x.dtype, shape)
    return node("gather", x, shift, attributes=(0, *shape, *strides))


# How a scatter combines an element with the one in place: False replaces it, and True adds.
Combination = bool | Literal["prod", "amax", "amin"]
_COMBINATIONS = (False, True, "prod", "amax", "amin")


def scatter(
    base: Value, source: Value, shift: Value, strides: Sequence[int], accumulate: Combination
) -> Value:
    if source.count == 0:
        return base
    dtype = compute_dtype(base.dtype) if accumulate else base.dtype
    operands = (base.to(dtype), source.to(dtype), shift)
    combined = node("scatter", *operands, attributes=(_COMBINATIONS.index(accumulate), 0, *strides))
    return combined.to(base.dtype)


def _slices(x: Value, dim: int, index: Value, strides: Sequence[int]) -> tuple[Value, Shape, Shape]:
    """The shift, shape and strides of x's slices at `index`, whose dimensions take the place of `dim`."""
    shift = reshape(index * strides[dim], (*index.shape, *[1] * (x.rank - dim - 1)))
    return shift, replaced(x.shape, dim, *index.shape), replaced(strides, dim, *[0] * index.rank)


def take_slices(x: Value, dim: int, index: Value) -> Value:
    dim, table = axis(x, dim), distinct(x)
    strides = [
        0 if own < size else stride
        for own, size, stride in zip(table.shape, x.shape, row_major(table.shape), strict=True)
    ]
    return gather(table, *_slices(x, dim, index, strides))


def put_slices(base: Value, dim: int, index: Value, source: Value, accumulate: Combination) -> Value:
    shift, shape, strides = _slices(base, axis(base, dim), index, row_major(base.shape))
    return scatter(base, expand(source, shape), shift, strides, accumulate)


def spread_slices(grad: Value, dim: int, index: Value, size: int) -> Value:
    """The gradient of `take_slices` from a dimension of that size."""
    shape = (*grad.shape[:dim], size, *grad.shape[dim + index.rank :])
    return put_slices(zeros(grad.dtype, shape), dim, index, grad, accumulate=True)


# Reductions. The reduced dimensions stay, with size 1.


def _axes(rank: int, dims: Iterable[int]) -> int:
    return sum({1 << dim % rank for dim in dims}) if rank else 0


def extent(x: Value, dims: Iterable[int]) -> int:
    """How many elements each result of a reduction covers."""
    return math.prod(x.shape[dim] for dim in dims) if x.rank else 1


def reduce(op: str, x: Value, dims: Iterable[int], wide: bool = False) -> Value:
    """`wide` leaves the result in the accumulator's dtype."""
    dtype = accumulator_dtype(x.dtype) if wide else x.dtype
    axes = _axes(x.rank, dims)
    shape = [1 if axes >> dim & 1 else size for dim, size in enumerate(x.shape)]
    return zeros(dtype, shape) if 0 in shape else node(op, x, attributes=(axes, code(dtype.to_real())))


def total(x: Value, dims: Iterable[int], wide: bool = False) -> Value:
    return reduce("sum", x, dims, wide)


def dot(x: Value, y: Value, dims: Iterable[int], wide: bool = False) -> Value:
    if not x.is_float:
        return total(x * y, dims, wide)
    dtype = torch.float64 if wide else x.dtype
    return node("dot", x, y, attributes=(_axes(max(x.rank, y.rank), dims), code(dtype)))


def mean(x: Value, dims: Sequence[int], wide: bool = False) -> Value:
    result = total(x, dims, wide=True) / extent(x, dims)
    return result if wide else result.to(x.dtype)


def drop(x: Value, dims: Iterable[int]) -> Value:
    """Removes dimensions of size 1."""
    axes = _axes(x.rank, dims)
    return reshape(x, [size for dim, size in enumerate(x.shape) if not axes >> dim & 1])
