"""Batch normalisation. All arithmetic that can be is done on one value a channel, not on the activations."""

from typing import Any, NamedTuple

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.rules.reducing.reductions import moments_in_one_pass
from wick._ops.values import Number, Value, constant, need

Results = tuple[Value, ...]
_DOUBLE = torch.float64


class Channels(NamedTuple):
    """The activations, in the dtype to compute in, and how their channels relate to vectors."""

    x: Value

    @property
    def others(self) -> list[int]:
        return [0, *range(2, self.x.rank)]

    @property
    def population(self) -> int:
        return ir.extent(self.x, self.others)

    def spread(self, vector: Value) -> Value:
        return ir.along(vector.to(self.x.dtype), 1, self.x.rank)

    def vector(self, x: Value) -> Value:
        return ir.reshape(x, (self.x.shape[1],))

    def normalised(self, mean: Value, inverse_std: Value, weight: Value | None, bias: Value | None) -> Value:
        """One fma, which becomes a convolution's epilogue."""
        scale = inverse_std if weight is None else inverse_std * self.vector(weight).to(mean.dtype)
        shift = ir.fma(-mean, scale, 0 if bias is None else self.vector(bias).to(mean.dtype))
        return ir.fma(self.x, self.spread(scale), self.spread(shift))

    def statistics(self) -> tuple[Value, Value]:
        """The mean, and the sum of squared deviations from it, as float64 vectors."""
        mean, squares = moments_in_one_pass(self.x, self.others)
        return self.vector(mean), self.vector(squares)


def _channels(x: Value) -> Channels:
    need(x.rank >= 2 and x.count, "channels, and elements")
    return Channels(x.widened())


def _evaluate(
    x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, eps: Number
) -> Results:
    channels = _channels(x)
    mean, variance = (channels.vector(each).to(channels.x.dtype) for each in (mean, variance))
    nothing = ir.zeros(x.dtype, (0,))
    return channels.normalised(mean, 1 / ir.sqrt(variance + eps), weight, bias), nothing, nothing


def _train(
    x: Value, weight: Value | None, bias: Value | None, running: Results, momentum: Number, eps: Number
) -> tuple[Results, Results]:
    """The op's three results, and the new running mean and variance."""
    channels = _channels(x)
    mean, squares = channels.statistics()
    inverse_std = 1 / ir.sqrt(squares / channels.population + eps)
    # Eager gives a constant channel no scale at all when eps is zero.
    inverse_std = ir.select(inverse_std.eq(float("inf")), 0, inverse_std)
    rate = momentum.to(_DOUBLE)
    batch = (mean, squares / (channels.population - 1))
    blended = tuple(
        rate * new + (1 - rate) * old.to(_DOUBLE) for new, old in zip(batch, running, strict=False)
    )
    return (channels.normalised(mean, inverse_std, weight, bias), mean, inverse_std), blended


@lowers("native_batch_norm", "_native_batch_norm_legit")
def batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: Number,
    eps: Number,
) -> Results:
    running = tuple(each for each in (mean, variance) if each is not None)
    need(len(running) == 2 or (training and not running), "both running statistics")
    if not training:
        return _evaluate(x, weight, bias, running[0], running[1], eps)
    results, blended = _train(x, weight, bias, running, momentum, eps)
    for target, new in zip(running, blended, strict=True):
        ir.write(target, new)
    return results


@lowers("_native_batch_norm_legit.no_stats")
def without_statistics(
    x: Value, weight: Value | None, bias: Value | None, training: bool, momentum: Number, eps: Number
) -> Results:
    return batch_norm(x, weight, bias, None, None, training, momentum, eps)


@lowers("_native_batch_norm_legit_functional")
def functional(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    training: bool,
    momentum: Number,
    eps: Number,
) -> Results:
    if not training:
        return (*_evaluate(x, weight, bias, mean, variance, eps), mean, variance)
    results, blended = _train(x, weight, bias, (mean, variance), momentum, eps)
    return (*results, *blended)


def _fixed_mode(name: str, training: bool, reserves: bool, writes: bool) -> None:
    """Registers a variant without a `training` argument. Some also return cuDNN's reserve, which is empty."""

    @lowers(name)
    def rule(*arguments: Any) -> Results:
        x, weight, bias, mean, variance, momentum, eps = arguments
        normalise = batch_norm if writes else functional
        results = normalise(x, weight, bias, mean, variance, training, momentum, eps)
        return (*results[:3], *[ir.zeros(torch.uint8, (0,))] * reserves, *results[3:])


_fixed_mode("_native_batch_norm_legit_no_training", training=False, reserves=False, writes=True)
_fixed_mode("_batch_norm_no_update", training=False, reserves=True, writes=True)
_fixed_mode("_batch_norm_with_update", training=True, reserves=True, writes=True)
_fixed_mode("_batch_norm_with_update_functional", training=True, reserves=True, writes=False)


@lowers("native_batch_norm_backward", "batch_norm_backward")
def batch_norm_backward(
    grad: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    saved_mean: Value | None,
    saved_inverse_std: Value | None,
    training: bool,
    eps: Number,
) -> Results:
    channels = _channels(x)
    statistics = (saved_mean, saved_inverse_std) if training else (running_mean, running_variance)
    mean, inverse_std = (channels.vector(each).to(_DOUBLE) for each in statistics if each is not None)
    if not training:
        inverse_std = 1 / ir.sqrt(inverse_std + eps)
    grad, x = grad.widened(), channels.x
    grad_total = ir.total(grad, channels.others, wide=True)
    products = ir.dot(grad, x, channels.others, wide=True)
    for_bias = channels.vector(grad_total)
    for_weight = (channels.vector(products) - mean * for_bias) * inverse_std
    scale = inverse_std * (constant(1, _DOUBLE) if weight is None else channels.vector(weight).to(_DOUBLE))
    if not training:
        return grad * channels.spread(scale), for_weight, for_bias
    share = -scale / channels.population
    direct = ir.fma(grad, channels.spread(scale), channels.spread(for_bias * share))
    slope = channels.spread(for_weight * inverse_std * share)
    return ir.fma(x - channels.spread(mean), slope, direct), for_weight, for_bias
