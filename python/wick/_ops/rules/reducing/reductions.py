"""Sums, extremes, moments, norms and softmax."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from wick._ops import ir
from wick._ops.probes import miniature
from wick._ops.registry import lowers
from wick._ops.values import Number, Value, constant, need

Dims = Sequence[int] | int | None

# `isin` compares every pair. With more candidates, PyTorch's sort does less work.
_MOST_CANDIDATES = 64


def _dims(x: Value, dims: Dims) -> list[int]:
    """No dimensions at all means all of them."""
    return [dims] if isinstance(dims, int) else list(dims or range(x.rank))


def _kept(x: Value, dims: Sequence[int], keepdim: bool) -> Value:
    return x if keepdim else ir.drop(x, dims)


def _reduction(
    whole: str | None, partial: Sequence[str], formula: Callable[[Value, list[int]], Value]
) -> None:
    """Registers a reduction that computes in its result's dtype."""

    @lowers(*partial)
    def over_some(x: Value, dims: Dims, keepdim: bool, *, result: torch.dtype) -> Value:
        dims = _dims(x, dims)
        axes = [ir.axis(x, dim) for dim in dims]
        reduced = formula(ir.promote(ir.distinct(x, axes), result), dims)
        return _kept(
            ir.expand(reduced, [1 if d in axes else size for d, size in enumerate(x.shape)]), dims, keepdim
        )

    if whole is not None:

        @lowers(whole)
        def over_all(x: Value, *, result: torch.dtype) -> Value:
            return over_some(x, None, False, result=result)


largest = functools.partial(ir.reduce, "amax")
smallest = functools.partial(ir.reduce, "amin")


def _log_sum_exp(x: Value, dims: list[int]) -> Value:
    if x.count == 0:
        return ir.log(ir.total(x, dims))
    peak = largest(x, dims)
    peak = ir.select(abs(peak).eq(math.inf), 0, peak)
    return ir.log(ir.total(ir.exp(x - peak), dims)) + peak


_reduction("sum", ["sum.dim_IntList"], ir.total)
_reduction("mean", ["mean.dim"], ir.mean)
_reduction("prod", ["prod.dim_int"], functools.partial(ir.reduce, "prod"))
_reduction("max", ["amax"], largest)
_reduction("min", ["amin"], smallest)
_reduction(None, ["logsumexp"], _log_sum_exp)


@lowers("aminmax")
def aminmax(x: Value, dim: int | None, keepdim: bool) -> list[Value]:
    dims = _dims(x, dim)
    return [_kept(extreme(x.widened(), dims), dims, keepdim) for extreme in (smallest, largest)]


def _truth(name: str, extreme: Callable[[Value, Sequence[int]], Value], if_empty: bool) -> None:
    @lowers(name, f"{name}.dim", f"{name}.dims")
    def rule(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        dims = [] if isinstance(dims, Sequence) and not dims else _dims(x, dims)
        if x.count == 0:
            shape = ir.total(x.widened(), dims).shape
            return _kept(constant(if_empty, torch.bool, shape), dims, keepdim)
        return _kept(extreme(x.to(torch.bool), dims), dims, keepdim)


_truth("any", largest, if_empty=False)
_truth("all", smallest, if_empty=True)


@lowers("isin.Tensor_Tensor")
def isin(x: Value, candidates: Value, assume_unique: bool, invert: bool) -> Value:
    need(0 < candidates.count <= _MOST_CANDIDATES and x.count, "elements, and few candidates")
    need(x.dtype == candidates.dtype, "one dtype")
    matches = ir.unsqueeze(x.widened(), -1).eq(ir.reshape(candidates.widened(), (candidates.count,)))
    found = ir.drop(largest(matches, [-1]), [-1])
    return ~found if invert else found


@lowers("count_nonzero", "count_nonzero.dim_IntList")
def count_nonzero(x: Value, dims: Dims) -> Value:
    dims = _dims(x, dims)
    return ir.drop(ir.total(x.to(torch.bool).widened(), dims, wide=True), dims)


def _position_of_extreme(name: str, extreme: Callable[[Value, Sequence[int]], Value]) -> None:
    @lowers(f"{name}.dim")
    def with_position(x: Value, dim: int | None, keepdim: bool) -> tuple[Value, Value]:
        x, dims = x.widened(), _dims(x, dim)
        peak = extreme(x, dims)
        if dim is None or x.rank == 0:
            positions = ir.iota(*x.shape)
        else:
            positions = ir.along(ir.iota(x.shape[dim]), dim, x.rank)
        if x.count < 2**31:
            positions = positions.to(torch.int32)
        # The first NaN wins, or else the first of the ties. With this filler the result is plainly in range.
        first = smallest(ir.select(x.eq(peak) | ir.is_nan(x), positions, positions.count - 1), dims)
        return _kept(peak, dims, keepdim), _kept(first, dims, keepdim)

    @lowers(f"arg{name}")
    def position(x: Value, dim: int | None, keepdim: bool) -> Value:
        return with_position(x, dim, keepdim)[1]


_position_of_extreme("max", largest)
_position_of_extreme("min", smallest)


def precise_mean(x: Value, dims: Sequence[int]) -> Value:
    """In float64. Like the running mean of eager's variance, it is exact for equal elements, and in range.

    Float64 has no wider accumulator to see to that, so a second pass corrects the first.
    """
    if x.dtype != torch.float64:
        return ir.mean(x, dims, wide=True)
    rough = ir.total(x / ir.extent(x, dims), dims)
    error = ir.mean(x - rough, dims)
    return ir.select(abs(error) < math.inf, rough + error, rough)


def moments(x: Value, dims: Sequence[int]) -> tuple[Value, Value]:
    """The mean, and the sum of squared deviations from it, both in float64."""
    mean = precise_mean(x, dims)
    centre = mean.to(x.dtype)
    deviation, error = x - centre, mean - centre.to(torch.float64)
    squares = ir.dot(deviation, deviation, dims, wide=True) - error * error * ir.extent(x, dims)
    return mean, ir.maximum(squares, 0)


def moments_in_one_pass(x: Value, dims: Sequence[int]) -> tuple[Value, Value]:
    """As `moments`. Products of float32 are exact in float64, so the subtraction has 29 bits to spare."""
    if x.dtype == torch.float64:
        return moments(x, dims)
    total, squares = ir.total(x, dims, wide=True), ir.dot(x, x, dims, wide=True)
    mean = total / ir.extent(x, dims)
    return mean, ir.maximum(squares - total * mean, 0)


def _spread(name: str, finish: Callable[[Value], Value]) -> None:
    # With the true correction, a miniature could warn of too few degrees of freedom.
    probe = miniature(correction=0)

    @lowers(f"{name}_mean.correction", probe=probe)
    def with_mean(x: Value, dims: Dims, correction: Number | None, keepdim: bool) -> tuple[Value, Value]:
        dims = _dims(x, dims)
        freedom = max(ir.extent(x, dims) - (1 if correction is None else correction.fixed()), 0)
        mean, squares = moments(x.widened(), dims)
        return _kept(finish(squares / freedom), dims, keepdim), _kept(mean, dims, keepdim)

    @lowers(f"{name}.correction", probe=probe)
    def alone(x: Value, dims: Dims, correction: Number | None, keepdim: bool) -> Value:
        return with_mean(x, dims, correction, keepdim)[0]


_spread("var", lambda variance: variance)
_spread("std", ir.sqrt)


@lowers("linalg_vector_norm", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype")
def norm(x: Value, order: Number | None, dims: Dims, keepdim: bool, *, result: torch.dtype) -> Value:
    x, dims, p = ir.promote(x, result), _dims(x, dims), 2 if order is None else order.fixed()
    if p != 0 and ir.extent(x, dims) == 1:
        size = abs(x)  # as in eager, which takes no power that could leave the range
    elif p == 2:
        size = ir.sqrt(ir.dot(x, x, dims, wide=True))
    elif p == 1:
        size = ir.total(abs(x), dims)
    elif p == 0:
        size = ir.total(x.ne(0).to(x.dtype), dims)
    elif math.isinf(p):
        size = (largest if p > 0 else smallest)(abs(x), dims)
    else:
        size = ir.power(ir.total(ir.power(abs(x), p), dims), 1 / p)
    return _kept(size, dims, keepdim)


@lowers("norm.Scalar", "norm.ScalarOpt_dtype")
def whole_norm(x: Value, order: Number | None, *, result: torch.dtype) -> Value:
    return norm(x, order, None, False, result=result)


def _shifted(x: Value, dim: int) -> Value:
    return x - largest(x, [dim]) if x.count else x


@lowers("_softmax")
def softmax(x: Value, dim: int) -> Value:
    weights = ir.exp(_shifted(x.widened(), dim))
    return weights * (1 / ir.total(weights, [dim]))


def masked_softmax(x: Value, dim: int) -> tuple[Value, Value]:
    """Softmax and the log of its denominator. Both are zero for a row that is -inf throughout."""
    peak = largest(x, [dim])
    is_masked = peak.eq(-math.inf)
    peak = ir.select(is_masked, 0, peak)
    weights = ir.exp(x - peak)
    denominator = ir.select(is_masked, 1, ir.total(weights, [dim]))
    return weights * (1 / denominator), peak + ir.log(denominator)


@lowers("_safe_softmax")
def safe_softmax(x: Value, dim: int, *, result: torch.dtype) -> Value:
    return masked_softmax(ir.promote(x, result), dim)[0] if x.count else x


@lowers("_log_softmax")
def log_softmax(x: Value, dim: int) -> Value:
    shifted = _shifted(x.widened(), dim)
    return shifted - ir.log(ir.total(ir.exp(shifted), [dim]))


@lowers("_softmax_backward_data")
def softmax_backward(grad: Value, y: Value, dim: int) -> Value:
    grad, y = grad.widened(), y.widened()
    return y * (grad - ir.dot(grad, y, [dim]))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(grad: Value, y: Value, dim: int) -> Value:
    grad = grad.widened()
    return grad - ir.exp(y.widened()) * ir.total(grad, [dim])
