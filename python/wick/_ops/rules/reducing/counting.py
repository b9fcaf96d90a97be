"""Ops that count their way through a tensor: histograms, filling under a mask, lists of positions."""

import math
from typing import Any

import torch

from wick._ops import ir
from wick._ops.probes import full_size, miniature
from wick._ops.registry import lowers
from wick._ops.rules.reducing.scans import scan
from wick._ops.rules.reducing.sorting import search
from wick._ops.rules.structural.factories import evenly_spaced
from wick._ops.symbols import larger, smaller
from wick._ops.values import Number, Value, constant, need


def _flat(x: Value) -> Value:
    return ir.reshape(x, (x.count,))


def _running_total(x: Value) -> Value:
    return scan("cumsum", _flat(x).to(torch.int64), 0)


def _places_in_source(mask: Value, count: int) -> Value:
    """For each true element, how many come before it."""
    taken = ir.reshape(_running_total(mask), mask.shape)
    message = "the mask asks for element {} of a source that has {size}"
    return ir.require(taken, taken <= count, RuntimeError, message, count) - 1


@lowers("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    mask = ir.expand(mask, ir.broadcast_shape(x.shape, mask.shape))
    places = ir.maximum(_places_in_source(mask, source.count), 0)
    if not source.count:
        return ir.select(places.eq(0), x, x)  # keeps the check
    return ir.select(mask, ir.gather(source, places, mask.shape, [0] * mask.rank), x)


@lowers("masked_scatter_backward", probe=miniature("sizes"))
def masked_scatter_backward(grad: Value, mask: Value, shape: list[int]) -> Value:
    count, mask = math.prod(shape), ir.expand(mask, grad.shape)
    places = ir.select(mask, _places_in_source(mask, count), count)
    spread = ir.scatter(ir.zeros(grad.dtype, (count + 1,)), grad, places, [0] * grad.rank, accumulate=False)
    return ir.reshape(ir.narrow(spread, 0, 0, count), shape)


def _run_numbers(ends: Value, length: int) -> Value:
    """For each position, how many runs have ended before it."""
    zeros, one = ir.zeros(torch.int32, (length + 1,)), constant(1, torch.int32)
    steps = ir.put_slices(zeros, 0, ir.clamp(ends, 0, length), one, accumulate=True)
    return _running_total(ir.narrow(steps, 0, 0, length))


@lowers("repeat_interleave.Tensor", probe=None)
def repeated_positions(repeats: Value, length: int | None) -> Value:
    need(length and length > 0 and repeats.rank == 1 and repeats.count, "an `output_size`, and elements")
    need(repeats.dtype in (torch.int32, torch.int64), "integer counts")
    assert length is not None
    ends = _running_total(ir.require(repeats, repeats >= 0, RuntimeError, "repeats can not be negative: {}"))
    is_valid = (ir.iota(ends.count) < ends.count - 1) | ends.eq(length)
    ends = ir.require(
        ends, is_valid, RuntimeError, "output_size is {size}, but the repeats add up to {}", length
    )
    return _run_numbers(ends, length).to(repeats.dtype)


@lowers("_convert_indices_from_coo_to_csr", probe=None)
def row_starts(rows: Value, count: int, as_int32: bool) -> Value:
    need(rows.rank == 1 and rows.dtype in (torch.int32, torch.int64) and count >= 0, "a list of rows")
    starts = search(rows.to(torch.int64), ir.iota(count + 1), right=False)
    return starts.to(torch.int32 if as_int32 else torch.int64)


@lowers("_convert_indices_from_csr_to_coo", probe=None)
def rows_and_columns(starts: Value, columns: Value, as_int32: bool, transposes: bool) -> Value:
    need(
        starts.rank == columns.rank == 1 and starts.count and not (starts.is_float or columns.is_float),
        "one matrix",
    )
    rows = _run_numbers(ir.narrow(starts, 0, 1, starts.count - 1).to(torch.int64), columns.count)
    lists = [ir.unsqueeze(each.to(torch.int32 if as_int32 else torch.int64), 0) for each in (rows, columns)]
    return ir.concatenate(lists[::-1] if transposes else lists, 0)


def _left_of_diagonal(rows: int, columns: int, offset: int) -> Any:
    """How many elements have a column below their row plus `offset`."""

    def triangle(side: int) -> Any:
        return larger(side, 0) * (side - 1) // 2

    last = rows + offset
    return triangle(last) - triangle(offset) - triangle(last - columns) + triangle(offset - columns)


def _triangle_indices(name: str, is_upper: bool) -> None:
    @lowers(name, probe=full_size)
    def rule(rows: int, columns: int, offset: int, *, result: torch.dtype) -> Value:
        offset = smaller(larger(offset, -rows), columns)
        below = _left_of_diagonal(rows, columns, offset if is_upper else offset + 1)
        count = rows * columns - below if is_upper else below
        if count == 0:
            return ir.zeros(result, (2, 0))
        edge = ir.clamp(ir.iota(rows) + (offset if is_upper else offset + 1), 0, columns)
        ends = _running_total(columns - edge if is_upper else edge)
        row = _run_numbers(ends, count)
        column = ir.iota(count) + ir.take_slices((columns if is_upper else edge) - ends, 0, row)
        return ir.concatenate([ir.unsqueeze(row, 0), ir.unsqueeze(column, 0)], 0)


_triangle_indices("tril_indices", is_upper=False)
_triangle_indices("triu_indices", is_upper=True)


def _outer_edges(x: Value, low: float, high: float, from_data: bool) -> tuple[Value, Value]:
    if from_data and x.count:
        first, last = (ir.reshape(ir.reduce(op, x, [0]), ()).to(torch.float64) for op in ("amin", "amax"))
        first, last = (
            ir.require(edge, abs(edge) < math.inf, RuntimeError, "a range that ends at {} is not finite")
            for edge in (first, last)
        )
        return first, last
    return constant(low, torch.float64), constant(high, torch.float64)


def _widened_range(first: Value, last: Value, margin: float, dtype: torch.dtype) -> tuple[Value, Value]:
    """A range of one point gets a margin on both sides."""
    is_point = first.eq(last)
    return ir.select(is_point, first - margin, first).to(dtype), ir.select(is_point, last + margin, last).to(
        dtype
    )


def _counts(bin_of: Value, is_inside: Value, bins: int, weights: Value) -> Value:
    """The last edge belongs to the last bin."""
    places = ir.select(is_inside, ir.clamp(bin_of, 0, bins - 1), bins)
    return ir.narrow(
        ir.put_slices(ir.zeros(weights.dtype, (bins + 1,)), 0, places, weights, True), 0, 0, bins
    )


def _elements(x: Value) -> Value:
    need(x.dtype in (torch.float32, torch.float64), "a full-precision dtype")
    return _flat(x)


@lowers("histc")
def histc(x: Value, bins: int, low: Number, high: Number) -> Value:
    x, bounds = _elements(x), (low.fixed(), high.fixed())
    first, last = _widened_range(*_outer_edges(x, *bounds, from_data=bounds[0] == bounds[1]), 1, x.dtype)
    # The margin of a large number rounds to nothing.
    bin_of = ir.select(first.eq(last), bins // 2, ((x - first) * bins / (last - first)).to(torch.int64))
    return _counts(bin_of, (x >= first) & (x <= last), bins, constant(1, torch.int64))


def _histogram(x: Value, edges: Value, weight: Value | None, is_density: bool) -> tuple[Value, Value]:
    bins = edges.count - 1
    first, last = ir.narrow(edges, 0, 0, 1), ir.narrow(edges, 0, bins, 1)
    bin_of = search(edges, x, right=True) - 1
    weights = constant(1, torch.int64) if weight is None else _flat(weight)
    counts = _counts(bin_of, (x >= first) & (x <= last), bins, weights).to(x.dtype)
    if is_density:
        counts = (
            counts / ir.total(counts, [0]) / (ir.narrow(edges, 0, 1, bins) - ir.narrow(edges, 0, 0, bins))
        )
    return counts, edges


@lowers("histogram.bins_tensor", probe=full_size)
def histogram(x: Value, edges: Value, weight: Value | None, is_density: bool) -> tuple[Value, Value]:
    return _histogram(_elements(x), edges, weight, is_density)


@lowers("histogram.bin_ct", probe=full_size)
def even_histogram(
    x: Value, bins: int, bounds: list[float] | None, weight: Value | None, is_density: bool
) -> tuple[Value, Value]:
    x = _elements(x)
    low, high = bounds or (0, 1)
    first, last = _widened_range(*_outer_edges(x, low, high, from_data=bounds is None), 0.5, x.dtype)
    return _histogram(x, evenly_spaced(first, last, bins + 1), weight, is_density)
