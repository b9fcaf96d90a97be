"""Trigonometric and hyperbolic functions, their inverses, `erfinv` and the gamma functions, as formulas.

Each avoids the cancellation and the early overflow of its textbook form, and stays within a few ulps.
"""

import math

import torch

from wick._ops import ir
from wick._ops.approximation import fitted, polynomial
from wick._ops.registry import lowers
from wick._ops.rules.elementwise.unary import elementwise
from wick._ops.values import Value, node

# From here on, adding 1 to a square changes nothing.
_HUGE = 2.0**28


def _atan2(y: Value, x: Value) -> Value:
    return node("atan2", y, x)


def _cosine_of_arcsine(x: Value) -> Value:
    return ir.sqrt((1 - x) * (1 + x))


def _sinh(x: Value) -> Value:
    half = ir.expm1(abs(x) * 0.5)
    inverse = 1 / (half + 1)
    size = half * (0.5 + 0.5 * (inverse * inverse)) * (half + 2)
    return ir.select(abs(x) < 2.0**-30, x, node("copysign", size, x))


def _cosh(x: Value) -> Value:
    root = ir.exp(abs(x) * 0.5)
    half = 0.5 * root * root
    return half + 0.25 / half


def _log1p_or_doubled(size: Value, excess: Value) -> Value:
    """log1p(excess), which for a huge size is log(2 size)."""
    is_huge = size > _HUGE
    return ir.log1p(ir.select(is_huge, size, excess)) + ir.select(is_huge, math.log(2) - 1 / size, 0)


def _asinh(x: Value) -> Value:
    return node("copysign", _log1p_or_doubled(abs(x), abs(x) + x * x / (1 + ir.sqrt(1 + x * x))), x)


def _acosh(x: Value) -> Value:
    return ir.select(x < 1, math.nan, _log1p_or_doubled(x, x - 1 + ir.sqrt((x - 1) * (x + 1))))


def _atanh(x: Value) -> Value:
    size = 0.5 * ir.log1p(2 * abs(x) / (1 - abs(x)))
    return node("copysign", size, x)


def _erfinv_slope(depth: torch.Tensor) -> torch.Tensor:
    """erfinv(x) / x, which is smooth in depth = -log(1 - x^2)."""
    x = torch.sqrt(-torch.expm1(-depth))
    in_tail = -torch.special.ndtri(torch.exp(-depth) / (2 + 2 * x)) / math.sqrt(2)
    return torch.where(depth < 1, torch.erfinv(x), in_tail) / x


def _erfinv_tail_slope(root: torch.Tensor) -> torch.Tensor:
    return _erfinv_slope(root * root)


def _erfinv(x: Value) -> Value:
    depth, deepest = -ir.log((1 - x) * (1 + x)), 6.1 if x.dtype == torch.float64 else 4
    centre, tail = fitted(_erfinv_slope, depth, 0, 4), fitted(_erfinv_tail_slope, ir.sqrt(depth), 2, deepest)
    return x * ir.select(depth <= 4, centre, ir.select(depth.eq(math.inf), depth, tail))


def _lgamma(x: Value) -> Value:
    """For float32: Stirling's series in float64, from 8 or more, and reflection below 0."""
    if x.dtype == torch.float64:
        return node("lgamma", x)
    wide = x.to(torch.float64)
    size = abs(wide)
    is_shifted, base = size < 8, size * (size + 7)
    far = ir.select(is_shifted, size + 8, size)
    product = ir.select(is_shifted, base * (base + 6) * ((base + 10) * (base + 12)), 1)
    inverse = 1 / far
    series = polynomial(inverse * inverse, [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360])
    stirling = (far - 0.5) * ir.log(far) - far + (math.log(2 * math.pi) / 2 + inverse * series)
    sine = abs(ir.sin((x - node("round", x)).to(torch.float64) * math.pi))
    logarithm = ir.log(ir.select(x < 0, product * math.pi / (size * sine), product))
    result = ir.select(x < 0, logarithm - stirling, stirling - logarithm).to(x.dtype)
    return ir.select(x.eq(1) | x.eq(2), 0, ir.select(abs(x).eq(math.inf), math.inf, result))


def _digamma(x: Value) -> Value:
    """In float64: the recurrence up to 10 or more, the asymptotic series there, and reflection below 0."""
    dtype, x = x.dtype, x.to(torch.float64)
    size = ir.select(x < 0, 1 - x, x)
    # The reciprocals of size + k and size + 9 - k add up to (2 size + 9) / (base + k (9 - k)).
    near = ir.minimum(size, 10)
    base = near * (near + 9)
    product, slope = base, x.peer(1)
    for k in range(1, 5):
        factor = base + k * (9 - k)
        product, slope = product * factor, ir.fma(slope, factor, product)
    far = ir.select(size < 10, size + 10, size)
    inverse = 1 / far
    terms = [0, 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12]
    series = polynomial(inverse * inverse, terms if dtype == torch.float64 else terms[:5])
    direct = ir.log(far) - 0.5 * inverse - series - ir.select(size < 10, (2 * near + 9) * slope / product, 0)
    angle = (x - ir.trunc(x)) * math.pi
    reflected = ir.select(angle.eq(0), math.nan, direct - math.pi * ir.cos(angle) / ir.sin(angle))
    return ir.select(x < 0, reflected, direct).to(dtype)


@lowers("atan2")
def atan2(y: Value, x: Value, *, result: torch.dtype) -> Value:
    return _atan2(ir.promote(y, result), ir.promote(x, result))


elementwise("tan", lambda x: ir.sin(x) / ir.cos(x))
elementwise("atan", lambda x: _atan2(x, x.peer(1)))
elementwise("asin", lambda x: _atan2(x, _cosine_of_arcsine(x)))
elementwise("acos", lambda x: _atan2(_cosine_of_arcsine(x), x))
elementwise("sinh", _sinh)
elementwise("cosh", _cosh)
elementwise("asinh", _asinh)
elementwise("acosh", _acosh)
elementwise("atanh", _atanh)
elementwise("erfinv", _erfinv)
elementwise("lgamma", _lgamma)
elementwise("digamma", _digamma)
