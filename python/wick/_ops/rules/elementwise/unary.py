"""Element-wise functions of one tensor."""

import functools
import math
from collections.abc import Callable

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.values import Number, Value, node

Formula = Callable[[Value], Value]


def elementwise(name: str, formula: Formula) -> None:
    @lowers(name)
    def rule(x: Value, *, result: torch.dtype) -> Value:
        return formula(ir.promote(x, result))


def primitive(name: str) -> Callable[..., Value]:
    return functools.partial(node, name)


def _on_floats(formula: Formula) -> Formula:
    return lambda x: formula(x) if x.is_float else x


for _name in ("neg", "abs", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "erf", "tanh", "sigmoid"):
    elementwise(_name, primitive(_name))
for _name in ("exp2", "log2", "log10", "erfc"):
    elementwise(_name, primitive(_name))
for _name in ("floor", "ceil", "trunc", "round"):
    elementwise(_name, _on_floats(primitive(_name)))

elementwise("reciprocal", lambda x: 1 / x)
elementwise("rsqrt", lambda x: 1 / ir.sqrt(x))
elementwise("sign", ir.sign)
elementwise("sgn", ir.sign)
elementwise("frac", lambda x: x - ir.trunc(x))
elementwise("deg2rad", lambda x: x * (math.pi / 180))
elementwise("rad2deg", lambda x: x * (180 / math.pi))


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
