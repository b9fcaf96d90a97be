"""Products of bytes, and the ops of PT2E's `quantized_decomposed` graphs, with their own arithmetic."""

import functools

import torch

from wick._ops import ir
from wick._ops.probes import full_size
from wick._ops.registry import lowers
from wick._ops.rules.spatial import convolution
from wick._ops.values import Number, Value, constant, need, node, row_major

_BYTES = (torch.int8, torch.uint8)


def _byte_product(a: Value, b: Value, zero_point: int = 0) -> Value:
    return node("wide_matmul", a, b, attributes=[zero_point])


@lowers("_int_mm")
def int_mm(a: Value, b: Value) -> Value:
    need(a.dtype in _BYTES and b.dtype == torch.int8, "bytes")
    return _byte_product(a, b)


@functools.cache
def _nibble_blocks() -> tuple[int, bool] | None:
    """The attributes of `nibble_matmul` for what this PyTorch packs, which depends on the processor."""
    nibbles = torch.arange(256, dtype=torch.int32, device="cpu").view(128, 2) * 5 % 17 % 16
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(nibbles, 1).flatten()
    for block, is_split in (32, True), (64, True), (16, False), (32, False), (64, False):
        blocks = nibbles.view(-1, block, 2).mT
        low, high = blocks.chunk(2, -1) if is_split else (blocks[..., ::2], blocks[..., 1::2])
        if torch.equal(packed.int(), (low + 16 * high).flatten()):
            return block, is_split
    return None


@lowers("_weight_int4pack_mm_for_cpu", probe=None)
def weight_int4pack_mm(x: Value, weight: Value, group: int, grid: Value) -> Value:
    need(x.is_float and x.dtype != torch.float64 and grid.dtype == x.dtype, "floats of up to 32 bits")
    need(x.rank == weight.rank == 2 and weight.dtype == torch.uint8, "matrices, and a weight of bytes")
    columns, channels = weight.shape[0], x.shape[1]
    need(group in (32, 64, 128, 256) and channels and channels % group == 0, "whole groups")
    need(
        channels == 2 * weight.shape[1] and grid.shape == (channels // group, columns, 2), "sizes that agree"
    )
    need(columns % 16 == 0 and all(map(_is_contiguous, (x, weight, grid))), "operands as PyTorch packs them")
    blocks = _nibble_blocks()
    need(blocks, "a known packing")
    return node("nibble_matmul", x.widened(), weight, grid.widened(), attributes=blocks or ()).to(x.dtype)


def _is_contiguous(x: Value) -> bool:
    facts = zip(x.shape, x.meta.strides, row_major(x.shape), strict=True)
    return all(stride == expected or size < 2 for size, stride, expected in facts)


def _names(op: str) -> tuple[str, str]:
    return f"quantized_decomposed::{op}", f"quantized_decomposed::{op}.tensor"


def _single(x: Value | Number | int, dtype: torch.dtype) -> Value:
    if isinstance(x, Value):
        return ir.reshape(x, ()).to(dtype)
    return x.to(dtype) if isinstance(x, Number) else constant(x, torch.int64).to(dtype)


def _along(x: Value, axis: int, like: Value) -> Value:
    need(x.shape == (like.shape[axis],), "a scale and a zero point for each channel")
    return ir.along(x, ir.axis(like, axis), like.rank)


def _rounded(scaled: Value, zero_point: Value, low: int, high: int) -> Value:
    return ir.clamp(node("round", scaled) + zero_point.to(scaled.dtype), low, high)


@lowers(*_names("quantize_per_tensor"))
def quantize_per_tensor(
    x: Value, scale: Value | Number, zero_point: Value | int, low: int, high: int
) -> Value:
    inverse = (1 / _single(scale, torch.float64)).to(torch.float32)
    return _rounded(x.widened() * inverse, _single(zero_point, torch.float32), low, high)


@lowers(*_names("dequantize_per_tensor"))
def dequantize_per_tensor(
    x: Value, scale: Value | Number, zero_point: Value | int, *, result: torch.dtype
) -> Value:
    need(result == torch.float32, "float32 results")
    return (x.to(result) - _single(zero_point, result)) * _single(scale, result)


@lowers("quantized_decomposed::quantize_per_channel")
def quantize_per_channel(x: Value, scales: Value, points: Value, axis: int, low: int, high: int) -> Value:
    need(scales.dtype in (torch.float32, torch.float64) and not points.is_float, "usual dtypes")
    return _rounded(x.to(scales.dtype) * _along(1 / scales, axis, x), _along(points, axis, x), low, high)


@lowers("quantized_decomposed::dequantize_per_channel")
def dequantize_per_channel(x: Value, scales: Value, points: Value | None, axis: int) -> Value:
    need(scales.dtype in (torch.float32, torch.float64) and x.dtype in _BYTES, "usual dtypes")
    if points is not None:
        need(points.dtype in (torch.int32, torch.int64), "wide zero points")
        x = x.to(points.dtype) - _along(points, axis, x)
    return x.to(scales.dtype) * _along(scales, axis, x)


def _each(numbers: Value | None, number: Number | int, dtype: torch.dtype, axis: int, rank: int) -> Value:
    """The tensor if there is one, along that axis."""
    return (
        _single(number, dtype)
        if numbers is None
        else ir.along(ir.reshape(numbers, (numbers.count,)), axis, rank).to(dtype)
    )


def _check_zero_point(x: Value, zero_point: int) -> None:
    least = -128 if x.dtype == torch.int8 else 0
    need(x.count and least <= zero_point <= least + 255, "elements, and a zero point in range")


@lowers("wick::dequantized_linear", probe=full_size)
def dequantized_linear(
    x: Value,
    scale: Number,
    zero_point: int,
    x_scale: Value | None,
    x_zero_point: Value | None,
    weight: Value,
    weight_scale: Number,
    weight_zero_point: int,
    scales: Value | None,
    points: Value | None,
    bias: Value | None,
) -> Value:
    _check_zero_point(x, zero_point)
    depth = weight.shape[1]
    need(depth < 2**15, "sums that fit 32 bits")
    rows, matrix = ir.reshape(x, (x.count // depth, depth)), ir.transpose(weight)
    sums, point = _byte_product(rows, matrix, zero_point), _each(x_zero_point, zero_point, torch.int32, 1, 2)
    if x_zero_point is not None:
        sums = sums - point * _byte_product(constant(1, torch.int8, (1, depth)), matrix)
    if points is not None or weight_zero_point:
        totals = ir.total(rows.to(torch.int32) - point, [1])
        sums = sums - totals * _each(points, weight_zero_point, torch.int32, 1, 2)
    factors = _each(x_scale, scale, torch.float32, 1, 2) * _each(scales, weight_scale, torch.float32, 1, 2)
    y = sums.to(torch.float32) * factors
    return y if bias is None else y + bias


@lowers("wick::dequantized_convolution", probe=full_size)
def dequantized_convolution(
    x: Value,
    scale: Number,
    zero_point: int,
    x_scale: None,
    x_zero_point: None,
    weight: Value,
    weight_scale: Number,
    weight_zero_point: int,
    scales: Value | None,
    points: Value | None,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Value:
    _check_zero_point(x, zero_point)
    need(weight.count < 2**16 * weight.shape[0], "sums that fit 32 bits")
    geometry, _ = convolution.geometry_of(x, (stride, padding, dilation, [0]), 1)
    sums = geometry.primitive("conv", x, weight, [zero_point])
    if points is not None or weight_zero_point:
        totals = geometry.primitive("conv", x, constant(1, torch.int8, (1, *weight.shape[1:])), [zero_point])
        sums = sums - totals * _each(points, weight_zero_point, torch.float32, 1, 4)
    y = sums * (scale.to(torch.float32) * _each(scales, weight_scale, torch.float32, 1, 4))
    return y if bias is None else y + ir.along(bias, 1, 4)
