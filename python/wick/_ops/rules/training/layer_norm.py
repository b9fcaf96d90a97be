"""Layer, group and weight normalisation, which scale each row of a tensor, and their gradients."""

from collections.abc import Sequence

import torch

from wick._ops import ir
from wick._ops.probes import full_size, miniature
from wick._ops.registry import lowers
from wick._ops.rules.reducing.reductions import moments_in_one_pass, precise_mean
from wick._ops.values import Number, Value, need, row_major

Results = tuple[Value, Value, Value]

_ROWS = miniature("normalized_shape")


def _standardised(x: Value, dims: Sequence[int], eps: Number) -> Results:
    """Also the mean and the inverse standard deviation. Two passes over a row, which stays in the cache."""
    need(ir.extent(x, dims), "rows with elements")
    mean = precise_mean(x, dims).to(x.dtype)
    centred = x - mean
    inverse_std = 1 / ir.sqrt(ir.dot(centred, centred, dims) / ir.extent(x, dims) + eps)
    return centred * inverse_std, mean, inverse_std


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    if weight is None:
        return x if bias is None else x + bias.to(x.dtype)
    return x * weight.to(x.dtype) if bias is None else ir.fma(x, weight.to(x.dtype), bias.to(x.dtype))


@lowers("native_layer_norm", probe=_ROWS)
def layer_norm(x: Value, shape: list[int], weight: Value | None, bias: Value | None, eps: Number) -> Results:
    y, mean, inverse_std = _standardised(x.widened(), range(x.rank - len(shape), x.rank), eps)
    return _affine(y, weight, bias), mean, inverse_std


@lowers("native_layer_norm_backward", probe=_ROWS)
def layer_norm_backward(
    grad: Value, x: Value, shape: list[int], mean: Value, inverse_std: Value, weight: Value | None
) -> Results:
    outer, row = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    grad, x, count = grad.widened(), x.widened(), ir.extent(x, row)
    need(count, "rows with elements")
    by_row = [1 if dim in row else size for dim, size in enumerate(x.shape)]
    mean, inverse_std = (ir.reshape(each.to(x.dtype), by_row) for each in (mean, inverse_std))
    # The sums take their factors negated. They then share no value with the rest, so none is stored.
    negated = _affine(-grad, weight, None)
    total, along = ir.total(negated, row, wide=True), ir.dot(negated, mean - x, row, wide=True)
    offset, slope = (total / count).to(x.dtype), (along / count * inverse_std.to(along.dtype)).to(x.dtype)
    standard = (x - mean) * inverse_std
    return (
        (_affine(grad, weight, None) + offset - standard * slope) * inverse_std,
        ir.drop(ir.dot(grad, standard, outer), outer),
        ir.drop(ir.total(grad, outer), outer),
    )


def _grouped(x: Value, groups: int) -> Value:
    """As [batch, group, channel, the spatial dimensions...]."""
    need(x.rank >= 2, "channels")
    return ir.reshape(x.widened(), ir.replaced(x.shape, 1, groups, x.shape[1] // groups))


def _by_group(vector: Value | None, grouped: Value) -> Value | None:
    return None if vector is None else ir.reshape(vector, (*grouped.shape[1:3], *[1] * (grouped.rank - 3)))


@lowers("native_group_norm", probe=full_size)
def group_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: Number,
) -> Results:
    need(x.shape[:2] == (batch, channels), "the sizes it is told")
    grouped = _grouped(x, groups)
    row = range(2, grouped.rank)
    need(ir.extent(grouped, row), "rows with elements")
    mean, squares = moments_in_one_pass(grouped, row)
    mean, inverse_std = (
        mean.to(grouped.dtype),
        1 / ir.sqrt((squares / ir.extent(grouped, row)).to(grouped.dtype) + eps),
    )
    # By channel again, since joining the groups of a channels-last result would copy it.
    ones = (1,) * (x.rank - 2)
    centre, scale = (
        ir.reshape(ir.expand(each, (*grouped.shape[:3], *ones)), (batch, channels, *ones))
        for each in (mean, inverse_std)
    )
    weight, bias = (None if each is None else ir.along(each, 1, x.rank) for each in (weight, bias))
    return (
        _affine((x.widened() - centre) * scale, weight, bias),
        ir.reshape(mean, (batch, groups)),
        ir.reshape(inverse_std, (batch, groups)),
    )


@lowers("native_group_norm_backward", probe=full_size)
def group_norm_backward(
    grad: Value,
    x: Value,
    mean: Value,
    inverse_std: Value,
    weight: Value | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
) -> Results:
    need(x.shape[:2] == (batch, channels) and grad.shape == x.shape, "the sizes it is told")
    grad, grouped = _grouped(grad, groups), _grouped(x, groups)
    count, pixels = ir.extent(grouped, range(2, grad.rank)), range(3, grad.rank)
    need(count, "rows with elements")
    by_group = (batch, groups, *[1] * (grad.rank - 2))
    mean, inverse_std = (ir.reshape(each.to(grad.dtype), by_group) for each in (mean, inverse_std))
    # One pass gives two sums for each channel of each image, from which the rest follows in float64.
    total, scale = ir.total(grad, pixels, wide=True), inverse_std.to(torch.float64)
    if grad.dtype == torch.float64:
        along = ir.dot(grad, grouped - mean, pixels) * scale
    else:
        along = (ir.dot(grad, grouped, pixels, wide=True) - total * mean.to(torch.float64)) * scale
    factor = _affine(scale, _by_group(weight, grouped), None)
    offset, slope = (ir.total(each * factor, [2]) / -count for each in (total, along))
    factor, offset, slope = (each.to(grad.dtype) for each in (factor, offset, slope))
    return (
        ir.reshape(ir.fma((grouped - mean) * inverse_std, slope, grad * factor + offset), x.shape),
        ir.reshape(ir.total(along, [0]), (channels,)),
        ir.reshape(ir.total(total, [0]), (channels,)),
    )


def _other_dims(x: Value, dim: int) -> list[int]:
    need(x.rank > 1 and x.count and x.meta.strides == row_major(x.shape), "a contiguous weight")
    return [other for other in range(x.rank) if other != dim]


@lowers("_weight_norm_interface")
def weight_norm(direction: Value, length: Value, dim: int) -> tuple[Value, Value]:
    others, direction = _other_dims(direction, dim), direction.widened()
    norm = ir.sqrt(ir.dot(direction, direction, others))
    return direction * (ir.reshape(length.widened(), norm.shape) / norm), ir.reshape(norm, length.shape)


@lowers("_weight_norm_interface_backward")
def weight_norm_backward(
    grad: Value, direction: Value, length: Value, norm: Value, dim: int
) -> tuple[Value, Value]:
    others, grad, direction = _other_dims(direction, dim), grad.widened(), direction.widened()
    projection = ir.dot(grad, direction, others)
    scale, norm = (ir.reshape(each.widened(), projection.shape) for each in (length, norm))
    for_direction = (grad - direction * (projection / norm / norm)) * (scale / norm)
    return for_direction, ir.reshape(projection / norm, length.shape)
