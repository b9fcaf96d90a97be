"""Products in groups whose sizes are data, as in a mixture of experts."""

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.rules.products.matmul import matmul
from wick._ops.values import Value, need, node

_ALIGNMENT = 16  # bytes, which `_grouped_mm` asks of its strides


def _product(a: Value, b: Value, ends: Value) -> Value:
    """A matrix times one for each group of its rows, or times one matrix in groups of the inner dimension."""
    need(a.dtype == b.dtype and a.dtype in (torch.float32, torch.bfloat16, torch.float16), "equal floats")
    need(ends.rank == 1 and ends.dtype == torch.int32, "a list of int32 ends")
    need(a.rank == 2 and b.rank in (2, 3) and a.shape[1] == b.shape[-2], "matrices that fit")
    need(b.rank == 2 or b.shape[0] == ends.count, "a matrix for each group")
    need(a.count > 0 and b.count > 0 and ends.count > 0, "no empty operand")
    return node("grouped_matmul", a, b, ends).to(a.dtype)


def _is_aligned(x: Value) -> bool:
    (height, width), (down, across) = x.shape[-2:], x.meta.strides[-2:]
    if down == 1 and across >= height:
        return across * x.dtype.itemsize % _ALIGNMENT == 0
    return across == 1 and down >= width and down * x.dtype.itemsize % _ALIGNMENT == 0


@lowers("_grouped_mm", probe=None)
def grouped_mm(
    a: Value, b: Value, ends: Value | None, bias: Value | None, dtype: torch.dtype | None
) -> Value:
    need(bias is None and dtype in (None, a.dtype), "no bias, and the operands' dtype")
    need(all(x.rank in (2, 3) and _is_aligned(x) for x in (a, b)), "matrices with aligned strides")
    need(b.shape[-1] * a.dtype.itemsize % _ALIGNMENT == 0, "a result without padding")
    if ends is None:
        need(a.rank == b.rank == 3 and (a.shape[0], a.shape[2]) == b.shape[:2], "two batches that fit")
        need(a.dtype == b.dtype and a.is_float and a.dtype != torch.float64, "equal floats")
        return matmul(a, b).to(a.dtype)
    need(ends.meta.strides == (1,), "contiguous ends")
    if a.rank == 2:
        return _product(a, b, ends)
    return ir.transpose(_product(ir.transpose(b), ir.transpose(a), ends))


# Transformers calls these two while it is being compiled or exported.


@lowers("transformers::grouped_mm_fallback", probe=None)
def experts(rows: Value, weights: Value, ends: Value) -> Value:
    need(weights.rank == 3, "a matrix for each group")
    return _product(rows, weights, ends)


@lowers("transformers::grouped_mm_fallback_backward")
def experts_backward(rows: Value, weights: Value, ends: Value, grad: Value) -> tuple[Value, Value]:
    need(rows.rank == 2 and weights.rank == 3, "rows, and a matrix for each group")
    rows_grad = _product(grad, ir.transpose(weights), ends)
    if weights.meta.strides[1] == 1:  # The gradient lies as the weights do.
        return rows_grad, ir.transpose(_product(ir.transpose(grad), rows, ends))
    return rows_grad, _product(ir.transpose(rows), grad, ends)
