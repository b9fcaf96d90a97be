"""Nearest, linear, cubic and antialiased resizing, one dimension at a time, and the gradients."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from wick._ops import ir
from wick._ops.probes import miniature
from wick._ops.registry import lowers
from wick._ops.rules.spatial import windows
from wick._ops.values import Number, Value, constant, need

# The positions that each result along a dimension reads, and their weights, as [taps, results].
Taps = tuple[Value, Value]


class Axis(NamedTuple):
    """One dimension's change of size. Positions are computed in `dtype`, step for step as in eager."""

    dim: int
    size: int
    new_size: int
    scale: float | None
    aligns_corners: bool
    dtype: torch.dtype

    def ratio(self, dtype: torch.dtype) -> Value:
        # For these two sizes, some of eager's kernels ignore the scale and others do not.
        if self.scale and self.new_size in (self.size, 2 * self.size):
            need(self.scale * self.size == self.new_size, "a scale that matches the sizes")
        return constant(1 / self.scale, dtype) if self.scale else constant(self.size, dtype) / self.new_size

    def positions(self) -> Value:
        position = ir.iota(self.new_size).to(self.dtype)
        if self.aligns_corners:
            return position * (constant(self.size - 1, self.dtype) / max(self.new_size - 1, 1))
        return ir.fma(position + 0.5, self.ratio(self.dtype), -0.5)

    def clipped(self, position: Value) -> Value:
        return ir.clamp(position.to(torch.int64), 0, self.size - 1)


def _nearest(centre: float) -> Callable[[Axis], Taps]:
    def taps(axis: Axis) -> Taps:
        position = ir.iota(1, axis.new_size).to(axis.dtype) + centre
        if axis.dtype == torch.float64:
            need(_is_safely_nearest(axis, centre), "no position that eager's kernels round differently")
        return axis.clipped(position * axis.ratio(axis.dtype)), constant(1, axis.dtype)

    return taps


def _is_safely_nearest(axis: Axis, centre: float) -> bool:
    """For float64, some of eager's kernels find positions in float32 and some do not."""
    ratio = 1 / axis.scale if axis.scale else axis.size / axis.new_size
    positions = torch.arange(axis.new_size, dtype=torch.float64) + centre
    exact = positions * ratio
    rounded = (exact.float(), positions.float() * ratio)
    return all(each.long().equal(exact.long()) for each in rounded)


def _linear(axis: Axis) -> Taps:
    position, step = ir.maximum(axis.positions(), 0), ir.iota(2, 1)
    left = axis.clipped(position)
    weight = ir.clamp(position - left.to(axis.dtype), 0, 1)
    resizes = constant(axis.size, torch.int64).ne(axis.new_size)  # A guard on this would rarely be met.
    return axis.clipped(left + ir.select(resizes, step, 0)), ir.select(step > 0, weight, 1 - weight)


def cubic_weight(distance: Value, a: float) -> Value:
    """Keys' convolution kernel, up to a distance of 2."""
    d = distance
    return ir.select(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a)


def _cubic(axis: Axis) -> Taps:
    position, steps = axis.positions(), ir.iota(4, 1).to(axis.dtype) - 1
    left = ir.floor(position)
    return axis.clipped(left + steps), cubic_weight(abs(position - left - steps), -0.75)


def _lanczos_weight(distance: Value) -> Value:
    angle = distance * math.pi
    return ir.select(distance > 0, ir.sin(angle) / angle * (ir.sin(angle / 3) / (angle / 3)), 1)


def _antialiased(radius: int, weight_at: Callable[[Value], Value]) -> Callable[[Axis], Taps]:
    """A filter that widens as the image shrinks, and is normalised where the edges cut it."""

    def taps(axis: Axis) -> Taps:
        if axis.aligns_corners:
            ratio = (axis.size - 1) / (axis.new_size - 1) if axis.new_size > 1 else 0
            scale = constant(ratio, axis.dtype)
        else:
            ratio, scale = 1 / axis.scale if axis.scale else axis.size / axis.new_size, axis.ratio(axis.dtype)
        stretch = ir.maximum(scale, 1)
        centre = (ir.iota(axis.new_size).to(axis.dtype) + 0.5) * scale
        first = ir.maximum((centre - stretch * radius + 0.5).to(torch.int64), 0)
        end = ir.minimum((centre + stretch * radius + 0.5).to(torch.int64), axis.size)
        positions = first + ir.iota(min(math.ceil(2 * radius * max(ratio, 1)) + 1, axis.size), 1)
        distance = abs((positions.to(axis.dtype) - centre + 0.5) * (1 / stretch))
        weights = ir.select((positions < end) & (distance < radius), weight_at(distance), 0)
        total = ir.total(weights, [0])
        return ir.select(positions < end, positions, -1), weights / ir.select(total.eq(0), 1, total)

    return taps


def _axes(shape: Sequence[int], sizes: list[int], options: Sequence[Any], dtype: torch.dtype) -> list[Axis]:
    """`options` are `align_corners`, which nearest resizing lacks, and a scale for each dimension."""
    need(0 not in shape[2:], "pixels")
    dtype = dtype if dtype == torch.float64 else torch.float32
    scales = [each.fixed() if isinstance(each, Number) else 0 for each in options[-len(sizes) :]]
    return [
        Axis(dim, shape[dim], new_size, scale if scale > 0 else None, options[0] is True, dtype)
        for dim, (new_size, scale) in enumerate(zip(sizes, scales, strict=True), 2)
    ]


def _in_cheapest_order(axes: list[Axis]) -> list[Axis]:
    """The innermost dimension costs the most for each element, so its turn comes when there are fewest."""
    shrinking = [axis for axis in axes if axis.new_size < axis.size]
    return shrinking + [axis for axis in reversed(axes) if axis.new_size >= axis.size]


def _copied(x: Value, dim: int, positions: Value) -> Value:
    if x.is_float:  # The maximum of one tap is a copy, in whatever layout x has.
        return windows.largest(x, dim, positions)[0]
    return ir.take_slices(x, dim, ir.drop(positions, [0]))


def _register(name: str, rank: int, taps: Callable[[Axis], Taps]) -> None:
    probe, copies = miniature("input_size", keeps=range(-rank, 0)), "nearest" in name

    @lowers(name, probe=probe)
    def forward(x: Value, sizes: list[int], *options: Any) -> Value:
        need(copies or x.is_float, "floats to interpolate")
        x = x if copies else x.widened()
        for axis in _in_cheapest_order(_axes(x.shape, sizes, options, x.dtype)):
            positions, weights = taps(axis)
            x = (
                _copied(x, axis.dim, positions)
                if copies
                else windows.resample(x, axis.dim, positions, weights)
            )
        return x

    @lowers(f"{name}_backward", probe=probe)
    def backward(grad: Value, sizes: list[int], shape: list[int], *options: Any) -> Value:
        grad = grad.widened()
        for axis in reversed(_in_cheapest_order(_axes(shape, sizes, options, grad.dtype))):
            grad = windows.spread(grad, axis.dim, *taps(axis), axis.size)
        return grad


for _rank, _prefix in enumerate(("", "bi", "tri"), 1):
    _register(f"upsample_nearest{_rank}d", _rank, _nearest(0.0))
    _register(f"_upsample_nearest_exact{_rank}d", _rank, _nearest(0.5))
    _register(f"upsample_{_prefix}linear{_rank}d", _rank, _linear)
_register("upsample_bicubic2d", 2, _cubic)
_register("_upsample_bilinear2d_aa", 2, _antialiased(1, lambda distance: 1 - distance))
_register("_upsample_bicubic2d_aa", 2, _antialiased(2, lambda distance: cubic_weight(distance, -0.5)))
_register("_upsample_lanczos2d_aa", 2, _antialiased(3, _lanczos_weight))
