"""Quantizes weights, and gives the ops that read them kernels for the CPU, which PyTorch lacks."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wick import _function, _native
from wick._ops import TORCH_DTYPES, quantized_weights

linear, embedding = quantized_weights.linear, quantized_weights.embedding
convolution = quantized_weights.convolution

_Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]


@functools.lru_cache(256)
def _kernel(op: str, layouts: Sequence[_Layout], attributes: Sequence[int]) -> _native.Function:
    graph = _native.Graph()
    inputs = [
        graph.add(_native.OPS.index("input"), [], [TORCH_DTYPES.index(dtype), *shape, *strides])
        for dtype, shape, strides in layouts
    ]
    graph.output(graph.add(_native.OPS.index(op), inputs, attributes))
    return _function.of_graph(graph, len(inputs), [None])


def _run(op: str, first: Tensor, weight: Tensor, *attributes: int) -> Tensor:
    layouts = tuple((each.dtype, tuple(each.shape), each.stride()) for each in (first, weight))
    result: Tensor = _kernel(op, layouts, attributes)(first.detach(), weight.detach())[0]
    return result


def quantize_as(weight: Tensor, type: Sequence[int], importance: Tensor | None) -> Tensor:
    """Of [batch, columns, channels] on the CPU, or of a convolution's weight with the type that
    `_native.filter_type` gives. `importance` has the mean square of each channel's inputs."""
    channels = weight.shape[1 if weight.dim() == 4 else 2]
    importance = torch.full((channels,), -1) if importance is None else importance
    return _run("quantize", importance.float(), weight, *type)


def quantize(weight: Tensor, format: int, importance: Tensor | None = None) -> Tensor:
    return quantize_as(weight, (format, *weight.shape[1:]), importance)


def convolve(images: Tensor, weight: Tensor, geometry: Sequence[int], shape: Sequence[int]) -> Tensor:
    """`shape` is that of the weight's floats."""
    return _run("conv", images, weight, *geometry, *shape)


def _product(op: str, x: Tensor, weight: Tensor, *attributes: int) -> Tensor:
    rows = x.float().reshape(len(weight), x.shape[:-1].numel() // len(weight), x.shape[-1])
    product = _run(op, rows, weight, *attributes)
    return product.view(*x.shape[:-1], product.shape[-1])


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, format: int, columns: int) -> Tensor:
    product = _product("quantized_matmul", x, weight, format, columns, x.shape[-1])
    return (product if bias is None else product + bias).to(x.dtype)


def _input_grad(gradient: Tensor, weight: Tensor, format: int, channels: int) -> Tensor:
    type = format, gradient.shape[-1], channels
    return _product("quantized_input_grad", gradient, weight, *type).to(gradient.dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, format: int, columns: int) -> Any:
        context.save_for_backward(weight)
        context.format, context.channels = format, x.shape[-1]
        return linear(x, weight, None, format, columns)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> Any:
        (weight,) = context.saved_tensors
        return (
            quantized_weights.input_grad(gradient, weight, context.format, context.channels),
            None,
            None,
            None,
        )


def differentiable_linear(x: Tensor, weight: Tensor, bias: Tensor | None, format: int, columns: int) -> Any:
    """As `linear`, which has no gradients of its own so that inference does not pay for them."""
    if not torch.is_grad_enabled() or not (x.requires_grad or (bias is not None and bias.requires_grad)):
        return linear(x, weight, bias, format, columns)
    product = _Linear.apply(x.float(), weight, format, columns)
    return (product if bias is None else product + bias).to(x.dtype)


def _embedding(
    index: Tensor, weight: Tensor, format: int, columns: int, channels: int, kind: torch.dtype
) -> Tensor:
    if ((index < 0) | (index >= columns)).any():
        raise IndexError("index out of range in self")
    rows = _run("dequantize", index.long().flatten(), weight, format, columns, channels)
    return rows.view(*index.shape, channels).to(kind)


quantized_weights.library.impl("quantized_linear", _linear, "CPU")
quantized_weights.library.impl("quantized_input_grad", _input_grad, "CPU")
quantized_weights.library.impl("quantized_embedding", _embedding, "CPU")
