"""Convolution in one and two dimensions, plain and transposed, and its gradients.

These rules make eager's checks themselves: a probe would start oneDNN, and miniatures do not keep the
arithmetic between channels and groups.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.values import Shape, Value, need, node, row_major


class Geometry(NamedTuple):
    """Pairs are height, then width. A one-dimensional convolution has height 1."""

    stride: Shape
    padding: Shape
    dilation: Shape
    output_padding: Shape
    transposed: bool
    groups: int

    def apply(self, op: str, x: Value, y: Value, size: Sequence[int] = ()) -> Value:
        attributes = (*self.stride, *self.padding, *self.dilation, self.groups, *size)
        return node(op, x, y, attributes=attributes)


def _geometry(x: Value, lists: Sequence[Sequence[int]], transposed: bool, groups: int) -> Geometry:
    need(x.rank in (3, 4) and all(len(each) in (1, x.rank - 2) for each in lists), "one or two dimensions")
    stride, padding, dilation, output_padding = (
        (each[0] if x.rank == 4 else neutral, each[-1])
        for each, neutral in zip(lists, (1, 0, 1, 0), strict=True)
    )
    need(min(*stride, *dilation, groups) > 0 and min(*padding, *output_padding) >= 0, "a valid geometry")
    return Geometry(stride, padding, dilation, output_padding, transposed, groups)


def _as_image(x: Value) -> Value:
    return (x if x.rank == 4 else ir.unsqueeze(x, 2)).widened()


def _output_shape(x: Value, weight: Value, geometry: Geometry) -> Shape:
    """Of a convolution of images, which this checks."""
    groups = geometry.groups
    inputs, outputs = weight.shape[1] * groups, weight.shape[0]
    if geometry.transposed:
        inputs, outputs = outputs, inputs
    need(weight.shape[0] % groups == 0 and x.shape[1] == inputs, "matching channels")
    sizes = []
    for size, kernel, stride, padding, dilation, extra in zip(
        x.shape[2:], weight.shape[2:], *geometry[:4], strict=True
    ):
        reach = dilation * (kernel - 1) + 1
        if geometry.transposed:
            need(extra < stride, "less output padding than stride")
            sizes.append((size - 1) * stride - 2 * padding + reach + extra)
        else:
            sizes.append((size + 2 * padding - reach) // stride + 1)
    need(min(sizes) > 0, "a kernel that fits")
    return (x.shape[0], outputs, *sizes)


def _check_operands(x: Value, weight: Value) -> None:
    need(x.dtype == weight.dtype and x.is_float and x.dtype != torch.float64, "single or half precision")
    need(x.rank == weight.rank and x.count and weight.count, "operands of one rank, with elements")


def _looks_channels_last(shape: Shape, strides: Shape) -> bool:
    """PyTorch's guess at an image's memory format, which takes ambiguous strides as row-major."""
    least = strides[1]
    if least == 0:
        return False
    for dim in (1, 3, 2, 0):
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


def _is_channels_last(x: Value, weight: Value) -> bool:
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


def _finished(image: Value, like: Value, channels_last: bool) -> Value:
    """The image with the dtype and rank of `like`, and eager's strides."""
    _, channels, height, width = image.shape
    interleaved = (height * width * channels, 1, width * channels, channels)
    strides = interleaved if channels_last else row_major(image.shape)
    value = (image if like.rank == 4 else ir.drop(image, [2])).to(like.dtype)
    value.strides = strides if like.rank == 4 else ir.replaced(strides, 2)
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
    geometry = _geometry(x, (stride, padding, dilation, output_padding), transposed, groups)
    image, kernel = _as_image(x), _as_image(weight)
    shape = _output_shape(image, kernel, geometry)
    if transposed:
        y = geometry.apply("conv_input_grad", image, kernel, shape[2:])
    else:
        y = geometry.apply("conv", image, kernel)
    if bias is not None:
        need(bias.shape == (shape[1],) and bias.dtype == x.dtype, "one bias for each channel")
        y = y + ir.along(bias.widened(), 1, 4)
    return _finished(y, x, _is_channels_last(x, weight))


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
    geometry = _geometry(x, (stride, padding, dilation, output_padding), transposed, groups)
    grad, image, kernel = _as_image(grad), _as_image(x), _as_image(weight)
    need(grad.shape == _output_shape(image, kernel, geometry), "a gradient shaped like the output")
    # The weight's gradient comes first: it is the last use of x, whose memory the input's can then have.
    if transposed:
        for_weight = geometry.apply("conv_weight_grad", image, grad, kernel.shape[2:])
        for_input = geometry.apply("conv", grad, kernel)
    else:
        for_weight = geometry.apply("conv_weight_grad", grad, image, kernel.shape[2:])
        for_input = geometry.apply("conv_input_grad", grad, kernel, image.shape[2:])
    for_bias = ir.drop(ir.total(grad, [0, 2, 3]), [0, 2, 3]).to(x.dtype)
    channels_last = _is_channels_last(x, weight)
    grads = (_finished(for_input, x, channels_last), _finished(for_weight, x, channels_last), for_bias)
    return tuple(each if is_wanted else None for each, is_wanted in zip(grads, wanted, strict=True))
