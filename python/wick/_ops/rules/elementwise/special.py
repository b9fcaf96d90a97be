"""The normal distribution's tails, the gamma and zeta families, and `hypot`."""

import functools
import math
from fractions import Fraction

import torch

from wick._ops import ir
from wick._ops.approximation import fitted, polynomial
from wick._ops.nesting import call
from wick._ops.registry import aten, lowers
from wick._ops.rules.elementwise.arithmetic import binary
from wick._ops.rules.elementwise.unary import elementwise, primitive
from wick._ops.values import Value, need

_HIGHEST_DERIVATIVE = 32


@lowers("hypot")
def hypot(x: Value, y: Value, *, result: torch.dtype) -> Value:
    return ir.hypot(ir.promote(x, result), ir.promote(y, result))


binary(("special_zeta", "special_zeta.self_scalar", "special_zeta.other_scalar"), primitive("zeta"))
binary(("igamma",), primitive("igamma"))
binary(("igammac",), primitive("igammac"))


def _flattened_erfcx(share: torch.Tensor) -> torch.Tensor:
    """`share` is 4 / (4 + x), which takes the whole half-line to [0, 1]."""
    x = 4 / share - 4
    scaled: torch.Tensor = torch.special.erfcx(x)
    return scaled * (x + 0.5)


def _erfcx(x: Value) -> Value:
    size = abs(x)
    tail = fitted(_flattened_erfcx, 4 / (size + 4), 0, 1) / (size + 0.5)
    tail = ir.select(size + 1 <= 1, 1, ir.minimum(tail, 1))
    return ir.select(x < 0, 2 * ir.exp(x * x) - tail, tail)


def _log_ndtr(x: Value) -> Value:
    t = x * math.sqrt(0.5)
    return ir.select(x < -1, ir.log(_erfcx(-t) * 0.5) - t * t, ir.log1p(call(aten("erfc"), t) * -0.5))


def _quantile_slope(depth: torch.Tensor) -> torch.Tensor:
    """ndtri(p) / (2p - 1), which is smooth in depth = -log(4p(1 - p))."""
    width = torch.sqrt(-torch.expm1(-depth))
    in_tail = -torch.special.ndtri(torch.exp(-depth) / (2 + 2 * width))
    return torch.where(depth < 1, math.sqrt(2) * torch.erfinv(width), in_tail) / width


def _flattened_quantile_slope(logarithm: torch.Tensor) -> torch.Tensor:
    return _quantile_slope(logarithm.exp()) / torch.exp(logarithm / 2)


def _ndtri(p: Value) -> Value:
    # The fit ends where float64's normal numbers do, and is still good for the subnormal ones beyond.
    depth, turn, end = -ir.log(4 * p * (1 - p)), 3, 700
    centre = fitted(_quantile_slope, depth, 0, turn)
    tails = fitted(_flattened_quantile_slope, ir.log(depth), math.log(turn), math.log(end)) * ir.sqrt(depth)
    return (2 * p - 1) * ir.select(depth <= turn, centre, ir.select(depth.eq(math.inf), depth, tails))


elementwise("special_erfcx", _erfcx)
elementwise("special_log_ndtr", _log_ndtr)
elementwise("special_ndtri", _ndtri)


@functools.cache
def _bernoulli(n: int) -> Fraction:
    return -sum((math.comb(n + 1, k) * _bernoulli(k) for k in range(n)), Fraction(-(n == 0))) / (n + 1)


def _whole_power(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _hurwitz_zeta(power: int, x: Value) -> Value:
    """For positive x: some terms as they are, and the rest by Euler and Maclaurin."""
    count = 6 if x.dtype == torch.float32 else 10
    corrections = [
        float(_bernoulli(2 * k) * math.perm(power + 2 * k - 2, 2 * k - 1) / math.factorial(2 * k))
        for k in range(1, count - 1)
    ]
    inverse = 1 / (x + count)
    rest = 1 / (power - 1) + inverse * (0.5 + inverse * polynomial(inverse * inverse, corrections))
    total = rest * _whole_power(inverse, power - 1)
    for k in reversed(range(count)):
        total = total + _whole_power(1 / (x + k), power)
    return total


def _trigamma(x: Value) -> Value:
    """Its argument's product with pi rounds as eager's does, so negative integers give large numbers."""
    is_reflected = x < 0.5
    direct, sine = _hurwitz_zeta(2, ir.select(is_reflected, 1 - x, x)), ir.sin(x * math.pi)
    return ir.select(is_reflected, math.pi**2 / (sine * sine) - direct, direct)


def _cotangent_derivative(order: int) -> list[float]:
    """As a polynomial of the cotangent."""
    terms = [0.0, 1.0]
    for _ in range(order):
        slopes = [k * term for k, term in enumerate(terms)][1:]
        terms = [-(a + b) for a, b in zip([*slopes, 0, 0], [0, 0, *slopes], strict=True)]
    return terms


@lowers("polygamma")
def polygamma(order: int, x: Value, *, result: torch.dtype) -> Value:
    need(order <= _HIGHEST_DERIVATIVE, "a low order")
    x = ir.promote(x, result)
    if order == 0:
        digamma: Value = call(aten("digamma"), x)
        return digamma
    if order == 1:
        return _trigamma(x)
    x, sign = x.to(torch.float64), (-1) ** (order + 1)
    direct = _hurwitz_zeta(order + 1, ir.select(x < 0, 1 - x, x)) * float(sign * math.factorial(order))
    angle = (x - ir.floor(x + 0.5)) * math.pi
    poles = polynomial(ir.cos(angle) / ir.sin(angle), _cotangent_derivative(order)) * math.pi ** (order + 1)
    is_pole = (x <= 0) & x.eq(ir.floor(x))
    finite = ir.select(x < 0, direct * -sign - poles, direct)
    return ir.select(is_pole, sign * math.inf, ir.select(x.eq(math.inf), math.nan, finite))


@lowers("polygamma_")
def polygamma_in_place(x: Value, order: int) -> Value:
    return polygamma(order, x, result=x.dtype)
