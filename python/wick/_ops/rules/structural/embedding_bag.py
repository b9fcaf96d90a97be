"""Sums, means and maxima of bags of a table's rows, and their gradients."""

import math
from collections.abc import Sequence

import torch

from wick._ops import ir
from wick._ops.lowered import TensorMeta
from wick._ops.probes import miniature
from wick._ops.registry import lowers
from wick._ops.rules.reducing.sorting import search, take_along
from wick._ops.symbols import hint
from wick._ops.values import Value, constant, need, node

_SUM, _MEAN, _MAX = range(3)


def _checked_rows(index: Value, rows: int) -> Value:
    index = index.to(torch.int64)
    message = "the index {} is not in the valid range [0, {size})"
    return ir.require(index, (index >= 0) & (index < rows), RuntimeError, message, rows)


def _bounds(offsets: Value, count: int, includes_last: bool) -> Value:
    """Where each bag starts, and where the last one ends."""
    offsets, end = offsets.to(torch.int64), constant(count, torch.int64, (1,))
    following = ir.concatenate([ir.narrow(offsets, 0, 1, offsets.count - 1), end], 0)
    is_valid = (offsets <= following) & ((ir.iota(offsets.count) > 0) | offsets.eq(0))
    message = "offsets must start at 0 and rise to at most the input's length {size}, but one is {}"
    offsets = ir.require(offsets, is_valid, RuntimeError, message, count)
    return offsets if includes_last else ir.concatenate([offsets, end], 0)


def _owners(starts: Value, count: int) -> Value:
    """The bag of each index."""
    return ir.maximum(search(starts.to(torch.int64), ir.iota(count), right=True) - 1, 0)


def _sums(table: Value, index: Value, bounds: Value, weights: Value) -> Value:
    """Rows at negative indices are left out."""
    return node("bag_sum", table, index.to(torch.int32), bounds.to(torch.int32), weights)


def _maxima(table: Value, index: Value, is_kept: Value, owners: Value, bags: int) -> tuple[Value, Value]:
    """And their rows; zeros for an empty bag. The first of equals wins, and a NaN only if it comes first."""
    count, shape = index.count, (bags, table.shape[1])
    order = ir.select(is_kept, ir.iota(count), count)
    first = ir.put_slices(constant(count, torch.int64, (bags,)), 0, owners, order, "amin")
    is_first = ir.unsqueeze(ir.take_slices(first, 0, owners).eq(ir.iota(count)), 1)
    rows = ir.take_slices(table, 0, index)
    rows = ir.select(ir.unsqueeze(is_kept, 1) & (is_first | ~ir.is_nan(rows)), rows, -math.inf)
    peaks = ir.put_slices(constant(-math.inf, table.dtype, shape), 0, owners, rows, "amax")
    is_peak = rows.eq(ir.take_slices(peaks, 0, owners)) | ir.is_nan(rows)
    candidates = ir.select(is_peak, ir.unsqueeze(order, 1), count)
    winners = ir.put_slices(constant(count, torch.int64, shape), 0, owners, candidates, "amin")
    chosen = ir.gather(index, ir.minimum(winners, count - 1), shape, (0, 0))
    return ir.select(winners < count, peaks, 0), ir.select(winners < count, chosen, 0)


def _sizes(is_kept: Value, owners: Value, bags: int) -> Value:
    return ir.put_slices(ir.zeros(torch.int64, (bags,)), 0, owners, is_kept.to(torch.int64), True)


# The results that serve the gradient have their true lengths, which depend on the kernel that eager takes.
@lowers("_embedding_bag", "_embedding_bag_forward_only", probe=miniature(keeps=(0,)))
def embedding_bag(
    table: Value,
    index: Value,
    offsets: Value,
    scales_by_frequency: bool,
    mode: int,
    is_sparse: bool,
    weights: Value | None,
    includes_last: bool,
    padding: int,
    *,
    eager: Sequence[TensorMeta],
) -> tuple[Value, ...]:
    bags, count = offsets.count - includes_last, index.count
    need(index.rank == 1 and bags > 0 and count and table.count, "bags, indices and rows")
    need(max(count, table.shape[0]) < 2**31, "int32 positions")
    table, index = table.widened(), _checked_rows(index, table.shape[0])
    bounds, is_kept = _bounds(offsets, count, includes_last), index.ne(padding)
    starts = ir.narrow(bounds, 0, 0, bags)
    owners = _owners(starts, count)
    if mode == _SUM:
        sizes = ir.zeros(torch.int64, (bags if eager[2].shape[0] == hint(bags) else offsets.count,))
    elif padding < 0:
        ends = ir.select(ir.iota(bags) < bags - 1, ir.narrow(bounds, 0, 1, bags), count)
        sizes = ends - starts
    else:
        sizes = _sizes(is_kept, owners, bags)
    if mode == _MAX:
        result, chosen = _maxima(table, index, is_kept, owners, bags)
    else:
        factors = constant(1, table.dtype, (count,)) if weights is None else weights.widened()
        result, chosen = _sums(table, ir.select(is_kept, index, -1), bounds, factors), sizes
    if mode == _MEAN:
        result = result / ir.unsqueeze(ir.maximum(sizes, 1), 1).to(result.dtype)
    return result, owners if eager[1].shape[0] else ir.zeros(torch.int64, (0,)), sizes, chosen


@lowers("_embedding_bag_backward", probe=miniature(keeps=(0,)))
def embedding_bag_backward(
    grad: Value,
    index: Value,
    offsets: Value,
    owners: Value,
    sizes: Value,
    chosen: Value,
    rows: int,
    scales_by_frequency: bool,
    mode: int,
    is_sparse: bool,
    weights: Value | None,
    padding: int,
) -> Value:
    # Eager scales by the frequency of other rows than the ones that it adds to.
    need(not is_sparse and not scales_by_frequency and grad.count and index.count, "a plain, dense gradient")
    grad, sizes = grad.widened(), ir.unsqueeze(sizes.to(torch.int64), 1)
    if mode == _MAX:
        shift = _checked_rows(chosen, rows) * grad.shape[1]
        base = ir.zeros(grad.dtype, (rows, grad.shape[1]))
        return ir.scatter(base, ir.select(sizes > 0, grad, 0), shift, (0, 1), True)
    index = _checked_rows(index, rows)
    if mode == _MEAN:
        grad = grad * (1 / ir.maximum(sizes, 1).to(grad.dtype))
    # The transpose is bags too: for each row, the gradients of the bags that hold it.
    order = node("argsort", index, attributes=(0, 0, 1))
    index, owners = take_along(index, 0, order), _owners(ir.narrow(offsets, 0, 0, grad.shape[0]), index.count)
    factors = (
        constant(1, grad.dtype, index.shape) if weights is None else take_along(weights.widened(), 0, order)
    )
    taps = ir.select(index.ne(padding), take_along(owners, 0, order), -1)
    return _sums(grad, taps, search(index, ir.iota(rows + 1), right=False), factors)


@lowers("_embedding_bag_per_sample_weights_backward", probe=miniature(keeps=(0,)))
def embedding_bag_weights_backward(
    grad: Value, table: Value, index: Value, offsets: Value, owners: Value, mode: int, padding: int
) -> Value:
    need(grad.count and index.count, "bags and indices")
    index = _checked_rows(index, table.shape[0])
    owners = _owners(ir.narrow(offsets, 0, 0, grad.shape[0]), index.count)
    products = ir.dot(
        ir.take_slices(grad, 0, owners).widened(), ir.take_slices(table, 0, index).widened(), [1]
    )
    return ir.select(index.ne(padding), ir.drop(products, [1]), 0)
