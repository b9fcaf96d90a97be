"""Ops on weights that are already quantized, as bytes in a format of src/ir/formats.h."""

from typing import Any

import torch

library = torch.library.Library("wick", "FRAGMENT")
# `weight` is [batch, bytes]. With a batch, `x` has it as its first dimension.
library.define("quantized_linear(Tensor x, Tensor weight, Tensor? bias, int format, int columns) -> Tensor")
library.define("quantized_input_grad(Tensor gradient, Tensor weight, int format, int channels) -> Tensor")
library.define(
    "quantized_embedding(Tensor index, Tensor weight, int format, int columns, int channels, ScalarType kind)"
    " -> Tensor"
)
# `shape` is that of the floats, with one or two dimensions of taps. The format is w8a8.
library.define(
    "quantized_convolution(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding,"
    " int[] dilation, int groups, int[] shape, bool channels_last) -> Tensor"
)
OPS = ("wick::quantized_linear", "wick::quantized_input_grad", "wick::quantized_embedding")
linear, embedding = torch.ops.wick.quantized_linear.default, torch.ops.wick.quantized_embedding.default
input_grad = torch.ops.wick.quantized_input_grad.default
convolution = torch.ops.wick.quantized_convolution.default


def _convolved(x: torch.Tensor, _: torch.Tensor, *rest: Any) -> torch.Tensor:
    bias, stride, padding, dilation, groups, shape, channels_last = rest
    y = torch.convolution(x, x.new_empty(shape), bias, stride, padding, dilation, False, [0], groups)
    return y.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else y.contiguous()


library.impl("quantized_convolution", _convolved, "Meta")
for _name in ("quantized_linear", "quantized_input_grad"):
    library.impl(_name, lambda x, *rest: x.new_empty((*x.shape[:-1], rest[-1])), "Meta")
library.impl(
    "quantized_embedding",
    lambda index, *rest: index.new_empty((*index.shape, rest[-2]), dtype=rest[-1]),
    "Meta",
)
