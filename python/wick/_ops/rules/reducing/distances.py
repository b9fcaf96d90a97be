"""Distances between all pairs of rows, and their gradients. The differences exist only inside a loop."""

import math

from wick._ops import ir
from wick._ops.lowered import TensorMeta
from wick._ops.probes import Arguments, contiguous_meta, miniature
from wick._ops.registry import aten, lowers
from wick._ops.rules.reducing.reductions import norm
from wick._ops.values import Number, Value, need
from wick._torch_private import OpOverload


def _differences(x: Value, y: Value) -> Value:
    """As [batch..., x's row, y's row, column]."""
    return ir.unsqueeze(x.widened(), -2) - ir.unsqueeze(y.widened(), -3)


@lowers("_cdist_forward")
def cdist(x: Value, y: Value, order: Number) -> Value:
    differences = _differences(x, y)
    if differences.count == 0:
        return ir.zeros(x.dtype, differences.shape[:-1])
    if order.fixed() == 0:  # unlike the norm of that order, it keeps NaN
        return ir.drop(ir.total(ir.minimum(ir.ceil(abs(differences)), 1), [-1]), [-1])
    return norm(differences, order, [-1], False, result=differences.dtype)


@lowers("_cdist_backward")
def cdist_backward(grad: Value, x: Value, y: Value, order: Number, distances: Value) -> Value:
    p, differences = order.fixed(), _differences(x, y)
    if differences.count == 0:
        return ir.zeros(x.dtype, x.shape)
    if p == 0:
        return ir.zeros(x.dtype, (*differences.shape[:-2], x.shape[-1]))
    grad, distances = (ir.unsqueeze(each.widened(), -1) for each in (grad, distances))
    if p == 1:
        terms = ir.sign(differences) * grad
    elif p == math.inf:
        terms = ir.sign(differences) * grad * abs(differences).eq(distances).to(grad.dtype)
    elif p == 2:
        terms = ir.select(distances.eq(0), 0, differences * (grad / distances))
    else:
        slope = ir.sign(differences) * ir.power(abs(differences), p - 1)
        is_flat = distances.eq(0) | differences.eq(0) if p < 1 else distances.eq(0)
        terms = ir.select(is_flat, 0, slope * (grad / ir.power(distances, p - 1)))
    return ir.drop(ir.total(terms, [-2]), [-2])


def _pair_numbers(rows: int) -> Value:
    """Where a list of the pairs above a matrix's diagonal has each element, or its mirror image.

    The diagonal gets the place after the last.
    """
    row, column = ir.iota(rows, 1), ir.iota(rows)
    first, second = ir.minimum(row, column), ir.maximum(row, column)
    numbers = first * (2 * rows - 3 - first) / 2 + second - 1
    return ir.select(row.eq(column), math.comb(rows, 2), numbers)


def _pairs(op: OpOverload, arguments: Arguments) -> TensorMeta:
    """A miniature of two rows has one pair, which says nothing of the result's size."""
    x = arguments["self"]
    miniature()(aten("_pdist_forward"), {"self": x, "p": arguments["p"]})
    need(x.rank == 2, "a matrix")
    return contiguous_meta(x.dtype, x.shape if "pdist" in arguments else (math.comb(x.shape[0], 2),))


@lowers("_pdist_forward", probe=_pairs)
def pdist(x: Value, order: Number) -> Value:
    count = math.comb(x.shape[0], 2)
    listed = ir.put_slices(
        ir.zeros(x.dtype, (count + 1,)), 0, _pair_numbers(x.shape[0]), cdist(x, x, order), accumulate=False
    )
    return ir.narrow(listed, 0, 0, count)


@lowers("_pdist_backward", probe=_pairs)
def pdist_backward(grad: Value, x: Value, order: Number, distances: Value) -> Value:
    need(grad.shape == distances.shape == (math.comb(x.shape[0], 2),), "one gradient for each pair")
    need(grad.dtype == distances.dtype == x.dtype, "one dtype")
    grad, distances = (
        ir.take_slices(ir.concatenate([each, ir.zeros(x.dtype, (1,))], 0), 0, _pair_numbers(x.shape[0]))
        for each in (grad, distances)
    )
    return cdist_backward(grad, x, x, order, distances)
