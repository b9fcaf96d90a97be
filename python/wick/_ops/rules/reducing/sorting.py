"""Sorting, order statistics and binary search. The primitives give positions, and a gather the values."""

import math
from typing import Any

import torch

from wick._ops import ir
from wick._ops.probes import Arguments, miniature
from wick._ops.registry import lowers
from wick._ops.rules.elementwise.arithmetic import common_dtype
from wick._ops.values import Number, Value, constant, need, node, row_major
from wick._torch_private import OpOverload


def take_along(x: Value, dim: int, positions: Value) -> Value:
    """As `torch.gather`, for positions that are known to be valid."""
    strides = row_major(x.shape)
    return ir.gather(x, positions * strides[dim], positions.shape, ir.replaced(strides, dim, 0))


def _ranked(op: str, x: Value, dim: int, *options: int, keepdim: bool = True) -> tuple[Value, Value]:
    dim = ir.axis(x, dim)
    lines = ir.at_least_1d(ir.distinct(x, [dim]))
    positions = node(
        op, lines.widened(), attributes=(dim, *(int(x) if isinstance(x, bool) else x for x in options))
    )
    shape = ir.replaced(x.shape, dim, positions.shape[dim])
    values, positions = ir.expand(take_along(lines, dim, positions), shape), ir.expand(positions, shape)
    if keepdim and x.rank:
        return values, positions
    return ir.drop(values, [dim]), ir.drop(positions, [dim])


@lowers("sort.stable")
def sort(x: Value, stable: bool | None, dim: int, descending: bool) -> tuple[Value, Value]:
    # Eager sorts a long list of integers by radix, which is stable unasked.
    by_radix = x.rank == 1 and x.count >= 2**15 and not (x.is_float or x.dtype == torch.bool or descending)
    return _ranked("argsort", x, dim, descending, bool(stable) or by_radix)


@lowers("sort")
def unstable_sort(x: Value, dim: int, descending: bool) -> tuple[Value, Value]:
    return sort(x, False, dim, descending)


def _probe_with_k(op: OpOverload, arguments: Arguments) -> Any:
    """The primitive checks `k`; to the result's layout it matters only whether that is above 1."""
    return miniature(k=min(arguments["k"], 2))(op, arguments)


@lowers("topk", probe=_probe_with_k)
def topk(x: Value, k: int, dim: int, largest: bool, sorts: bool) -> tuple[Value, Value]:
    need(x.rank or k == 1, "the one element of a number")
    return _ranked("argtopk", x, dim, k, largest, sorts)


@lowers("kthvalue", probe=_probe_with_k)
def kthvalue(x: Value, k: int, dim: int, keepdim: bool) -> tuple[Value, Value]:
    return _ranked("argkth", x, dim, k, keepdim=keepdim)


@lowers("mode")
def mode(x: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    return _ranked("argmode", x, dim, keepdim=keepdim)


def _register_median(name: str, skips_nans: bool) -> None:
    @lowers(f"{name}.dim")
    def along(x: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
        return _ranked("argmedian", x, dim, skips_nans, keepdim=keepdim)

    @lowers(name)
    def of_all(x: Value) -> Value:
        return along(ir.reshape(x, (x.count,)), 0, False)[0] if x.count else constant(math.nan, torch.float32)


_register_median("median", skips_nans=False)
_register_median("nanmedian", skips_nans=True)


def search(boundaries: Value, values: Value, right: bool) -> Value:
    """Of operands with one dtype. The boundaries are one row, or one for each row of values."""
    if boundaries.count == 0 or values.count == 0:
        return ir.zeros(torch.int64, values.shape)
    rows = boundaries.count // boundaries.shape[-1]
    matrices = (ir.reshape(each.widened(), (rows, each.count // rows)) for each in (boundaries, values))
    return ir.reshape(node("search", *matrices, attributes=(int(right),)), values.shape)


def _promoted_search(boundaries: Value, values: Value | Number, right: bool) -> Value:
    dtype = common_dtype(boundaries, values)
    return search(boundaries.to(dtype), values.to(dtype), right)


@lowers("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    boundaries: Value,
    values: Value | Number,
    as_int32: bool,
    right: bool,
    side: str | None,
    sorter: Value | None,
) -> Value:
    if sorter is not None and sorter.count:
        is_valid = (sorter >= 0) & (sorter < sorter.shape[-1])
        sorter = ir.require(sorter, is_valid, RuntimeError, "sorter index out of range: {}")
        boundaries = take_along(boundaries, boundaries.rank - 1, sorter)
    return _promoted_search(boundaries, values, right or side == "right")


@lowers("bucketize.Tensor", "bucketize.Scalar")
def bucketize(values: Value | Number, boundaries: Value, as_int32: bool, right: bool) -> Value:
    return _promoted_search(boundaries, values, right)
