"""PT2E's graphs dequantize both operands of a layer, and multiply floats. These ops stand for the three
together, so that the bytes themselves can be multiplied."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from wick._torch_private import OpOverload

aten = torch.ops.aten

# `x` has either numbers for its scale and zero point, or tensors. `weight` has its outputs along dimension 0.
_OPERANDS = (
    "Tensor x, float scale, int zero_point, Tensor? x_scale, Tensor? x_zero_point, Tensor weight,"
    " float weight_scale, int weight_zero_point, Tensor? scales, Tensor? zero_points, Tensor? bias"
)
library = torch.library.Library("wick", "FRAGMENT")
library.define(f"dequantized_linear({_OPERANDS}) -> Tensor")
library.define(f"dequantized_convolution({_OPERANDS}, int[] stride, int[] padding, int[] dilation) -> Tensor")

_PER_TENSOR = "quantized_decomposed::dequantize_per_tensor"
_RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)


def _floats(x: Tensor, scale: float, zero_point: int, scales: Tensor | None, points: Tensor | None) -> Tensor:
    shape = (-1, *[1] * (x.dim() - 1))
    centred = x.float() - (zero_point if points is None else points.view(shape))
    return (centred * (scale if scales is None else scales.view(shape))).float()


def _linear(*operands: Any) -> Tensor:
    x, weight = _floats(*operands[:5]), _floats(*operands[5:10])
    return torch.nn.functional.linear(x.reshape(-1, weight.shape[1]), weight, operands[10])


def _convolution(*operands: Any) -> Tensor:
    return torch.nn.functional.conv2d(_floats(*operands[:5]), _floats(*operands[5:10]), *operands[10:])


library.impl("dequantized_linear", _linear, "CompositeExplicitAutograd")
library.impl("dequantized_convolution", _convolution, "CompositeExplicitAutograd")


def _name(node: Any) -> str:
    return str(node.target.name()) if isinstance(node, Node) and isinstance(node.target, OpOverload) else ""


def _parts(node: Any, is_weight: bool) -> tuple[Any, ...] | None:
    """The five operands that stand for a node which dequantizes bytes to float32."""
    name = _name(node)
    is_per_channel = (
        is_weight and name == "quantized_decomposed::dequantize_per_channel" and node.args[3] == 0
    )
    if not (is_per_channel or name in (_PER_TENSOR, f"{_PER_TENSOR}.tensor")):
        return None
    x, scale, zero_point = node.args[:3]
    dtypes = (torch.int8,) if is_weight else (torch.int8, torch.uint8)
    if node.meta["val"].dtype != torch.float32 or x.meta["val"].dtype not in dtypes:
        return None
    return (x, scale, zero_point, None, None) if name == _PER_TENSOR else (x, 1.0, 0, scale, zero_point)


def _fuse_linear(node: Node) -> None:
    *bias, x, transposed = node.args
    while isinstance(x, Node) and x.target in _RESHAPES:
        x = x.args[0]
    if not isinstance(transposed, Node) or node.kwargs:
        return
    if transposed.target is aten.t.default or (
        transposed.target is aten.permute.default and transposed.args[1] == [1, 0]
    ):
        source, weight = _parts(x, False), _parts(transposed.args[0], True)
        if source and weight and all(isinstance(each, Node) and each.meta["val"].dim() == 1 for each in bias):
            node.target = torch.ops.wick.dequantized_linear.default
            node.args = (*source, *weight, *(bias or [None]))


def _fuse_convolution(node: Node) -> None:
    """Groups, as in a depthwise convolution, are too narrow to gain."""
    x, kernel, bias, stride, padding, dilation, is_transposed, _, groups = node.args
    source, weight = _parts(x, False), _parts(kernel, True)
    is_plain = not is_transposed and groups == 1 and node.meta["val"].dim() == 4
    if source and weight and source[3] is None and is_plain:
        node.target = torch.ops.wick.dequantized_convolution.default
        node.args = (*source, *weight, bias, stride, padding, dilation)


def _erase_if_unused(node: Node) -> None:
    is_pure = _name(node).startswith("quantized_decomposed::dequantize") or (
        node.target in (*_RESHAPES, aten.t.default, aten.permute.default)
    )
    if is_pure and not node.users:
        operands = node.all_input_nodes
        node.graph.erase_node(node)
        for each in operands:
            _erase_if_unused(each)


def fuse(graph: Graph) -> None:
    """The graph must be functional."""
    for target, rewrite in (
        (aten.mm.default, _fuse_linear),
        (aten.addmm.default, _fuse_linear),
        (aten.convolution.default, _fuse_convolution),
    ):
        for node in graph.find_nodes(op="call_function", target=target):
            before = node.all_input_nodes
            rewrite(node)
            for each in set(before) - set(node.all_input_nodes):
                _erase_if_unused(each)
