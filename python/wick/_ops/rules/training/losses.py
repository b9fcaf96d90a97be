"""Loss functions and their gradients. Cross-entropy and KL divergence reach the lowering in pieces."""

import math
from collections.abc import Callable

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.rules.reducing.sorting import take_along
from wick._ops.values import Number, Value, constant, need

_NONE, _MEAN, _SUM = range(3)


def _summed(x: Value) -> Value:
    return ir.reshape(ir.total(x, range(x.rank)), ())


def reduced(losses: Value, reduction: int) -> Value:
    if reduction == _NONE:
        return losses
    return ir.reshape(ir.mean(losses, range(losses.rank)), ()) if reduction == _MEAN else _summed(losses)


def share(grad: Value, x: Value, reduction: int) -> Value:
    """The gradient of each element's loss."""
    return grad * (1 / x.count) if reduction == _MEAN and x.count else grad


def _labels(x: Value, target: Value, weight: Value | None, ignored: int) -> tuple[Value, Value, Value]:
    """The checked labels, with 0 for ignored ones; which labels count; and their weights, 0 if ignored."""
    need(x.count or not target.count, "classes")
    classes = x.shape[min(1, x.rank - 1)]
    target = ir.reshape(target.to(torch.int64), ir.replaced(x.shape, min(1, x.rank - 1), 1))
    counts = target.ne(ignored)
    is_valid = ~counts | ((target >= 0) & (target < classes))
    message = "Target {} is out of bounds for {size} classes."
    label = ir.select(counts, ir.require(target, is_valid, IndexError, message, classes), 0)
    if weight is None:
        return label, counts, counts.to(x.dtype)
    weights = ir.gather(weight, label, label.shape, [0] * label.rank)
    return label, counts, ir.select(counts, weights.to(x.dtype), 0)


@lowers("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> tuple[Value, Value]:
    x, dim = x.widened(), min(1, x.rank - 1)
    label, counts, weights = _labels(x, target, weight, ignored)
    losses = ir.select(counts, -take_along(x, dim, label) * weights, 0)
    if reduction == _NONE and x.rank > 1:
        return ir.drop(losses, [dim]), constant(0, x.dtype)
    total, total_weight = _summed(losses), _summed(weights)
    return total / total_weight if reduction == _MEAN else total, total_weight


@lowers("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    grad: Value,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: int,
    total_weight: Value,
) -> Value:
    grad, dim = grad.widened(), min(1, x.rank - 1)
    label, counts, weights = _labels(ir.undefined(grad.dtype, x.shape), target, weight, ignored)
    grad = ir.reshape(grad, label.shape if reduction == _NONE else ())
    if reduction == _MEAN:
        grad = grad / ir.reshape(total_weight.to(grad.dtype), ())
    narrowest = torch.int32 if x.shape[dim] < 2**31 else torch.int64
    classes = ir.along(ir.iota(x.shape[dim]).to(narrowest), dim, x.rank)
    return ir.select(classes.eq(label.to(narrowest)), ir.select(counts, -grad * weights, 0), 0)


Formula = Callable[..., Value]


def _distance(name: str, loss: Formula, slope: Formula, least: float = 0) -> None:
    """Registers a loss of input - target, which may have a parameter, and its derivative."""

    def parameters(x: Value, numbers: tuple[Number, ...]) -> list[Value]:
        return [x.peer(number.within(least, math.inf)) for number in numbers]

    @lowers(name)
    def forward(x: Value, target: Value, reduction: int, *numbers: Number, result: torch.dtype) -> Value:
        error = ir.promote(x, result) - ir.promote(target, result)
        return reduced(loss(error, *parameters(error, numbers)), reduction)

    @lowers(f"{name}_backward")
    def backward(
        grad: Value, x: Value, target: Value, reduction: int, *numbers: Number, result: torch.dtype
    ) -> Value:
        error = ir.promote(x, result) - ir.promote(target, result)
        return slope(error, *parameters(error, numbers)) * share(ir.promote(grad, result), x, reduction)


_distance("mse_loss", lambda error: error * error, lambda error: 2 * error)
_distance(
    "smooth_l1_loss",
    lambda error, beta: ir.select(abs(error) < beta, 0.5 * error * error / beta, abs(error) - 0.5 * beta),
    lambda error, beta: ir.select(abs(error) >= beta, ir.sign(error), error / beta),
    least=math.ulp(0),
)
_distance(
    "huber_loss",
    lambda error, delta: ir.select(
        abs(error) < delta, 0.5 * error * error, delta * (abs(error) - 0.5 * delta)
    ),
    lambda error, delta: ir.clamp(error, -delta, delta),
    least=math.ulp(0),
)


def _weighted(x: Value, weight: Value | None) -> Value:
    return x if weight is None else x * weight.to(x.dtype)


def _probability(x: Value, role: str) -> Value:
    message = f"all elements of {role} should be between 0 and 1, but one is {{}}"
    return ir.require(x, (x >= 0) & (x <= 1), RuntimeError, message)


@lowers("binary_cross_entropy")
def binary_cross_entropy(x: Value, target: Value, weight: Value | None, reduction: int) -> Value:
    x = _probability(x.widened(), "input")
    target = _probability(ir.reshape(target.widened(), x.shape), "target")
    losses = (target - 1) * ir.maximum(ir.log1p(-x), -100) - target * ir.maximum(ir.log(x), -100)
    return reduced(_weighted(losses, weight), reduction)


@lowers("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    grad: Value, x: Value, target: Value, weight: Value | None, reduction: int
) -> Value:
    x, target = x.widened(), ir.reshape(target.widened(), x.shape)
    need(grad.count == 1 or grad.shape == x.shape, "one gradient, or one for each element")
    smallest = constant(1e-12, torch.float32).to(x.dtype)
    slope = (x - target) / ir.maximum((1 - x) * x, smallest)
    return _weighted(slope * share(grad.widened(), x, reduction), weight)


@lowers("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Value, target: Value, weight: Value | None, positive_weight: Value | None, reduction: int
) -> Value:
    need(x.dtype == target.dtype, "one dtype")
    x, target = x.widened(), target.widened()
    log_sigmoid = ir.minimum(x, 0) - ir.log1p(ir.exp(-abs(x)))
    if positive_weight is not None:
        log_sigmoid = log_sigmoid * ((positive_weight.to(x.dtype) - 1) * target + 1)
    return reduced(_weighted((1 - target) * x - log_sigmoid, weight), reduction)
