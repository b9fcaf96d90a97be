"""Convolution in one to three dimensions, plain and transposed, and its gradients.

These rules make eager's checks themselves: a probe would start oneDNN, and miniatures do not keep the
arithmetic between channels and groups.
"""

from collections.abc import Sequence

import torch

from wick._ops import ir
from wick._ops.probes import full_size
from wick._ops.registry import aten, lowers
from wick._ops.rules.spatial.convolution_forms import Geometry, convolve, input_gradient, weight_gradient
from wick._ops.symbols import pinned
from wick._ops.values import Shape, Value, need, row_major


def geometry_of(x: Value, lists: Sequence[Sequence[int]], groups: int) -> tuple[Geometry, Shape]:
    """And the output padding. A one-dimensional convolution has height 1."""
    rank = x.rank - 2
    need(1 <= rank <= 3 and all(len(each) in (1, rank) for each in lists), "one to three dimensions")
    stride, padding, dilation, extra = (
        (neutral, each[0]) if rank == 1 else tuple(each) * (rank // len(each))
        for each, neutral in zip(lists, (1, 0, 1, 0), strict=True)
    )
    need(min(*stride, *dilation, groups) > 0 and min(*padding, *extra) >= 0, "a valid geometry")
    return Geometry(stride, padding, dilation, groups), extra


def _as_image(x: Value) -> Value:
    return (x if x.rank > 3 else ir.unsqueeze(x, 2)).widened()


def _output_shape(x: Value, weight: Value, geometry: Geometry, transposed: bool, extra: Shape) -> Shape:
    """Of a convolution of images or volumes, which this checks."""
    inputs, outputs = weight.shape[1] * geometry.groups, weight.shape[0]
    sizes = geometry.result_size(x.shape[2:], weight.shape[2:])
    if transposed:
        inputs, outputs = outputs, inputs
        axes = list(zip(x.shape[2:], weight.shape[2:], *geometry[:3], extra, strict=True))
        need(all(more < max(stride, gap) for _, _, stride, _, gap, more in axes), "less output padding")
        sizes = tuple(
            (size - 1) * stride - 2 * padding + gap * (taps - 1) + 1 + more
            for size, taps, stride, padding, gap, more in axes
        )
    need(weight.shape[0] % geometry.groups == 0 and x.shape[1] == inputs, "matching channels")
    need(all(size > 0 for size in sizes), "a kernel that fits")
    return (x.shape[0], outputs, *sizes)


def _extended(x: Value, size: Shape) -> Value:
    """With zeros up to that size: output padding of a stride or more makes room for windows that x lacks."""
    shape = (*x.shape[:2], *size)
    return x if shape == x.shape else ir.update(ir.zeros(x.dtype, shape), x, row_major(shape))


def _transposed(x: Value, weight: Value, size: Shape, geometry: Geometry) -> Value:
    if geometry.result_size(size, weight.shape[2:]) == x.shape[2:]:
        return input_gradient(x, weight, size, geometry)
    # Zeros added to x would make NaNs of an infinite weight, so the uncropped result is extended instead.
    axes = zip(x.shape[2:], weight.shape[2:], geometry.stride, geometry.dilation, strict=True)
    reach = tuple(
        (length - 1) * stride + (taps - 1) * dilation + 1 for length, taps, stride, dilation in axes
    )
    y = input_gradient(x, weight, reach, geometry._replace(padding=(0,) * len(size)))
    for dim, (start, length) in enumerate(zip(geometry.padding, size, strict=True), 2):
        room = ir.replaced(y.shape, dim, max(y.shape[dim], start + length))
        y = ir.narrow(_extended(y, room[2:]), dim, start, length)
    return y


def _check_operands(x: Value, weight: Value) -> None:
    need(x.dtype == weight.dtype and (x.is_float or x.dtype == torch.int64), "floats or int64")
    need(x.rank == weight.rank and weight.count and 0 not in x.shape[1:], "one rank, and elements")


def _looks_channels_last(shape: Shape, strides: Shape) -> bool:
    """PyTorch's guess at an image's memory format, which takes ambiguous strides as row-major."""
    least = strides[1]
    if least == 0:
        return False
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


def _suggests_channels_last(x: Value, weight: Value) -> bool:
    layouts = [(each.shape, each.meta.strides) for each in (x, weight)]
    if x.rank == 3:
        # Eager makes the input contiguous, unless only strides of size 1 are off, and unsqueezes both.
        pairs = zip(*layouts[0], row_major(x.shape), strict=True)
        if any(size > 1 and stride != dense for size, stride, dense in pairs):
            del layouts[0]
        layouts = [
            ((a, b, 1, c), (*strides[:2], c * strides[2], strides[2])) for (a, b, c), strides in layouts
        ]
    return any(_looks_channels_last(*layout) for layout in layouts)


def _is_channels_last(x: Value, weight: Value, geometry: Geometry, transposed: bool, extra: Shape) -> bool:
    if not _suggests_channels_last(x, weight) or not x.count:
        return False
    if x.rank < 5 and x.is_float and x.dtype != torch.float64:
        return True
    # Here the layout depends on which of its kernels eager takes.
    lists = {name: each[2 - x.rank :] for name, each in zip(Geometry._fields[:3], geometry[:3], strict=True)}
    rest = {"transposed": transposed, "output_padding": extra[2 - x.rank :], "groups": geometry.groups}
    for size in (*x.shape, *weight.shape):
        pinned(size)
    result = full_size(aten("convolution"), {"input": x, "weight": weight, "bias": None, **lists, **rest})
    return bool(result.strides[1] == 1 and result.strides[-1] == result.shape[1])


def _finished(image: Value, like: Value, channels_last: bool) -> Value:
    """The image with the dtype and rank of `like`, and eager's strides."""
    batch, *pixel, channel = row_major((image.shape[0], *image.shape[2:], image.shape[1]))
    strides = (batch, channel, *pixel) if channels_last else row_major(image.shape)
    value = (image if like.rank > 3 else ir.drop(image, [2])).to(like.dtype)
    value.strides = strides if like.rank > 3 else ir.replaced(strides, 2)
    return value


@lowers("convolution", "_convolution", "convolution_overrideable", probe=None)
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Value:
    _check_operands(x, weight)
    geometry, extra = geometry_of(x, (stride, padding, dilation, output_padding), groups)
    image, kernel = _as_image(x), _as_image(weight)
    shape = _output_shape(image, kernel, geometry, transposed, extra)
    if not x.count:
        y = ir.zeros(image.dtype, shape)
    elif transposed:
        y = _transposed(image, kernel, shape[2:], geometry)
    else:
        y = convolve(image, kernel, geometry)
    if bias is not None:
        need(bias.shape == (shape[1],) and bias.dtype == x.dtype, "one bias for each channel")
        y = y + ir.along(bias.widened(), 1, y.rank)
    return _finished(y, x, _is_channels_last(x, weight, geometry, transposed, extra))


@lowers("wick::quantized_convolution", probe=None)
def quantized_convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    shape: list[int],
    channels_last: bool,
) -> Value:
    need(x.is_float and x.dtype != torch.float64, "floats of up to 32 bits")
    geometry, _ = geometry_of(x, (stride, padding, dilation, [0]), groups)
    image, sizes = _as_image(x), (*shape[:2], *[1] * (4 - len(shape)), *shape[2:])
    need(all(size > 0 for size in geometry.result_size(image.shape[2:], sizes[2:])), "a kernel that fits")
    y = geometry.primitive("conv", image, weight, sizes)
    return _finished(y if bias is None else y + ir.along(bias.widened(), 1, 4), x, channels_last)


@lowers("convolution_backward", probe=None)
def convolution_backward(
    grad: Value,
    x: Value,
    weight: Value,
    bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> tuple[Value | None, ...]:
    _check_operands(x, weight)
    _check_operands(grad, weight)
    geometry, extra = geometry_of(x, (stride, padding, dilation, output_padding), groups)
    grad, image, kernel = _as_image(grad), _as_image(x), _as_image(weight)
    need(grad.shape == _output_shape(image, kernel, geometry, transposed, extra), "the output's shape")
    # The weight's gradient comes first: it is the last use of x, whose memory the input's can then have.
    if not x.count:
        for_weight, for_input = ir.zeros(kernel.dtype, kernel.shape), ir.zeros(image.dtype, image.shape)
    elif transposed:
        extended = _extended(image, geometry.result_size(grad.shape[2:], kernel.shape[2:]))
        for_weight = weight_gradient(extended, grad, kernel.shape[2:], geometry)
        for_input = ir.view(convolve(grad, kernel, geometry), image.shape, row_major(extended.shape))
    else:
        for_weight = weight_gradient(grad, image, kernel.shape[2:], geometry)
        for_input = input_gradient(grad, kernel, image.shape[2:], geometry)
    others = [0, *range(2, grad.rank)]
    for_bias = ir.drop(ir.total(grad, others), others).to(x.dtype)
    channels_last = _is_channels_last(x, weight, geometry, transposed, extra)
    grads = (_finished(for_input, x, channels_last), _finished(for_weight, x, channels_last), for_bias)
    return tuple(each if is_wanted else None for each, is_wanted in zip(grads, wanted, strict=True))
