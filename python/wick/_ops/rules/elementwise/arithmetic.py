"""Element-wise arithmetic, comparisons and selection, with PyTorch's type promotion."""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any, cast

import torch

from wick._ops import ir
from wick._ops.dtypes import compute_dtype
from wick._ops.probes import Arguments, miniature
from wick._ops.registry import lowers
from wick._ops.values import Number, Value, constant, need
from wick._torch_private import OpOverload

Term = Value | Number

_DIVISION = miniature(integer=1)


def _both(name: str) -> tuple[str, str]:
    return f"{name}.Tensor", f"{name}.Scalar"


def _plus_multiple(x: Value, y: Value, alpha: Number, dtype: torch.dtype, subtracts: bool) -> Value:
    if alpha.equals(1):
        return x - y if subtracts else x + y
    if subtracts and not dtype.is_floating_point:
        alpha.fixed()  # eager checks the negated number, whose range is another
    factor = alpha.wrapped(dtype).to(x.dtype)
    return ir.fma(y, -factor if subtracts else factor, x)


@lowers(*_both("add"))
def add(x: Term, y: Term, alpha: Number, *, result: torch.dtype) -> Value:
    return _plus_multiple(ir.promote(x, result), ir.promote(y, result), alpha, result, subtracts=False)


@lowers(*_both("sub"))
def sub(x: Term, y: Term, alpha: Number, *, result: torch.dtype) -> Value:
    return _plus_multiple(ir.promote(x, result), ir.promote(y, result), alpha, result, subtracts=True)


@lowers(*_both("rsub"))
def rsub(x: Term, y: Term, alpha: Number, *, result: torch.dtype) -> Value:
    return sub(y, x, alpha, result=result)


def _factor(y: Term, dtype: torch.dtype) -> Value:
    """Eager does not round a lone factor or divisor to half precision."""
    is_lone = isinstance(y, Number) or y.count == 1
    return ir.promote(y, compute_dtype(dtype) if is_lone and dtype.is_floating_point else dtype)


@lowers(*_both("mul"))
def mul(x: Term, y: Term, *, result: torch.dtype) -> Value:
    return ir.promote(x, result) * _factor(y, result)


def _divisor(y: Term, dtype: torch.dtype) -> Value:
    """Integer division by zero is an error."""
    if dtype.is_floating_point:
        return ir.promote(y, dtype)
    if isinstance(y, Number):
        return ir.promote(y.within(1, torch.iinfo(dtype).max), dtype)
    divisor = ir.promote(y, dtype)
    return ir.require(divisor, divisor.ne(0), RuntimeError, "ZeroDivisionError: integer division by {}")


def _wraps(remainder: Value, divisor: Value) -> Value:
    """Where truncating and flooring division differ."""
    return remainder.ne(0) & ((remainder < 0) ^ (divisor < 0))


@lowers(*_both("div"), "div.Tensor_mode", "div.Scalar_mode", probe=_DIVISION)
def div(x: Term, y: Term, rounding: str | None = None, *, result: torch.dtype) -> Value:
    if rounding == "floor":
        return floor_divide(x, y, result=result)
    if not result.is_floating_point:
        return ir.promote(x, result) / _divisor(y, result)
    quotient = ir.promote(x, result) / _factor(y, result)
    if rounding is None:
        return quotient
    need(result.itemsize >= 4, "full precision")  # eager's half-precision rounding depends on the layout
    return ir.trunc(quotient)


@lowers("floor_divide", "floor_divide.Scalar", probe=_DIVISION)
def floor_divide(x: Term, y: Term, *, result: torch.dtype) -> Value:
    a, b = ir.promote(x, result), _divisor(y, result)
    if not a.is_float:
        truncated = a / b
        return truncated - _wraps(a - truncated * b, b).to(a.dtype)
    remainder = ir.fmod(a, b)
    correction = _wraps(remainder, b).to(a.dtype)
    need(result.itemsize >= 4, "full precision")
    # Python's algorithm: floor(a / b) would be wrong where the quotient rounds up to an integer.
    quotient = (a - remainder) / b - correction
    floored = ir.floor(quotient)
    floored = ir.select(quotient - floored > 0.5, floored + 1, floored)
    return ir.select(b.eq(0), a / b, ir.select(quotient.eq(0), a / b * 0, floored))


@lowers(*_both("fmod"), probe=_DIVISION)
def fmod(x: Term, y: Term, *, result: torch.dtype) -> Value:
    return ir.fmod(ir.promote(x, result), _divisor(y, result))


@lowers(*_both("remainder"), "remainder.Scalar_Tensor", probe=_DIVISION)
def remainder(x: Term, y: Term, *, result: torch.dtype) -> Value:
    divisor = _divisor(y, result)
    rest = ir.fmod(ir.promote(x, result), divisor)
    return ir.select(_wraps(rest, divisor), rest + divisor, rest)


# The exponents for which eager does not call pow. The results differ in the last bit, and at -inf.
SPECIAL_POWERS: dict[float, Callable[[Value], Value]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    1: lambda x: x,
    0.5: ir.sqrt,
    -0.5: lambda x: 1 / ir.sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@lowers("pow.Tensor_Scalar")
def scalar_power(x: Value, exponent: Number, *, result: torch.dtype) -> Value:
    x = ir.promote(x, result)
    for special, formula in SPECIAL_POWERS.items():
        if exponent.equals(special):
            return formula(x)
    if not x.is_float:
        return ir.power(x, exponent.within(0, math.inf).checked(result).to(x.dtype))
    # Only the exponents between two special ones share a fragment, so it never meets a special one.
    below = max((special for special in SPECIAL_POWERS if special < exponent.example), default=-math.inf)
    above = min((special for special in SPECIAL_POWERS if special > exponent.example), default=math.inf)
    exponent.within(math.nextafter(below, math.inf), math.nextafter(above, -math.inf))
    return ir.power(x, exponent.checked(result).to(x.dtype))


def binary(names: tuple[str, ...], formula: Callable[[Value, Value], Value]) -> None:
    @lowers(*names)
    def rule(x: Term, y: Term, *, result: torch.dtype) -> Value:
        return formula(ir.promote(x, result), ir.promote(y, result))


def _bitwise(name: str) -> tuple[str, ...]:
    return (*_both(name), f"{name}.Scalar_Tensor")


def _times_log(logarithm: Callable[[Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: ir.select(x.eq(0) & ~ir.is_nan(y), 0, x * logarithm(y))


def _log_add_exp(x: Value, y: Value) -> Value:
    larger = ir.maximum(x, y)
    return ir.select(x.eq(y) & abs(x).eq(math.inf), x, larger + ir.log1p(ir.exp(-abs(x - y))))


binary(("pow.Tensor_Tensor", "pow.Scalar"), ir.power)
binary(("maximum", "clamp_min.Tensor"), ir.maximum)
binary(("minimum", "clamp_max.Tensor"), ir.minimum)
binary(("fmax",), lambda x, y: ir.select((x >= y) | ir.is_nan(y), x, y))
binary(("fmin",), lambda x, y: ir.select((x <= y) | ir.is_nan(y), x, y))
binary(("xlogy.Tensor", "xlogy.Scalar_Self", "xlogy.Scalar_Other"), _times_log(ir.log))
binary(
    ("special_xlog1py", "special_xlog1py.self_scalar", "special_xlog1py.other_scalar"), _times_log(ir.log1p)
)
binary(("logaddexp",), _log_add_exp)
binary((*_bitwise("bitwise_left_shift")[::2], "bitwise_left_shift.Tensor_Scalar"), operator.lshift)
binary((*_bitwise("bitwise_right_shift")[::2], "bitwise_right_shift.Tensor_Scalar"), operator.rshift)
binary(_both("__lshift__"), operator.lshift)
binary(_both("__rshift__"), operator.rshift)


def _logic(name: str, formula: Callable[[Value, Value], Value]) -> None:
    @lowers(*_bitwise(f"bitwise_{name}"))
    def bitwise(x: Term, y: Term, *, result: torch.dtype) -> Value:
        if result == torch.bool:
            return formula(x.to(result), y.to(result))
        return formula(ir.promote(x, result), ir.promote(y, result))

    @lowers(f"logical_{name}")
    def logical(x: Value, y: Value) -> Value:
        dtype = common_dtype(x, y)
        return formula(x.to(dtype).to(torch.bool), y.to(dtype).to(torch.bool))


_logic("and", operator.and_)
_logic("or", operator.or_)
_logic("xor", operator.xor)


def common_dtype(x: Term, y: Term) -> torch.dtype:
    def stand_in(term: Term) -> torch.Tensor | float:
        return term.example if isinstance(term, Number) else torch.empty((0,) * term.rank, dtype=term.dtype)

    return torch.result_type(stand_in(x), stand_in(y))


def _comparison(name: str, formula: Callable[[Value, Value], Value]) -> None:
    @lowers(*_both(name))
    def rule(x: Term, y: Term) -> Value:
        dtype = common_dtype(x, y)
        return formula(ir.promote(x, dtype), ir.promote(y, dtype))


_comparison("eq", Value.eq)
_comparison("ne", Value.ne)
_comparison("lt", operator.lt)
_comparison("le", operator.le)
_comparison("gt", operator.gt)
_comparison("ge", operator.ge)


@lowers("where.self")
def where(condition: Value, x: Value, y: Value, *, result: torch.dtype) -> Value:
    return ir.select(condition.to(torch.bool), x.to(result), y.to(result))


@lowers("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(x: Value, mask: Value, value: Term) -> Value:
    return ir.select(mask, x.peer(value).to(x.dtype), x)


def dtype_range(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


@lowers("clamp", "hardtanh", "clamp_min")
def clamp(x: Value, low: Number | None, high: Number | None = None, *, result: torch.dtype) -> Value:
    x = ir.promote(x, result)
    bounds = []
    for bound, default in zip((low, high), dtype_range(x.dtype), strict=True):
        if bound is None:
            bounds.append(x.peer(default))
        elif math.isnan(bound.within(-sys.float_info.max, sys.float_info.max).example):
            return constant(math.nan, x.dtype, x.shape)
        else:
            bounds.append(bound.checked(result).to(x.dtype))
    return ir.clamp(x, *bounds)


@lowers("clamp_max")
def clamp_max(x: Value, high: Number, *, result: torch.dtype) -> Value:
    return clamp(x, None, high, result=result)


@lowers("clamp.Tensor")
def clamp_between(x: Value, low: Value | None, high: Value | None, *, result: torch.dtype) -> Value:
    x = ir.promote(x, result)
    if low is not None:
        x = ir.maximum(x, ir.promote(low, result))
    return x if high is None else ir.minimum(x, ir.promote(high, result))


def interpolate(start: Value, end: Value, weight: Value) -> Value:
    """Starts from the nearer end, so that both ends are exact."""
    is_near_start = abs(weight) < 0.5
    step = ir.select(is_near_start, weight, weight - 1)
    return ir.fma(end - start, step, ir.select(is_near_start, start, end))


@lowers("lerp.Scalar", "lerp.Tensor")
def lerp(start: Value, end: Value, weight: Term, *, result: torch.dtype) -> Value:
    start, end = ir.promote(start, result), ir.promote(end, result)
    return interpolate(
        start, end, ir.promote(weight, result) if isinstance(weight, Value) else start.peer(weight)
    )


@lowers("addcmul")
def addcmul(x: Value, y: Value, z: Value, factor: Number, *, result: torch.dtype) -> Value:
    x, y, z = (ir.promote(operand, result) for operand in (x, y, z))
    if not factor.equals(1):
        y = y * factor.checked(y.dtype if y.is_float else result).to(y.dtype)
    return ir.fma(y, z, x)


@lowers("addcdiv")
def addcdiv(x: Value, y: Value, z: Value, factor: Number, *, result: torch.dtype) -> Value:
    x, y, z = (ir.promote(operand, result) for operand in (x, y, z))
    return x + y * factor / z


def _multiply_then_add(op: OpOverload, arguments: Arguments) -> Any:
    """The prim itself refuses the Python numbers that Dynamo hands it."""
    return miniature()(cast(OpOverload, lambda a, b, c: a * b + c), arguments)


@lowers("prims::fma", probe=_multiply_then_add)
def fma(x: Term, factor: Term, addend: Term, *, result: torch.dtype) -> Value:
    """What Dynamo makes of `add_` with an `alpha`, and of `addcmul_`."""
    return ir.fma(ir.promote(x, result), _factor(factor, result), ir.promote(addend, result))
