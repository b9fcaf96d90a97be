"""Nearest and linear resizing, one dimension at a time, and the gradients."""

from collections.abc import Callable
from typing import Any

import torch

from wick._ops import ir
from wick._ops.probes import miniature
from wick._ops.registry import lowers
from wick._ops.values import Number, Value, constant, need

# The source positions that each result along a dimension reads, with their weights unless there is one tap.
Taps = list[tuple[Value, Value | None]]
Sampler = Callable[[int, int, float | None, bool, torch.dtype], Taps]


def _ratio(size: int, new_size: int, scale: float | None, dtype: torch.dtype) -> Value:
    return constant(1 / scale, dtype) if scale else constant(size, dtype) / new_size


def _nearest(centre: float) -> Sampler:
    def sample(
        size: int, new_size: int, scale: float | None, aligns_corners: bool, dtype: torch.dtype
    ) -> Taps:
        # For these two sizes, some of eager's kernels ignore the scale and others do not.
        need(not scale or new_size not in (size, 2 * size) or scale * size == new_size, "a consistent scale")
        need(dtype != torch.float64 or new_size % size == 0, "positions that do not depend on precision")
        position = (ir.iota(new_size).to(torch.float32) + centre) * _ratio(
            size, new_size, scale, torch.float32
        )
        return [(ir.minimum(position.to(torch.int64), size - 1), None)]

    return sample


def _linear(size: int, new_size: int, scale: float | None, aligns_corners: bool, dtype: torch.dtype) -> Taps:
    need(not scale or new_size != size or scale == 1, "a consistent scale")
    position = ir.iota(new_size).to(dtype)
    if size == new_size:
        return [(ir.iota(size), None)]
    if aligns_corners:
        position = position * (constant(size - 1, dtype) / max(new_size - 1, 1))
    else:
        position = ir.maximum(ir.fma(position + 0.5, _ratio(size, new_size, scale, dtype), -0.5), 0)
    left = ir.minimum(position.to(torch.int64), size - 1)
    weight = ir.clamp(position - left.to(dtype), 0, 1)
    return [(left, 1 - weight), (ir.minimum(left + 1, size - 1), weight)]


def _weighted(x: Value, dim: int, weight: Value | None) -> Value:
    return x if weight is None else x * ir.along(weight, dim, x.rank)


def _repeats(size: int, new_size: int, scale: float | None) -> int:
    """How often nearest resizing repeats each element, if that is a power of two and so exact; else 0."""
    factor = new_size // size
    is_exact = factor * size == new_size and factor & (factor - 1) == 0 and scale in (None, factor)
    return factor if is_exact else 0


def _options(options: tuple[Any, ...]) -> tuple[bool, list[float | None]]:
    """`align_corners`, which nearest resizing lacks, and the scales."""
    scales = [
        each.fixed() if isinstance(each, Number) else None for each in options if not isinstance(each, bool)
    ]
    return options[0] is True, [scale if scale and scale > 0 else None for scale in scales]


def _register(name: str, rank: int, sample: Sampler) -> None:
    probe = miniature("input_size", keeps=range(-rank, 0))

    @lowers(name, probe=probe)
    def forward(x: Value, sizes: list[int], *options: Any) -> Value:
        need(x.count and (x.is_float or sample is not _linear), "elements to interpolate")
        aligns_corners, scales = _options(options)
        x = x.widened() if sample is _linear else x
        for dim in reversed(range(2, x.rank)):
            size, new_size, scale = x.shape[dim], sizes[dim - 2], scales[dim - 2]
            if sample is not _linear and (factor := _repeats(size, new_size, scale)):
                repeated = ir.expand(ir.unsqueeze(x, dim + 1), ir.replaced(x.shape, dim, size, factor))
                x = ir.reshape(repeated, ir.replaced(x.shape, dim, new_size))
                continue
            taps = sample(size, new_size, scale, aligns_corners, x.dtype)
            terms = [_weighted(ir.take_slices(x, dim, index), dim, weight) for index, weight in taps]
            x = sum(terms[1:], terms[0])
        return x

    @lowers(f"{name}_backward", probe=probe)
    def backward(grad: Value, sizes: list[int], shape: list[int], *options: Any) -> Value:
        need(grad.count, "elements")
        aligns_corners, scales = _options(options)
        grad = grad.widened()
        for dim in range(2, grad.rank):
            size, new_size, scale = shape[dim], sizes[dim - 2], scales[dim - 2]
            if sample is not _linear and (factor := _repeats(size, new_size, scale)):
                runs = ir.reshape(grad, ir.replaced(grad.shape, dim, size, factor))
                grad = ir.drop(ir.total(runs, [dim + 1]), [dim + 1])
                continue
            total = ir.zeros(grad.dtype, ir.replaced(grad.shape, dim, size))
            for index, weight in sample(size, new_size, scale, aligns_corners, grad.dtype):
                total = ir.put_slices(total, dim, index, _weighted(grad, dim, weight), accumulate=True)
            grad = total
        return grad


for _rank, _prefix in enumerate(("", "bi", "tri"), 1):
    _register(f"upsample_nearest{_rank}d", _rank, _nearest(0.0))
    _register(f"_upsample_nearest_exact{_rank}d", _rank, _nearest(0.5))
    _register(f"upsample_{_prefix}linear{_rank}d", _rank, _linear)
