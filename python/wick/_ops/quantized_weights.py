"""Ops on weights that are already quantized, as bytes in a format of src/ir/formats.h. PyTorch has no kernel for
those, so Wick's run on the CPU too."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from wick import _native
from wick._ops.dtypes import dtype_code

library = torch.library.Library("wick", "FRAGMENT")
# `weight` is [batch, bytes]. With a batch, `x` has it as its first dimension.
library.define("quantized_linear(Tensor x, Tensor weight, Tensor? bias, int format, int columns) -> Tensor")
library.define(
    "quantized_embedding(Tensor index, Tensor weight, int format, int columns, int channels, ScalarType kind)"
    " -> Tensor"
)
OPS = ("wick::quantized_linear", "wick::quantized_embedding")
linear, embedding = torch.ops.wick.quantized_linear.default, torch.ops.wick.quantized_embedding.default

_Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]


@functools.lru_cache(256)
def _kernel(op: str, layouts: Sequence[_Layout], attributes: Sequence[int]) -> _native.Function:
    from wick import _function

    graph = _native.Graph()
    inputs = [
        graph.add(_native.OPS.index("input"), [], [dtype_code(dtype), *shape, *strides])
        for dtype, shape, strides in layouts
    ]
    graph.output(graph.add(_native.OPS.index(op), inputs, attributes))
    return _function.of_graph(graph, len(inputs), [None])


def _run(op: str, first: Tensor, weight: Tensor, *attributes: int) -> Tensor:
    layouts = tuple((each.dtype, tuple(each.shape), each.stride()) for each in (first, weight))
    result: Tensor = _kernel(op, layouts, attributes)(first.detach(), weight.detach())[0]
    return result


def quantize(weight: Tensor, format: int, importance: Tensor | None = None) -> Tensor:
    """Of [batch, columns, channels] on the CPU. `importance` has the mean square of each channel's inputs."""
    _, columns, channels = weight.shape
    importance = torch.full((channels,), -1) if importance is None else importance
    return _run("quantize", importance.float(), weight, format, columns, channels)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, format: int, columns: int) -> Tensor:
    rows = x.float().reshape(len(weight), x.shape[:-1].numel() // len(weight), x.shape[-1])
    product = _run("quantized_matmul", rows, weight, format, columns, x.shape[-1]).view(
        *x.shape[:-1], columns
    )
    return (product if bias is None else product + bias).to(x.dtype)


def _embedding(
    index: Tensor, weight: Tensor, format: int, columns: int, channels: int, kind: torch.dtype
) -> Tensor:
    if ((index < 0) | (index >= columns)).any():
        raise IndexError("index out of range in self")
    rows = _run("dequantize", index.long().flatten(), weight, format, columns, channels)
    return rows.view(*index.shape, channels).to(kind)


library.impl("quantized_linear", _linear, "CPU")
library.impl("quantized_embedding", _embedding, "CPU")
library.impl("quantized_linear", lambda x, *rest: x.new_empty((*x.shape[:-1], rest[-1])), "Meta")
library.impl(
    "quantized_embedding",
    lambda index, *rest: index.new_empty((*index.shape, rest[-2]), dtype=rest[-1]),
    "Meta",
)
