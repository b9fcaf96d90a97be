"""Products with quantized weights, and lookups in them."""

import math

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.rules.structural.indexing import checked
from wick._ops.values import Value, need, node


def _product(op: str, x: Value, weight: Value, width: int, *attributes: int) -> Value:
    need(x.is_float and x.dtype != torch.float64, "floats of up to 32 bits")
    batch = weight.shape[0]
    rows = ir.reshape(x.widened(), (batch, math.prod(x.shape[batch > 1 : -1]), x.shape[-1]))
    return ir.reshape(node(op, rows, weight, attributes=attributes), (*x.shape[:-1], width))


@lowers("wick::quantized_linear", probe=None)
def quantized_linear(x: Value, weight: Value, bias: Value | None, format: int, columns: int) -> Value:
    product = _product("quantized_matmul", x, weight, columns, format, columns, x.shape[-1])
    return (product if bias is None else product + bias.widened()).to(x.dtype)


@lowers("wick::quantized_input_grad", probe=None)
def quantized_input_grad(gradient: Value, weight: Value, format: int, channels: int) -> Value:
    type = format, gradient.shape[-1], channels
    return _product("quantized_input_grad", gradient, weight, channels, *type).to(gradient.dtype)


@lowers("wick::quantized_embedding", probe=None)
def quantized_embedding(
    index: Value, weight: Value, format: int, columns: int, channels: int, kind: torch.dtype
) -> Value:
    need(index.dtype in (torch.int32, torch.int64), "int32 or int64 indices")
    listed = ir.reshape(checked(index, 0, columns, IndexError), (index.count,))
    rows = node("dequantize", listed, weight, attributes=(format, columns, channels))
    return ir.reshape(rows, (*index.shape, channels)).to(kind)
