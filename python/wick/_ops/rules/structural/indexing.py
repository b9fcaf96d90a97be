"""Reading and writing at indices that are data. Every index passes a `require` before it is used."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from wick._ops import ir
from wick._ops.probes import Arguments, full_size, miniature
from wick._ops.registry import lowers
from wick._ops.rules.reducing.scans import scan
from wick._ops.values import Number, Shape, Value, constant, need, row_major
from wick._torch_private import OpOverload

Indices = Sequence[Value | None]


def checked(index: Value, dim: int, size: int, kind: type[Exception], wraps: bool = False) -> Value:
    """The index as int64. With `wraps`, a negative one counts from the end."""
    index = index.to(torch.int64)
    is_valid = (index >= (-size if wraps else 0)) & (index < size)
    index = ir.require(
        index, is_valid, kind, f"index {{}} is out of bounds for dimension {dim} with size {{size}}", size
    )
    return ir.select(index < 0, index + size, index) if wraps else index


def _is_mask(index: Value) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _advanced(x: Value, indices: Indices) -> tuple[Value, Shape, Shape]:
    """The shift, shape and strides of `x[indices]`."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    need(given and not any(map(_is_mask, given.values())), "integer indices")
    strides = row_major(x.shape)
    terms = (
        checked(index, dim, x.shape[dim], IndexError, True) * strides[dim] for dim, index in given.items()
    )
    shift = functools.reduce(operator.add, terms)
    # The indices' dimensions replace the indexed ones if those are adjacent, and come first otherwise.
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = [dim for dim in range(x.rank) if dim not in given]
    before, after = others[:first], others[first:]
    return (
        ir.reshape(shift, (*shift.shape, *[1] * len(after))),
        (*(x.shape[dim] for dim in before), *shift.shape, *(x.shape[dim] for dim in after)),
        (*(strides[dim] for dim in before), *[0] * shift.rank, *(strides[dim] for dim in after)),
    )


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(x: Value, indices: Indices) -> Value:
    return ir.gather(x, *_advanced(x, indices))


def _spread_over_hits(mask: Value, rows: Value) -> Value:
    """One of the rows for each element of the mask: the next one where it is true."""
    hits, count = ir.reshape(mask, (mask.count,)).to(torch.int64), rows.shape[0]
    total = ir.total(hits, [0])
    message = "shape mismatch: a value with {size} rows cannot be broadcast to {} indexed rows"
    last = ir.require(total, total.eq(count), RuntimeError, message, count) - 1
    positions = ir.clamp(scan("cumsum", hits, 0) - 1, 0, last)
    return ir.take_slices(rows, 0, ir.reshape(positions, mask.shape))


def _put_under_mask(x: Value, dim: int, mask: Value, value: Value, accumulate: bool) -> Value:
    trailing = x.rank - dim - mask.rank
    need(mask.dtype == torch.bool and x.count and value.count, "a bool mask, and elements")
    if value.count > 1 and value.rank > trailing:
        need(value.rank == trailing + 1, "values that are the same along the dimensions before the mask")
        value = _spread_over_hits(mask, value) if value.shape[0] > 1 else ir.drop(value, [0])
    value = ir.reshape(value, ()) if value.count == 1 else value
    new = (x.widened() + value.widened()).to(x.dtype) if accumulate else value
    return ir.select(ir.reshape(mask, (*mask.shape, *[1] * trailing)), new, x)


def _probe_put(op: OpOverload, arguments: Arguments) -> Any:
    """A dummy mask has no hits, so it gets one row of values, which broadcasts."""
    given = [(dim, each) for dim, each in enumerate(arguments["indices"]) if each is not None]
    values = arguments["values"]
    if len(given) == 1 and _is_mask(given[0][1]) and values.count:
        dim, mask = given[0]
        if values.rank == arguments["self"].rank - dim - mask.rank + 1:
            arguments = {**arguments, "values": Value(None, values.dtype, (1, *values.shape[1:]))}
    return miniature()(op, arguments)


@lowers("index_put", "_unsafe_index_put", "_index_put_impl", probe=_probe_put)
def index_put(x: Value, indices: Indices, values: Value, accumulate: bool) -> Value:
    given = [(dim, each) for dim, each in enumerate(indices) if each is not None]
    values = values.to(x.dtype)
    if len(given) == 1 and _is_mask(given[0][1]):
        return _put_under_mask(x, *given[0], values, accumulate)
    shift, shape, strides = _advanced(x, indices)
    return ir.scatter(x, ir.expand(values, shape), shift, strides, accumulate)


def _slice_index(x: Value, dim: int, index: Value, kind: type[Exception], wraps: bool = False) -> Value:
    dim = ir.axis(x, dim)
    return checked(ir.at_least_1d(index), dim, ir.at_least_1d(x).shape[dim], kind, wraps)


def _need_elements(x: Value, index: Value) -> None:
    """Eager checks these indices even if the result is empty, and an empty result here depends on nothing."""
    need(x.count or not index.count, "elements to select from")


@lowers("index_select")
def index_select(x: Value, dim: int, index: Value) -> Value:
    _need_elements(x, index)
    # Eager's error depends on which of its kernels it takes.
    index = _slice_index(x, dim, index, RuntimeError if ir.axis(x, dim) == 1 else IndexError)
    taken = ir.take_slices(ir.at_least_1d(x), dim, index)
    return taken if x.rank else ir.reshape(taken, ())


def _put_slices(x: Value, dim: int, index: Value, source: Value, accumulate: ir.Combination) -> Value:
    return ir.reshape(ir.put_slices(ir.at_least_1d(x), dim, index, source, accumulate), x.shape)


@lowers("index_copy")
def index_copy(x: Value, dim: int, index: Value, source: Value) -> Value:
    return _put_slices(x, dim, _slice_index(x, dim, index, IndexError), source, accumulate=False)


@lowers("index_add")
def index_add(x: Value, dim: int, index: Value, source: Value, alpha: Number) -> Value:
    # With these arguments eager hands the work to scatter_add, whose error is another.
    is_scatter = x.rank > 1 and ir.axis(x, dim) in (0, x.rank - 1) and index.dtype == torch.int64
    index = _slice_index(x, dim, index, RuntimeError if is_scatter else IndexError)
    if not alpha.equals(1):
        source = (source.widened() * alpha.checked(x.dtype).widened()).to(x.dtype)
    return _put_slices(x, dim, index, source, accumulate=True)


@lowers("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(x: Value, dim: int, index: Value, value: Value | Number) -> Value:
    index = _slice_index(x, dim, index, IndexError, wraps=True)
    return _put_slices(x, dim, index, x.peer(value).to(x.dtype), accumulate=False)


def _elementwise_positions(x: Value, dim: int, index: Value) -> tuple[Value, Shape]:
    """The shift and strides for an index that replaces one coordinate of each of its elements."""
    x, dim = ir.at_least_1d(x), ir.axis(x, dim)
    strides = row_major(x.shape)
    shift = checked(ir.at_least_1d(ir.distinct(index)), dim, x.shape[dim], RuntimeError) * strides[dim]
    return shift, ir.replaced(strides, dim, 0)


@lowers("gather")
def gather(x: Value, dim: int, index: Value) -> Value:
    if index.count == 0:
        return ir.zeros(x.dtype, index.shape)
    shift, strides = _elementwise_positions(x, dim, index)
    return ir.reshape(ir.gather(x, shift, index.shape or (1,), strides), index.shape)


@lowers("scatter.src", "scatter.value")
def scatter(
    x: Value, dim: int, index: Value, source: Value | Number, accumulate: ir.Combination = False
) -> Value:
    if index.count == 0:
        return x
    shift, strides = _elementwise_positions(x, dim, index)
    shape = index.shape or (1,)
    if isinstance(source, Number):
        source = ir.expand(source.checked(x.dtype), shape)
    source = ir.view(source, shape, row_major(ir.at_least_1d(source).shape))
    return ir.scatter(x, source, shift, strides, accumulate)


@lowers("scatter_add")
def scatter_add(x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter(x, dim, index, source, accumulate=True)


_REDUCTIONS: dict[str, ir.Combination] = {
    "sum": True, "add": True, "mean": True, "prod": "prod", "multiply": "prod", "amax": "amax", "amin": "amin"
}  # fmt: skip


def _identity(combination: ir.Combination, dtype: torch.dtype) -> float:
    if combination in (True, "prod"):
        return int(combination == "prod")
    if dtype.is_floating_point:
        return -math.inf if combination == "amax" else math.inf
    return torch.iinfo(dtype).min if combination == "amax" else torch.iinfo(dtype).max


def _reduced(
    put: Callable[[Value, Value | Number, ir.Combination], Value],
    x: Value,
    source: Value | Number,
    how: str,
    includes_self: bool,
) -> Value:
    """`put` scatters a source, or one number for each of its elements, into a base."""
    need(how in _REDUCTIONS and (how != "mean" or x.dtype != torch.bool), "a known reduction")
    combination, base = _REDUCTIONS[how], x.widened()
    source = source.widened() if isinstance(source, Value) else source
    if not includes_self:
        base = put(base, Number(_identity(combination, base.dtype)), False)
    total = put(base, source, combination)
    if how != "mean":
        return total
    counts = ir.maximum(put(constant(includes_self, base.dtype, x.shape), Number(1), True), 1)
    if x.is_float:
        return total / counts
    total = total.to(x.dtype).widened()
    return total / counts - (ir.fmod(total, counts) < 0).to(total.dtype)


@lowers("scatter_reduce.two", "scatter.reduce", "scatter.value_reduce")
def scatter_reduce(
    x: Value, dim: int, index: Value, source: Value | Number, how: str, includes_self: bool = True
) -> Value:
    if isinstance(source, Number):
        source = ir.expand(source.checked(x.dtype), index.shape)
    return _reduced(lambda base, *rest: scatter(base, dim, index, *rest), x, source, how, includes_self)


@lowers("index_reduce")
def index_reduce(x: Value, dim: int, index: Value, source: Value, how: str, includes_self: bool) -> Value:
    index = _slice_index(x, dim, index, IndexError)

    def put(base: Value, values: Value | Number, combination: ir.Combination) -> Value:
        return _put_slices(base, dim, index, base.peer(values), combination)

    return _reduced(put, x, source, how, includes_self)


@lowers("take")
def take(x: Value, index: Value) -> Value:
    return ir.gather(x, checked(index, 0, x.count, IndexError, wraps=True), index.shape, [0] * index.rank)


@lowers("put", probe=full_size)
def put(x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    shift = checked(index, 0, x.count, IndexError, wraps=True)
    return ir.scatter(x, ir.reshape(source, index.shape), shift, [0] * index.rank, accumulate)


@lowers("embedding")
def embedding(weight: Value, index: Value) -> Value:
    _need_elements(weight, index)
    return ir.take_slices(weight, 0, checked(index, 0, weight.shape[0], IndexError))


@lowers("embedding_dense_backward", probe=miniature(num_weights=2))
def embedding_backward(
    grad: Value, index: Value, rows: int, padding: int, scales_by_frequency: bool
) -> Value:
    need(rows > 1 and grad.shape[:-1] == index.shape, "several rows, and a gradient for each index")
    grad, index = grad.widened(), checked(index, 0, rows, IndexError)
    if scales_by_frequency:
        counts = ir.spread_slices(constant(1, grad.dtype, index.shape), 0, index, rows)
        grad = grad * ir.unsqueeze(1 / ir.take_slices(counts, 0, index), -1)
    if padding >= 0:
        grad = ir.select(ir.unsqueeze(index.ne(padding), -1), grad, 0)
    return ir.spread_slices(grad, 0, index, rows)
