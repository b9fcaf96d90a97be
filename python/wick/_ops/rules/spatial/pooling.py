"""Maximum and average pooling, fixed, adaptive and fractional; their gradients, and unpooling.

Fixed windows over float32 images have primitives of their own. All others are pooled one dimension at a time.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from wick._ops import ir
from wick._ops.probes import full_size, miniature
from wick._ops.registry import lowers
from wick._ops.rules.reducing.sorting import take_along
from wick._ops.rules.spatial import windows
from wick._ops.symbols import is_symbolic, smaller
from wick._ops.values import Shape, Value, constant, need, node, row_major


class Fixed(NamedTuple):
    """The windows along one dimension."""

    size: int
    parts: int
    kernel: int
    stride: int
    padding: int = 0
    dilation: int = 1

    def taps(self) -> Value:
        return ir.iota(self.parts) * self.stride - self.padding + ir.iota(self.kernel, 1) * self.dilation

    def lengths(self, counts_padding: bool) -> Value:
        start, margin = ir.iota(self.parts) * self.stride - self.padding, self.padding * counts_padding
        return ir.minimum(start + self.kernel, self.size + margin) - ir.maximum(start, -margin)


class Adaptive(NamedTuple):
    """Windows that divide a dimension as evenly as they can, and overlap where they must."""

    size: int
    parts: int

    def _bounds(self) -> tuple[Value, Value]:
        part = ir.iota(self.parts)
        return part * self.size / self.parts, ((part + 1) * self.size + (self.parts - 1)) / self.parts

    def taps(self) -> Value:
        start, end = self._bounds()
        common = 1 if is_symbolic(self) else math.gcd(*self)  # With 1, a tap may be left over.
        longest = (self.size + 2 * self.parts - common - 1) // self.parts
        positions = start + ir.iota(longest, 1)
        return ir.select(positions < end, positions, -1)

    def lengths(self, counts_padding: bool) -> Value:
        start, end = self._bounds()
        return end - start


Axes = Sequence[Fixed | Adaptive]


def _fixed(rank: int, shape: Shape, rounds_up: bool, *lists: Sequence[int]) -> Axes:
    """From the kernel, stride, padding and dilation, each of which may be one number for all dimensions."""
    kernel, stride, *rest = lists
    full = [list(each) * (rank // len(each)) for each in (kernel, stride or kernel, *rest)]
    return [
        _counted(Fixed(size, 0, *each), rounds_up) for size, *each in zip(shape[-rank:], *full, strict=True)
    ]


def _counted(axis: Fixed, rounds_up: bool) -> Fixed:
    """A last window that sticks out counts if it starts before the padding."""
    room = axis.size + 2 * axis.padding - axis.dilation * (axis.kernel - 1) - 1
    if not rounds_up:
        return axis._replace(parts=room // axis.stride + 1)
    return axis._replace(
        parts=smaller(-(-room // axis.stride), (axis.size + axis.padding - 1) // axis.stride) + 1
    )


def _adaptive(rank: int, large: Shape, small: Sequence[int]) -> Axes:
    need(0 not in (*large[-rank:], *small[-rank:]), "pixels")
    return [
        Adaptive(size, count) if size % count else Fixed(size, count, size // count, size // count)
        for size, count in zip(large[-rank:], small[-rank:], strict=True)
    ]


def _has_primitive(x: Value, axes: Axes) -> bool:
    is_single = x.is_float and x.dtype != torch.float64
    return is_single and len(axes) == 2 and all(isinstance(axis, Fixed) for axis in axes)


def _primitive(op: str, operands: Sequence[Value], axes: Axes, *options: int) -> Value:
    """On images that may lack a batch dimension."""
    sizes, counts, *geometry = zip(*axes, strict=True)
    window = [each for pair in (*geometry, sizes if op.endswith("_grad") else counts) for each in pair]
    *planes, _, _ = operands[0].shape
    # Vectors run along the channels, so images with only one are pooled as the channels of one image.
    batch = (1, math.prod(planes)) if len(planes) == 1 or planes[1] == 1 else planes
    images = [ir.reshape(each, (*batch, *each.shape[-2:])).widened() for each in operands]
    pooled = node(op, *images, attributes=(*window, *options))
    return ir.reshape(pooled, (*planes, *pooled.shape[2:]))


def largest_in_windows(x: Value, taps: Sequence[Value]) -> tuple[Value, Value]:
    """The maxima and their flat positions, given a table of taps for each of the last dimensions."""
    index, pitch = None, 1
    for dim, table in reversed(list(enumerate(taps, x.rank - len(taps)))):
        size = x.shape[dim]
        x, position = windows.largest(x, dim, table)
        position = ir.maximum(position, 0).to(torch.int64)
        index = position if index is None else position * pitch + take_along(index, dim, position)
        pitch *= size
    assert index is not None
    return x, index


def _maxima(x: Value, axes: Axes) -> tuple[Value, Value]:
    if _has_primitive(x, axes):
        return _primitive("max_pool", [x], axes), _primitive("max_pool_index", [x], axes)
    taps, peaks = [axis.taps() for axis in axes], x
    # The values alone are cheaper from the outermost dimension in, as the innermost then has less to do.
    for dim, table in enumerate(taps, x.rank - len(axes)):
        peaks = windows.largest(peaks, dim, table)[0]
    return peaks, largest_in_windows(x, taps)[1]


def _put_in_planes(values: Value, index: Value, size: Sequence[int], accumulate: bool) -> Value:
    """Planes of zeros of that size, with the values at their flat positions."""
    planes, pixels = values.shape[: -len(size)], math.prod(size)
    message = "Found an invalid max index: {} (output volumes have {size} elements)"
    index = ir.require(index, (index >= 0) & (index < pixels), RuntimeError, message, pixels)
    strides = (*row_major((*planes, pixels))[:-1], *[0] * len(size))
    return ir.scatter(ir.zeros(values.dtype, (*planes, *size)), values, index, strides, accumulate)


def _maxima_backward(grad: Value, x: Value, index: Value, axes: Axes) -> Value:
    if _has_primitive(x, axes):
        return _primitive("max_pool_grad", [grad, index.to(torch.int32)], axes)
    return _put_in_planes(grad, index, x.shape[-len(axes) :], accumulate=True)


def _divisors(axes: Axes, dtype: torch.dtype, counts_padding: bool, divisor: int | None) -> Value:
    if divisor:
        return constant(divisor, dtype)
    lengths = (ir.along(axis.lengths(counts_padding), dim, len(axes)) for dim, axis in enumerate(axes))
    product: Value = functools.reduce(operator.mul, (each.to(dtype) for each in lengths))
    return product


def _means(x: Value, axes: Axes, counts_padding: bool = False, divisor: int | None = None) -> Value:
    if _has_primitive(x, axes):
        return _primitive("avg_pool", [x], axes, int(counts_padding), divisor or 0)
    for dim, axis in enumerate(axes, x.rank - len(axes)):
        x = windows.resample(x, dim, axis.taps(), constant(1, torch.float32))
    return x / _divisors(axes, x.dtype, counts_padding, divisor)


def _means_backward(
    grad: Value, axes: Axes, counts_padding: bool = False, divisor: int | None = None
) -> Value:
    if _has_primitive(grad, axes):
        return _primitive("avg_pool_grad", [grad], axes, int(counts_padding), divisor or 0)
    grad = grad.widened()
    grad = grad / _divisors(axes, grad.dtype, counts_padding, divisor)
    for dim, axis in reversed(list(enumerate(axes, grad.rank - len(axes)))):
        grad = windows.spread(grad, dim, axis.taps(), constant(1, torch.float32), axis.size)
    return grad


def _fractional_taps(samples: Value, size: int, count: int, kernel: int) -> Value:
    """Each plane's windows start at pseudo-random steps, but the last one ends with the plane."""
    step = constant(size - kernel, samples.dtype) / max(count - 1, 1)
    samples = ir.reshape(samples, (samples.count, 1, 1))
    window = ir.iota(count)
    start = ((window.to(samples.dtype) + samples) * step).to(torch.int64) - (samples * step).to(torch.int64)
    return ir.select(window < count - 1, start, size - kernel) + ir.iota(kernel, 1)


def _register_fractional(rank: int) -> None:
    @lowers(f"fractional_max_pool{rank}d", probe=full_size)
    def forward(x: Value, kernel: list[int], counts: list[int], samples: Value) -> list[Value]:
        planes, sizes = x.shape[:-rank], x.shape[-rank:]
        need(samples.dtype == x.dtype and samples.count == math.prod(planes) * rank, "samples for each plane")
        need(x.dtype.itemsize >= 4, "no rounding of the windows to half precision")
        taps = [
            # Images have the width's sample first, and volumes the depth's.
            _fractional_taps(ir.narrow(samples, -1, 1 - dim if rank == 2 else dim, 1), *each)
            for dim, each in enumerate(zip(sizes, counts, kernel, strict=True))
        ]
        pooled = largest_in_windows(ir.reshape(x, (math.prod(planes), *sizes)), taps)
        return [ir.reshape(each, (*planes, *counts)) for each in pooled]

    @lowers(f"fractional_max_pool{rank}d_backward", probe=miniature(keeps=range(-rank, 0)))
    def backward(grad: Value, x: Value, kernel: list[int], counts: list[int], index: Value) -> Value:
        return _put_in_planes(grad, index, x.shape[-rank:], accumulate=True)


def _register(rank: int) -> None:
    probe = miniature(keeps=range(-rank, 0))  # the windows must fit

    @lowers(f"max_pool{rank}d_with_indices", probe=probe)
    def max_pool(x: Value, *options: Any) -> tuple[Value, Value]:
        return _maxima(x, _fixed(rank, x.shape, options[4], *options[:4]))

    @lowers(f"max_pool{rank}d_with_indices_backward", probe=probe)
    def max_pool_backward(grad: Value, x: Value, *options: Any) -> Value:
        return _maxima_backward(grad, x, options[-1], _fixed(rank, x.shape, options[4], *options[:4]))

    @lowers(f"avg_pool{rank}d", probe=probe)
    def avg_pool(x: Value, *options: Any) -> Value:
        return _means(x, _fixed(rank, x.shape, options[3], *options[:3]), *options[-2:])

    @lowers(f"avg_pool{rank}d_backward", probe=probe)
    def avg_pool_backward(grad: Value, x: Value, *options: Any) -> Value:
        return _means_backward(grad, _fixed(rank, x.shape, options[3], *options[:3]), *options[-2:])

    @lowers(f"adaptive_max_pool{rank}d", probe=probe)
    def adaptive_max_pool(x: Value, sizes: list[int]) -> tuple[Value, Value]:
        return _maxima(x, _adaptive(rank, x.shape, sizes))

    @lowers(f"adaptive_max_pool{rank}d_backward", probe=probe)
    def adaptive_max_pool_backward(grad: Value, x: Value, index: Value) -> Value:
        return _maxima_backward(grad, x, index, _adaptive(rank, x.shape, grad.shape))

    @lowers(f"_adaptive_avg_pool{rank}d", probe=probe)
    def adaptive_avg_pool(x: Value, sizes: list[int]) -> Value:
        return _means(x, _adaptive(rank, x.shape, sizes))

    @lowers(f"_adaptive_avg_pool{rank}d_backward", probe=probe)
    def adaptive_avg_pool_backward(grad: Value, x: Value) -> Value:
        return _means_backward(grad, _adaptive(rank, x.shape, grad.shape))

    @lowers(f"max_unpool{rank}d", probe=probe)
    def max_unpool(x: Value, index: Value, size: list[int]) -> Value:
        return _put_in_planes(x, index, size, accumulate=False)


for _rank in (2, 3):
    _register(_rank)
    _register_fractional(_rank)
