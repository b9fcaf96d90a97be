"""Trigonometric and hyperbolic functions, their inverses, `erfinv` and the gamma functions, as formulas.

Each avoids the cancellation and the early overflow of its textbook form, and stays within a few ulps.
Where those could take it across its argument, it is held back.
"""

import math
from collections.abc import Callable

import torch

from wick._ops import ir
from wick._ops.approximation import fitted, polynomial
from wick._ops.rules.elementwise.arithmetic import binary
from wick._ops.rules.elementwise.unary import Formula, elementwise, primitive
from wick._ops.values import Value, node

# From here on, adding 1 to a square changes nothing.
_HUGE = 2.0**28

_atan2 = primitive("atan2")


def _odd(at_size: Formula, bound: Callable[[Value, Value], Value]) -> Formula:
    """A function that starts as x + c x^3 with |c| <= 1/3. `bound` picks its side of the argument."""

    def formula(x: Value) -> Value:
        is_tiny = abs(x) < math.sqrt(torch.finfo(x.dtype).eps / 2)
        # A tiny argument's powers would be subnormal, which is slow.
        size = ir.select(is_tiny, 0, abs(x))
        return ir.select(is_tiny, x, node("copysign", bound(at_size(size), size), x))

    return formula


def _cosine_of_arcsine(x: Value) -> Value:
    return ir.sqrt((1 - x) * (1 + x))


def _half_of_exp(size: Value) -> tuple[Value, Value]:
    """exp(size) / 2, which sinh and cosh share so that they keep their order; and expm1(size / 2)."""
    excess = ir.expm1(size * 0.5)
    return 0.5 * (excess + 1) * (excess + 1), excess


def _sinh(size: Value) -> Value:
    half, excess = _half_of_exp(size)
    quarter = 0.25 / half
    return ir.select(size < 2, excess * (0.5 + quarter) * (excess + 2), half - quarter)


def cosh(x: Value) -> Value:
    half, _ = _half_of_exp(abs(x))
    return half + 0.25 / half


def _log1p_or_doubled(size: Value, excess: Value) -> Value:
    """log1p(excess), which for a huge size is log(2 size)."""
    is_huge = size > _HUGE
    return ir.log1p(ir.select(is_huge, size, excess)) + ir.select(is_huge, math.log(2) - 1 / size, 0)


def _asinh(size: Value) -> Value:
    return _log1p_or_doubled(size, size + size * size / (1 + ir.sqrt(1 + size * size)))


def _acosh(x: Value) -> Value:
    return ir.select(x < 1, math.nan, _log1p_or_doubled(x, x - 1 + ir.sqrt((x - 1) * (x + 1))))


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


binary(("atan2",), _atan2)
elementwise("tan", lambda x: ir.sin(x) / ir.cos(x))
elementwise("atan", lambda x: _atan2(x, x.peer(1)))
elementwise("asin", _odd(lambda size: _atan2(size, _cosine_of_arcsine(size)), ir.maximum))
elementwise("acos", lambda x: _atan2(_cosine_of_arcsine(x), x))
sinh = _odd(_sinh, ir.maximum)
elementwise("sinh", sinh)
elementwise("cosh", cosh)
elementwise("asinh", _odd(_asinh, ir.minimum))
elementwise("acosh", _acosh)
elementwise("atanh", _odd(lambda size: 0.5 * ir.log1p(2 * size / (1 - size)), ir.maximum))
elementwise("erfinv", _erfinv)
elementwise("lgamma", _lgamma)
elementwise("digamma", _digamma)
