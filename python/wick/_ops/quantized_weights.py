"""Ops on weights that are already quantized, as bytes in a format of src/ir/formats.h."""

import torch

library = torch.library.Library("wick", "FRAGMENT")
# `weight` is [batch, bytes]. With a batch, `x` has it as its first dimension.
library.define("quantized_linear(Tensor x, Tensor weight, Tensor? bias, int format, int columns) -> Tensor")
library.define(
    "quantized_embedding(Tensor index, Tensor weight, int format, int columns, int channels, ScalarType kind)"
    " -> Tensor"
)
OPS = ("wick::quantized_linear", "wick::quantized_embedding")
linear, embedding = torch.ops.wick.quantized_linear.default, torch.ops.wick.quantized_embedding.default

library.impl("quantized_linear", lambda x, *rest: x.new_empty((*x.shape[:-1], rest[-1])), "Meta")
library.impl(
    "quantized_embedding",
    lambda index, *rest: index.new_empty((*index.shape, rest[-2]), dtype=rest[-1]),
    "Meta",
)
