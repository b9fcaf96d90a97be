"""Nearest, linear and cubic resizing, one dimension at a time, and the gradients."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from wick._ops import ir
from wick._ops.probes import miniature
from wick._ops.registry import lowers
from wick._ops.values import Number, Value, constant, need

# The source positions that each result along a dimension reads, with their weights unless there is one tap.
Taps = list[tuple[Value, Value | None]]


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

    def repeats(self) -> int:
        """How often nearest resizing repeats each element, if that is a power of two and so exact; else 0."""
        factor = self.new_size // self.size
        is_whole = factor * self.size == self.new_size and self.scale in (None, factor)
        return factor if is_whole and factor.bit_count() == 1 else 0


def _nearest(centre: float) -> Callable[[Axis], Taps]:
    def taps(axis: Axis) -> Taps:
        need(axis.dtype != torch.float64, "float32 positions")  # eager's kernels differ among themselves
        position = ir.iota(axis.new_size).to(torch.float32) + centre
        return [(axis.clipped(position * axis.ratio(torch.float32)), None)]

    return taps


def _linear(axis: Axis) -> Taps:
    position = ir.maximum(axis.positions(), 0)
    left = axis.clipped(position)
    weight = ir.clamp(position - left.to(axis.dtype), 0, 1)
    right = left if axis.size == axis.new_size else axis.clipped(left + 1)
    return [(left, 1 - weight), (right, weight)]


def _cubic(axis: Axis) -> Taps:
    """Keys' convolution kernel, with a = -0.75."""
    position, a = axis.positions(), -0.75
    left = ir.floor(position)
    distances = [abs(position - left - step) for step in (-1, 0, 1, 2)]
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in distances[1:3]]
    far = [((a * d - 5 * a) * d + 8 * a) * d - 4 * a for d in distances[::3]]
    return [(axis.clipped(left + step), weight) for step, weight in enumerate((far[0], *near, far[1]), -1)]


def _axes(shape: Sequence[int], sizes: list[int], options: Sequence[Any], dtype: torch.dtype) -> list[Axis]:
    """`options` are `align_corners`, which nearest resizing lacks, and a scale for each dimension."""
    need(0 not in shape, "elements")
    scales = [each.fixed() if isinstance(each, Number) else 0 for each in options[-len(sizes) :]]
    return [
        Axis(dim, shape[dim], new_size, scale if scale > 0 else None, options[0] is True, dtype)
        for dim, (new_size, scale) in enumerate(zip(sizes, scales, strict=True), 2)
    ]


def _weighted(x: Value, dim: int, weight: Value | None) -> Value:
    return x if weight is None else x * ir.along(weight, dim, x.rank)


def _register(name: str, rank: int, taps: Callable[[Axis], Taps]) -> None:
    probe, copies = miniature("input_size", keeps=range(-rank, 0)), "nearest" in name

    @lowers(name, probe=probe)
    def forward(x: Value, sizes: list[int], *options: Any) -> Value:
        need(copies or x.is_float, "floats to interpolate")
        x = x if copies else x.widened()
        for axis in reversed(_axes(x.shape, sizes, options, x.dtype)):
            dim = axis.dim
            if copies and axis.repeats():
                runs = ir.expand(
                    ir.unsqueeze(x, dim + 1), ir.replaced(x.shape, dim, axis.size, axis.repeats())
                )
                x = ir.reshape(runs, ir.replaced(x.shape, dim, axis.new_size))
            else:
                terms = [
                    _weighted(ir.take_slices(x, dim, index), dim, weight) for index, weight in taps(axis)
                ]
                x = sum(terms[1:], terms[0])
        return x

    @lowers(f"{name}_backward", probe=probe)
    def backward(grad: Value, sizes: list[int], shape: list[int], *options: Any) -> Value:
        grad = grad.widened()
        for axis in _axes(shape, sizes, options, grad.dtype):
            dim = axis.dim
            if copies and axis.repeats():
                runs = ir.reshape(grad, ir.replaced(grad.shape, dim, axis.size, axis.repeats()))
                total = ir.drop(ir.total(runs, [dim + 1]), [dim + 1])
            else:
                total = ir.zeros(grad.dtype, ir.replaced(grad.shape, dim, axis.size))
                for index, weight in taps(axis):
                    total = ir.put_slices(total, dim, index, _weighted(grad, dim, weight), accumulate=True)
            grad = total
        return grad


for _rank, _prefix in enumerate(("", "bi", "tri"), 1):
    _register(f"upsample_nearest{_rank}d", _rank, _nearest(0.0))
    _register(f"_upsample_nearest_exact{_rank}d", _rank, _nearest(0.5))
    _register(f"upsample_{_prefix}linear{_rank}d", _rank, _linear)
_register("upsample_bicubic2d", 2, _cubic)
