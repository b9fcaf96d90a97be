"""Factorisations, solutions and inverses of small matrices. LAPACK is faster on large ones."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from wick._ops import ir
from wick._ops.faults import fault_tag
from wick._ops.probes import miniature
from wick._ops.registry import lowers
from wick._ops.values import Value, need, node

LARGEST_ORDER = 64

_NOT_DEFINITE = (
    "linalg.cholesky: The factorization could not be completed because the input is not positive-definite "
    "(the leading minor of order {} is not positive-definite)."
)
_NO_INVERSE = (
    "The diagonal element {} is zero, the inversion could not be completed because the input matrix is "
    "singular."
)
_NO_SOLUTION = "torch.linalg.solve: The solver failed because the input matrix is singular."
_ZERO_PIVOT = (
    "torch.linalg.lu_factor: U[{},{}] is zero and using it on lu_solve would result in a division by zero."
)

# The dummies are singular, and pivots count from 1.
_PROBE = miniature(integer=1, check_errors=False)


def is_small(a: Any) -> bool:
    """Whether a tensor or a value holds matrices that the kernels take."""
    return bool(
        a.dtype in (torch.float32, torch.float64)
        and len(a.shape) >= 2
        and a.shape[-1] == a.shape[-2]
        and a.shape[-1] <= LARGEST_ORDER
    )


def _items(x: Value, batch: Sequence[int], rank: int = 2) -> Value:
    """Broadcast to `batch`, which becomes one dimension. An item has `rank` dimensions."""
    return ir.reshape(ir.expand(x, (*batch, *x.shape[-rank:])), (math.prod(batch), *x.shape[-rank:]))


def _transposed_if(transposes: bool, x: Value) -> Value:
    return ir.transpose(x) if transposes else x


def _identity(a: Value) -> Value:
    order = ir.iota(a.shape[-1])
    return order.eq(ir.unsqueeze(order, 1)).to(a.dtype)


def _factor(op: str, a: Value) -> list[Value]:
    """The factors and the failures, and for `lu` the pivots."""
    need(is_small(a), f"square matrices of floats, up to order {LARGEST_ORDER}")
    shapes = (a.shape[:-2], a.shape[:-1])[: 1 + (op == "lu")]
    if not a.count:
        return [ir.zeros(a.dtype, a.shape), *(ir.zeros(torch.int32, each) for each in shapes)]
    kernel = node(op, _items(a, a.shape[:-2]))
    others = [ir.reshape(node("result", kernel, attributes=(i,)), each) for i, each in enumerate(shapes, 1)]
    return [ir.reshape(kernel, a.shape), *others]


def _solve(op: str, a: Value, b: Value, *pivots: Value, flags: Sequence[bool]) -> Value:
    need(is_small(a), f"square matrices of floats, up to order {LARGEST_ORDER}")
    batch = ir.broadcast_shape(a.shape[:-2], b.shape[:-2])
    if not (a.count and b.count):
        return ir.zeros(a.dtype, (*batch, *b.shape[-2:]))
    operands = _items(a, batch), _items(b, batch), *(_items(each, batch, 1) for each in pivots)
    return ir.reshape(node(op, *operands, attributes=flags), (*batch, *b.shape[-2:]))


def _solve_lu(factors: Value, pivots: Value, b: Value, left: bool = True, adjoint: bool = False) -> Value:
    x = _solve("lu_solve", factors, _transposed_if(not left, b), pivots, flags=(adjoint == left,))
    return _transposed_if(not left, x)


def _checked(
    x: Value, failures: Value, checks: bool, message: str, kind: type[Exception] = torch.linalg.LinAlgError
) -> tuple[Value, Value]:
    """Both then depend on the check. The failures have the first dimensions of `x`."""
    if not checks:
        return x, failures
    failures = node("require", failures, failures.eq(0), attributes=(fault_tag(kind, message, False, 0),))
    has_passed = ir.reshape(failures.eq(0), (*failures.shape, *[1] * (x.rank - failures.rank)))
    return ir.select(has_passed, x, math.nan), failures


@lowers("linalg_cholesky_ex", probe=_PROBE)
def cholesky(a: Value, upper: bool, checks: bool) -> tuple[Value, Value]:
    factor, failures = _factor("cholesky", _transposed_if(upper, a))
    return _checked(_transposed_if(upper, factor), failures, checks, _NOT_DEFINITE)


@lowers("linalg_lu_factor_ex", probe=_PROBE)
def lu_factor(a: Value, _pivots: bool, checks: bool) -> tuple[Value, ...]:
    factors, failures, pivots = _factor("lu", a)
    factors, failures = _checked(factors, failures, checks, _ZERO_PIVOT, RuntimeError)
    return factors, pivots, failures


@lowers("linalg_inv_ex", probe=_PROBE)
def inverse(a: Value, checks: bool) -> tuple[Value, Value]:
    factors, failures, pivots = _factor("lu", a)
    return _checked(_solve_lu(factors, pivots, _identity(a)), failures, checks, f"linalg.inv: {_NO_INVERSE}")


@lowers("_linalg_solve_ex", probe=_PROBE)
def solve(a: Value, b: Value, left: bool, checks: bool) -> tuple[Value, ...]:
    factors, failures, pivots = _factor("lu", a)
    factors, failures = _checked(factors, failures, checks, _NO_SOLUTION)
    if b.rank == 1 or (b.rank == a.rank - 1 and b.shape == a.shape[:-1]):
        return ir.drop(_solve_lu(factors, pivots, ir.unsqueeze(b, -1), left), [-1]), factors, pivots, failures
    return _solve_lu(factors, pivots, b, left), factors, pivots, failures


@lowers("linalg_lu_solve", probe=_PROBE)
def lu_solve(factors: Value, pivots: Value, b: Value, left: bool, adjoint: bool) -> Value:
    order, message = factors.shape[-1], "Pivots given to lu_solve must lie from 1 to {size}, and one is {}"
    pivots = ir.require(pivots, (pivots >= 1) & (pivots <= order), RuntimeError, message, order)
    return _solve_lu(factors, pivots, b, left, adjoint)


@lowers("linalg_solve_triangular")
def solve_triangular(a: Value, b: Value, upper: bool, left: bool = True, is_unit: bool = False) -> Value:
    a, b = _transposed_if(not left, a), _transposed_if(not left, b)
    return _transposed_if(not left, _solve("triangular_solve", a, b, flags=(upper == left, is_unit)))


@lowers("cholesky_solve")
def cholesky_solve(b: Value, factor: Value, upper: bool) -> Value:
    lower = _transposed_if(upper, factor)
    return solve_triangular(ir.transpose(lower), solve_triangular(lower, b, False), True)


@lowers("cholesky_inverse")
def cholesky_inverse(factor: Value, upper: bool) -> Value:
    need(is_small(factor), f"square matrices of floats, up to order {LARGEST_ORDER}")
    if not factor.count:
        return ir.zeros(factor.dtype, factor.shape)
    order, items = factor.shape[-1], _items(factor, factor.shape[:-2])
    diagonals = ir.view(items, items.shape[:2], (order * order, order + 1))
    first_zero = ir.reduce("amin", ir.select(diagonals.eq(0), ir.iota(order) + 1, order + 1), [1])
    failures = ir.reshape(ir.select(first_zero > order, 0, first_zero), factor.shape[:-2])
    result = cholesky_solve(_identity(factor), factor, upper)
    order_of = ir.iota(order)
    symmetric = ir.select(order_of > ir.unsqueeze(order_of, 1), ir.transpose(result), result)
    return _checked(symmetric, failures, True, f"cholesky_inverse: {_NO_INVERSE}")[0]
