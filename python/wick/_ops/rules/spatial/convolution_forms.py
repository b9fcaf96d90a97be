"""A convolution and its two gradients, over images or volumes of any dtype that the IR computes in.

Float32 images have primitives. Other dtypes multiply a matrix of windows. A volume is a sum of image
convolutions, one for each of the kernel's layers; or, if the kernel has one pixel, an image with a row for
each layer.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from wick._ops import ir
from wick._ops.rules.products.matmul import matmul
from wick._ops.symbols import pinned
from wick._ops.values import Shape, Value, constant, node, row_major


class Geometry(NamedTuple):
    """With one entry for each of two or three dimensions."""

    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int

    def primitive(self, op: str, x: Value, y: Value, size: Sequence[int] = ()) -> Value:
        return node(op, x, y, attributes=(*self.stride, *self.padding, *self.dilation, self.groups, *size))

    def of_layers(self) -> "Geometry":
        return Geometry(self.stride[1:], self.padding[1:], self.dilation[1:], self.groups)

    def of_rows(self) -> "Geometry":
        return Geometry((self.stride[0], 1), (self.padding[0], 0), (self.dilation[0], 1), self.groups)

    def is_along_depth(self, kernel: Shape) -> bool:
        return len(kernel) == 3 and (*kernel[1:], *self.stride[1:], *self.padding[1:]) == (1, 1, 1, 1, 0, 0)

    def result_size(self, size: Shape, kernel: Shape) -> Shape:
        return tuple(
            (length + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
            for length, taps, stride, padding, dilation in zip(size, kernel, *self[:3], strict=True)
        )


def _with_margins(shape: Shape, margins: Shape) -> tuple[Shape, Shape, int]:
    """The padded shape, its strides, and where the original starts in it."""
    padded = tuple(size + 2 * margin for size, margin in zip(shape, margins, strict=True))
    return padded, row_major(padded), sum(map(operator.mul, margins, row_major(padded)))


def _padded(x: Value, margins: Shape) -> Value:
    shape, strides, offset = _with_margins(x.shape, margins)
    return ir.update(ir.zeros(x.dtype, shape), x, strides, offset) if any(margins) else x


# Images, as products of matrices with one column for each window


def _window_map(padded: Shape, kernel: Shape, result: Shape, geometry: Geometry) -> tuple[Shape, Shape]:
    """The shape and strides of [channels, kernel..., batch, result...] in the padded images."""
    image, channel, *pixel = row_major(padded)
    taps, steps = (map(operator.mul, pixel, each) for each in (geometry.dilation, geometry.stride))
    return (padded[1], *kernel, padded[0], *result), (channel, *taps, image, *steps)


def _by_group(x: Value, groups: int, columns: int) -> Value:
    return ir.reshape(x, (groups, x.count // (groups * columns), columns))


def _windows(x: Value, kernel: Shape, geometry: Geometry) -> Value:
    padded, result = _padded(x, (0, 0, *geometry.padding)), geometry.result_size(x.shape[2:], kernel)
    return ir.view(padded, *_window_map(padded.shape, kernel, result, geometry))


def _window_matrix(x: Value, kernel: Shape, geometry: Geometry) -> Value:
    windows = _windows(x, kernel, geometry)
    return _by_group(windows, geometry.groups, math.prod(windows.shape[3:]))


def _convolve_by_pixel(x: Value, weight: Value, geometry: Geometry) -> Value:
    """With a row for each window, so that channels-last images are never transposed."""
    windows = ir.permute(_windows(x, weight.shape[2:], geometry), (3, 4, 5, 1, 2, 0))
    filters = _weight_matrix(ir.permute(weight, (0, 2, 3, 1)), 1)
    product = matmul(_by_group(windows, 1, filters.shape[2]), ir.transpose(filters))
    return ir.permute(ir.reshape(product, (*windows.shape[:3], weight.shape[0])), (0, 3, 1, 2))


def _pixel_matrix(y: Value, groups: int) -> Value:
    return _by_group(ir.permute(y, (1, 0, 2, 3)), groups, y.count // y.shape[1])


def _weight_matrix(weight: Value, groups: int) -> Value:
    return _by_group(weight, groups, weight.count // weight.shape[0])


# Groups with one input and a few outputs, as depthwise convolutions of repeated channels


def _multiplier(x: Value, outputs: int, channels: int, groups: int) -> int:
    """How often to repeat each channel. More outputs than this fill a vector by themselves."""
    is_narrow = x.rank == 4 and x.dtype == torch.float32 and groups > 1 and channels == groups
    return pinned(outputs) // groups if is_narrow and outputs < 8 * groups else 1


def _repeated(x: Value, times: int) -> Value:
    pixels = ir.permute(x, (0, 2, 3, 1))
    copies = ir.expand(ir.unsqueeze(pixels, 4), (*pixels.shape, times))
    return ir.permute(ir.reshape(copies, (*pixels.shape[:3], x.shape[1] * times)), (0, 3, 1, 2))


def _summed_in_runs(x: Value, length: int) -> Value:
    """The gradient of `_repeated`."""
    runs = ir.reshape(x, ir.replaced(x.shape, 1, x.shape[1] // length, length))
    return functools.reduce(operator.add, (ir.drop(ir.narrow(runs, 2, i, 1), [2]) for i in range(length)))


# Volumes, as batches of channels-last layers


def _layers(volume: Value) -> Value:
    """[batch, depth, height, width, channels]"""
    return ir.permute(volume, (0, 2, 3, 4, 1))


def _as_images(layers: Value) -> Value:
    batch, depth, *rest = layers.shape
    return ir.permute(ir.reshape(layers, (batch * depth, *rest)), (0, 3, 1, 2))


def _as_layers(images: Value, batch: int) -> Value:
    count, channels, *size = images.shape
    return ir.reshape(ir.permute(images, (0, 2, 3, 1)), (batch, count // batch, *size, channels))


def _as_volume(layers: Value) -> Value:
    return ir.permute(layers, (0, 4, 1, 2, 3))


def _as_rows(volume: Value) -> Value:
    return ir.reshape(volume, (*volume.shape[:3], volume.shape[3] * volume.shape[4]))


def _from_rows(rows: Value, layer: Shape) -> Value:
    return ir.reshape(rows, (*rows.shape[:3], *layer))


def _met_by(padded: Shape, tap: int, depth: int, geometry: Geometry) -> tuple[Shape, Shape, int]:
    """The shape, strides and offset of the padded layers that one layer of the kernel meets."""
    strides = row_major(padded)
    stepped = ir.replaced(strides, 1, strides[1] * geometry.stride[0])
    return ir.replaced(padded, 1, depth), stepped, tap * geometry.dilation[0] * strides[1]


def _layers_by_tap(volume: Value, kernel: Shape, geometry: Geometry) -> list[Value]:
    padded = _padded(_layers(volume), (0, geometry.padding[0], 0, 0, 0))
    depth = geometry.result_size(volume.shape[2:], kernel)[0]
    return [ir.view(padded, *_met_by(padded.shape, tap, depth, geometry)) for tap in range(kernel[0])]


def _kernel_layer(weight: Value, tap: int) -> Value:
    return ir.drop(ir.narrow(weight, 2, tap, 1), [2])


def convolve(x: Value, weight: Value, geometry: Geometry) -> Value:
    kernel = weight.shape[2:]
    if geometry.is_along_depth(kernel):
        return _from_rows(convolve(_as_rows(x), _as_rows(weight), geometry.of_rows()), x.shape[3:])
    if x.rank == 5 and geometry.groups == 1:  # One convolution, with the kernel's layers as more channels.
        stacked = _as_images(ir.concatenate(_layers_by_tap(x, kernel, geometry), -1))
        flat = ir.reshape(
            ir.permute(weight, (0, 2, 1, 3, 4)), (weight.shape[0], stacked.shape[1], *kernel[1:])
        )
        return _as_volume(_as_layers(convolve(stacked, flat, geometry.of_layers()), x.shape[0]))
    if x.rank == 5:
        terms = (
            convolve(_as_images(layers), _kernel_layer(weight, tap), geometry.of_layers())
            for tap, layers in enumerate(_layers_by_tap(x, kernel, geometry))
        )
        return _as_volume(_as_layers(functools.reduce(operator.add, terms), x.shape[0]))
    if (times := _multiplier(x, weight.shape[0], x.shape[1], geometry.groups)) > 1:
        return convolve(_repeated(x, times), weight, geometry._replace(groups=geometry.groups * times))
    if x.dtype == torch.float32:
        return geometry.primitive("conv", x, weight)
    if geometry.groups == 1 and x.shape[1] > 1 and x.meta.strides[1] == 1:
        return _convolve_by_pixel(x, weight, geometry)
    product = matmul(_weight_matrix(weight, geometry.groups), _window_matrix(x, kernel, geometry))
    shape = (weight.shape[0], x.shape[0], *geometry.result_size(x.shape[2:], kernel))
    return ir.permute(ir.reshape(product, shape), (1, 0, 2, 3))


def input_gradient(grad: Value, weight: Value, size: Shape, geometry: Geometry) -> Value:
    """Also the transposed convolution."""
    batch, channels, kernel = grad.shape[0], weight.shape[1] * geometry.groups, weight.shape[2:]
    if geometry.is_along_depth(kernel):
        rows = input_gradient(
            _as_rows(grad), _as_rows(weight), (size[0], size[1] * size[2]), geometry.of_rows()
        )
        return _from_rows(rows, size[1:])
    if grad.rank == 5:
        shape = (batch, *size, channels)
        padded = _with_margins(shape, (0, geometry.padding[0], 0, 0, 0))[0]
        total, images = ir.zeros(grad.dtype, padded), _as_images(_layers(grad))
        for tap in range(kernel[0]):
            met, strides, offset = _met_by(padded, tap, grad.shape[2], geometry)
            term = input_gradient(images, _kernel_layer(weight, tap), size[1:], geometry.of_layers())
            total = ir.update(
                total, ir.view(total, met, strides, offset) + _as_layers(term, batch), strides, offset
            )
        return _as_volume(ir.narrow(total, 1, geometry.padding[0], size[0]))
    if (times := _multiplier(grad, grad.shape[1], channels, geometry.groups)) > 1:
        depthwise = geometry._replace(groups=geometry.groups * times)
        return _summed_in_runs(input_gradient(grad, weight, size, depthwise), times)
    if grad.dtype == torch.float32:
        return geometry.primitive("conv_input_grad", grad, weight, size)
    shape = (batch, channels, *size)
    padded, pitches, start = _with_margins(shape, (0, 0, *geometry.padding))
    windows, strides = _window_map(padded, kernel, grad.shape[2:], geometry)
    product = matmul(
        ir.transpose(_weight_matrix(weight, geometry.groups)), _pixel_matrix(grad, geometry.groups)
    )
    base, shift = ir.zeros(grad.dtype, padded), constant(0, torch.int64)
    return ir.view(
        ir.scatter(base, ir.reshape(product, windows), shift, strides, True), shape, pitches, start
    )


def _is_a_linear_layer(x: Value, kernel: Shape, geometry: Geometry) -> bool:
    """On one pixel, or on large patches that don't overlap. A matrix product gives its gradient sooner."""
    if kernel[0] * kernel[1] >= 64:
        return tuple(kernel) == tuple(geometry.stride)
    return x.shape[2] == 1 and x.shape[3] == 1


def weight_gradient(grad: Value, x: Value, kernel: Shape, geometry: Geometry) -> Value:
    if geometry.is_along_depth(kernel):
        return _from_rows(
            weight_gradient(_as_rows(grad), _as_rows(x), kernel[:2], geometry.of_rows()), (1, 1)
        )
    if x.rank == 5:
        grads = _as_images(_layers(grad))
        layers = [
            ir.unsqueeze(weight_gradient(grads, _as_images(met), kernel[1:], geometry.of_layers()), 2)
            for met in _layers_by_tap(x, kernel, geometry)
        ]
        return ir.concatenate(layers, 2)
    if (times := _multiplier(x, grad.shape[1], x.shape[1], geometry.groups)) > 1:
        return weight_gradient(
            grad, _repeated(x, times), kernel, geometry._replace(groups=geometry.groups * times)
        )
    if geometry.groups == 1 and not any(geometry.padding) and _is_a_linear_layer(x, kernel, geometry):
        shape, strides = _window_map(x.shape, kernel, grad.shape[2:], geometry)
        patches = ir.permute(ir.view(x, shape, strides), (3, 4, 5, 0, 1, 2))
        pixels = ir.reshape(ir.permute(grad, (0, 2, 3, 1)), (math.prod(shape[3:]), grad.shape[1]))
        product = matmul(ir.transpose(pixels), ir.reshape(patches, (pixels.shape[0], math.prod(shape[:3]))))
        return ir.reshape(product, (grad.shape[1], *shape[:3]))
    if x.dtype == torch.float32:
        return geometry.primitive("conv_weight_grad", grad, x, kernel)
    product = matmul(_pixel_matrix(grad, geometry.groups), ir.transpose(_window_matrix(x, kernel, geometry)))
    return ir.reshape(product, (grad.shape[1], x.shape[1] // geometry.groups, *kernel))
