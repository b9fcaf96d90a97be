"""Sampling images and volumes at the points of a grid: each point is a window over the flattened pixels."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

import torch

from wick._ops import ir
from wick._ops.probes import miniature
from wick._ops.registry import lowers
from wick._ops.rules.spatial import windows
from wick._ops.rules.spatial.upsampling import cubic_weight
from wick._ops.values import Value, constant, need, node

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC_SHARPNESS = -0.75


class Taps(NamedTuple):
    """Along one dimension, as [batch, taps, points]."""

    positions: Value
    weights: Value
    slopes: Value  # of the weights, by the grid's coordinate


def _padded(position: Value, size: int, padding: int, aligns_corners: bool) -> tuple[Value, Value]:
    """The position inside the image that the padding repeats, and its derivative."""
    slope = constant(1, position.dtype)
    if padding == _ZEROS:
        return position, slope
    if padding == _REFLECTION and size > 1:
        low, period = (0, 2 * size - 2) if aligns_corners else (-0.5, 2 * size)
        distance = abs(position - low)
        ahead = distance - ir.trunc(distance / period) * period
        returns = ahead > period - ahead
        slope = ir.select(returns ^ (position < low), -slope, slope)
        position = ir.select(returns, period - ahead, ahead) + low
    is_inside = (position > 0) & (position < size - 1)
    return ir.select(position > 0, ir.minimum(position, size - 1), 0), ir.select(is_inside, slope, 0)


def _cubic_slope(distance: Value) -> Value:
    a, d = _CUBIC_SHARPNESS, distance
    return ir.select(d <= 1, (3 * (a + 2) * d - 2 * (a + 3)) * d, (3 * a * d - 10 * a) * d + 8 * a)


def _taps(coordinate: Value, size: int, mode: int, padding: int, aligns_corners: bool) -> Taps:
    scale = (size - aligns_corners) / 2
    position = (coordinate + 1) * scale if aligns_corners else ir.fma(coordinate + 1, scale, -0.5)
    if mode == _CUBIC:
        left, steps = ir.floor(position), ir.iota(4, 1).to(position.dtype) - 1
        offset = position - left - steps
        slopes = _cubic_slope(abs(offset)) * ir.select(steps > 0, -scale, constant(scale, position.dtype))
        positions = _padded(left + steps, size, padding, aligns_corners)[0]
        return Taps(positions, cubic_weight(abs(offset), _CUBIC_SHARPNESS), slopes)
    position, slope = _padded(position, size, padding, aligns_corners)
    if mode == _NEAREST:
        ones = constant(1, position.dtype, position.shape)
        return Taps(node("round", position), ones, ir.zeros(position.dtype, position.shape))
    left, steps = ir.floor(position), ir.iota(2, 1).to(position.dtype)
    weights = ir.select(steps > 0, position - left, 1 - (position - left))
    return Taps(left + steps, weights, ir.expand(slope * scale * (steps * 2 - 1), weights.shape))


def _crossed(factors: Iterable[Value]) -> list[Value]:
    """Gives each dimension's taps a dimension of their own, so that they broadcast against each other."""
    factors = list(factors)
    return [
        ir.reshape(
            each, (each.shape[0], *ir.replaced((1,) * len(factors), dim, each.shape[1]), each.shape[2])
        )
        for dim, each in enumerate(factors)
    ]


def _flat(table: Value) -> Value:
    return ir.reshape(table, (table.shape[0], math.prod(table.shape[1:-1]), table.shape[-1]))


def _product(factors: Iterable[Value]) -> Value:
    return _flat(functools.reduce(operator.mul, _crossed(factors)))


def _windows(
    x: Value, grid: Value, mode: int, padding: int, aligns_corners: bool
) -> tuple[Value, list[Taps]]:
    """The flat positions of all taps, -1 outside the image; and each dimension's taps."""
    need(x.count and grid.count and math.prod(x.shape[2:]) < 2**31, "elements, and int32 positions")
    batch, rank = grid.shape[0], grid.shape[-1]
    need(rank == x.rank - 2, "a coordinate for each dimension")
    points = ir.reshape(grid.widened(), (batch, 1, grid.count // (batch * rank), rank))
    axes = [
        _taps(ir.drop(ir.narrow(points, 3, rank - 1 - dim, 1), [3]), size, mode, padding, aligns_corners)
        for dim, size in enumerate(x.shape[2:])
    ]
    flat, is_inside = constant(0, torch.int32), constant(True, torch.bool)
    for size, position in zip(x.shape[2:], _crossed(axis.positions for axis in axes), strict=True):
        is_inside = is_inside & ((position >= 0) & (position < size))
        flat = flat * size + position.to(torch.int32)
    return _flat(ir.select(is_inside, flat, -1)), axes


def _pixels(x: Value) -> Value:
    return ir.reshape(x.widened(), (*x.shape[:2], math.prod(x.shape[2:])))


@lowers("grid_sampler_2d", "grid_sampler_3d", probe=miniature(keeps=(-1,)))
def grid_sample(x: Value, grid: Value, mode: int, padding: int, aligns_corners: bool) -> Value:
    taps, axes = _windows(x, grid, mode, padding, aligns_corners)
    weights = _product(axis.weights for axis in axes)
    if x.rank == 4:  # Eager multiplies the padding's zeros, so a NaN weight shows.
        taps = ir.select(ir.is_nan(weights), 0, taps)
    return ir.reshape(windows.resample(_pixels(x), 2, taps, weights), (*x.shape[:2], *grid.shape[1:-1]))


@lowers("grid_sampler_2d_backward", "grid_sampler_3d_backward", probe=miniature(keeps=(-1,)))
def grid_sample_backward(
    grad: Value, x: Value, grid: Value, mode: int, padding: int, aligns_corners: bool
) -> tuple[Value, Value]:
    taps, axes = _windows(x, grid, mode, padding, aligns_corners)
    grad, pixels = _pixels(grad), _pixels(x)
    spread = windows.spread(grad, 2, taps, _product(axis.weights for axis in axes), pixels.shape[2])
    if mode == _NEAREST:
        return ir.reshape(spread, x.shape), ir.zeros(grid.dtype, grid.shape)
    parts = []
    for moved in reversed(axes):
        slopes = _product(axis.slopes if axis is moved else axis.weights for axis in axes)
        parts.append(ir.unsqueeze(ir.dot(grad, windows.resample(pixels, 2, taps, slopes), [1]), -1))
    return ir.reshape(spread, x.shape), ir.reshape(ir.concatenate(parts, -1), grid.shape)
