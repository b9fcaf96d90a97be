"""Matrix products."""

import torch

from wick._ops import ir
from wick._ops.dtypes import compute_dtype
from wick._ops.registry import lowers
from wick._ops.values import Number, Value, need, node


@lowers("mm", "bmm")
def matmul(a: Value, b: Value) -> Value:
    """Of two matrices or two batches of them, in the dtype to compute in."""
    if a.count == 0 or b.count == 0:
        return ir.zeros(compute_dtype(a.dtype), (*a.shape[:-1], b.shape[-1]))
    if compute_dtype(a.dtype) == torch.float32:
        return node("matmul", a if a.dtype == b.dtype else a.widened(), b)  # reads halves as they are
    return node("wide_matmul", a.widened(), b.widened())


def _scaled(x: Value, factor: Number) -> Value:
    """As in BLAS, a zero factor hides NaN."""
    if factor.equals(1):
        return x
    weight = x.peer(factor)
    return ir.select(weight.eq(0), 0, x * weight)


def _blend(product: Value, addend: Value, beta: Number, alpha: Number) -> Value:
    need(ir.broadcast_shape(product.shape, addend.shape) == product.shape, "an addend that broadcasts")
    return _scaled(product, alpha) + _scaled(addend.widened(), beta)


@lowers("addmm", "baddbmm")
def addmm(addend: Value, a: Value, b: Value, beta: Number, alpha: Number) -> Value:
    return _blend(matmul(a, b), addend, beta, alpha)


@lowers("addbmm")
def addbmm(addend: Value, a: Value, b: Value, beta: Number, alpha: Number) -> Value:
    return _blend(ir.drop(ir.total(matmul(a, b), [0]), [0]), addend, beta, alpha)


@lowers("mv", "dot", "vdot")
def mv(a: Value, vector: Value) -> Value:
    if a.rank == 2 and a.dtype == torch.float32:
        return ir.drop(matmul(ir.unsqueeze(vector, 0), ir.transpose(a)), [0])
    return ir.drop(ir.dot(a.widened(), vector.widened(), [-1]), [-1])


@lowers("addmv")
def addmv(addend: Value, a: Value, vector: Value, beta: Number, alpha: Number) -> Value:
    return _blend(mv(a, vector), addend, beta, alpha)
