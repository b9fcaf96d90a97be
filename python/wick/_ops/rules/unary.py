"""Element-wise functions of one tensor."""

import functools
import math
from collections.abc import Callable

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.values import Number, Value, need, node

Formula = Callable[[Value], Value]


def elementwise(name: str, formula: Formula) -> None:
    @lowers(name)
    def rule(x: Value, *, result: torch.dtype) -> Value:
        return formula(ir.promote(x, result))


def primitive(name: str) -> Formula:
    return functools.partial(node, name)


def _on_floats(formula: Formula) -> Formula:
    return lambda x: formula(x) if x.is_float else x


def _in_double(formula: Formula) -> Formula:
    """For formulas that lose a few bits or overflow early, which a float32 result does not show."""

    def widened(x: Value) -> Value:
        need(x.dtype != torch.float64, "a wider dtype to compute in")
        return formula(x.to(torch.float64)).to(x.dtype)

    return widened


def _sinh(x: Value) -> Value:
    return (ir.expm1(x) - ir.expm1(-x)) * 0.5


def _asinh(x: Value) -> Value:
    size = ir.log1p(abs(x) + x * x / (1 + ir.sqrt(1 + x * x)))
    return ir.select(x.eq(0) | abs(x).eq(math.inf), x, ir.select(x < 0, -size, size))


for _name in ("neg", "abs", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "erf", "tanh", "sigmoid"):
    elementwise(_name, primitive(_name))
for _name in ("floor", "ceil", "trunc", "round"):
    elementwise(_name, _on_floats(primitive(_name)))

elementwise("reciprocal", lambda x: 1 / x)
elementwise("rsqrt", lambda x: 1 / ir.sqrt(x))
elementwise("sign", ir.sign)
elementwise("sgn", ir.sign)
elementwise("frac", lambda x: x - ir.trunc(x))
elementwise("exp2", lambda x: ir.power(x.peer(2), x))
elementwise("deg2rad", lambda x: x * (math.pi / 180))
elementwise("rad2deg", lambda x: x * (180 / math.pi))
elementwise("log2", _in_double(lambda x: ir.log(x) / math.log(2)))
elementwise("log10", _in_double(lambda x: ir.log(x) / math.log(10)))
elementwise("tan", _in_double(lambda x: ir.sin(x) / ir.cos(x)))
elementwise("sinh", _in_double(_sinh))
elementwise("cosh", _in_double(lambda x: (ir.exp(x) + ir.exp(-x)) * 0.5))
elementwise("asinh", _in_double(_asinh))
elementwise("acosh", _in_double(lambda x: ir.log(x + ir.sqrt(x - 1) * ir.sqrt(x + 1))))
elementwise("atanh", _in_double(lambda x: (ir.log1p(x) - ir.log1p(-x)) * 0.5))


def _predicate(name: str, formula: Formula) -> None:
    @lowers(name)
    def rule(x: Value) -> Value:
        return formula(x.widened() if x.is_float else x.to(torch.float32))


_predicate("isnan", ir.is_nan)
_predicate("isinf", lambda x: abs(x).eq(math.inf))
_predicate("isposinf", lambda x: x.eq(math.inf))
_predicate("isneginf", lambda x: x.eq(-math.inf))


@lowers("logical_not")
def logical_not(x: Value) -> Value:
    return ~x.to(torch.bool)


@lowers("bitwise_not")
def bitwise_not(x: Value) -> Value:
    return ~(x if x.dtype == torch.bool else x.widened())


@lowers("nan_to_num")
def nan_to_num(x: Value, nan: Number | None, high: Number | None, low: Number | None) -> Value:
    if not x.is_float:
        return x
    info = torch.finfo(x.dtype)
    for_nan, for_high, for_low = (
        ir.promote(number or Number(default), x.dtype)
        for number, default in ((nan, 0.0), (high, info.max), (low, info.min))
    )
    x = x.widened()
    finite = ir.select(x.eq(math.inf), for_high, ir.select(x.eq(-math.inf), for_low, x))
    return ir.select(ir.is_nan(x), for_nan, finite)
