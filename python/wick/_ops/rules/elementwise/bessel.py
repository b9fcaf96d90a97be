"""Bessel functions of orders 0 and 1, and Airy's: power series near zero, and fitted amplitudes beyond."""

import functools
import math
from collections.abc import Callable

import torch

from wick._ops import ir
from wick._ops.approximation import Smooth, fitted, series
from wick._ops.rules.elementwise.unary import elementwise
from wick._ops.values import Value

_EULER_GAMMA = 0.5772156649015329
# Where each kind leaves its power series, before cancellation or the number of terms costs too much.
_J_REACH, _I_REACH, _K_REACH, _AIRY_REACH = 4, 8, 1, 2


def _hankel(order: float, w: torch.Tensor) -> torch.Tensor:
    """The integral whose expansion in w = 1 / 2x is that of sqrt(2x / pi) exp(x) K(x), by trapezoids."""
    step = 1 / 8
    t = torch.arange(-80, 5, step, dtype=torch.float64, device="cpu").exp()
    density = torch.exp(-t) * t ** (order + 0.5)
    return ((1 + w[:, None] * t) ** (order - 0.5) * density).sum(1) / density.sum()


@functools.cache
def _amplitude(order: float, part: str) -> Smooth:
    """As a function of 1 / x: of the decaying solution, or of an oscillating one's cosine or sine."""
    if part == "decaying":
        return lambda inverse: _hankel(order, inverse / 2)
    return lambda inverse: getattr(_hankel(order, inverse * 0.5j), part)


def _decaying(order: float, x: Value, start: float) -> Value:
    """exp(x) K(x), from `start` on."""
    inverse = 1 / x
    return fitted(_amplitude(order, "decaying"), inverse, 0, 1 / start) * ir.sqrt(inverse * (math.pi / 2))


def _oscillating(order: float, x: Value, start: float, lag: float) -> Value:
    """From `start` on, the solution that tends to sqrt(2 / pi x) cos(x - lag)."""
    inverse = 1 / x
    p, q = (fitted(_amplitude(order, part), inverse, 0, 1 / start) for part in ("real", "imag"))
    # Subtracting the lag from x would round away the phase of a large argument.
    cosine, sine = math.cos(lag), math.sin(lag)
    wave = (p * cosine + q * sine) * ir.cos(x) + (p * sine - q * cosine) * ir.sin(x)
    return wave * ir.sqrt(inverse * (2 / math.pi))


def _ascending(order: int, x: Value, sign: int, reach: float, weight: Callable[[int], float]) -> Value:
    """With weights of 1, this is J for a negative sign and I for a positive one."""

    def coefficient(k: int) -> float:
        return weight(k) / (math.factorial(k) * math.factorial(k + order))

    total = series(x * x * (sign / 4), coefficient, reach * reach / 4)
    return total * (x * 0.5) if order else total


def _logarithmic(order: int, x: Value, sign: int, reach: float) -> Value:
    """What Y and K have in common near zero."""

    def mean_digamma(k: int) -> float:
        return sum(1 / j for last in (k, k + order) for j in range(1, last + 1)) / 2 - _EULER_GAMMA

    regular = _ascending(order, x, sign, reach, lambda k: 1)
    return (ir.log(x) - math.log(2)) * regular - _ascending(order, x, sign, reach, mean_digamma)


def _with_parity(order: int, x: Value, at_size: Value) -> Value:
    return ir.select(x < 0, -at_size, at_size) if order else at_size


def _j(order: int, x: Value) -> Value:
    far = _with_parity(order, x, _oscillating(order, abs(x), _J_REACH, (2 * order + 1) * math.pi / 4))
    return ir.select(abs(x) <= _J_REACH, _ascending(order, x, -1, _J_REACH, lambda k: 1), far)


def _y(order: int, x: Value) -> Value:
    near = _logarithmic(order, x, -1, _J_REACH)
    near = ir.select(x.eq(0), -math.inf, (near - 1 / x if order else near) * (2 / math.pi))
    return ir.select(x <= _J_REACH, near, _oscillating(order, x, _J_REACH, (2 * order + 3) * math.pi / 4))


_GROWING: tuple[Smooth, Smooth] = (
    lambda inverse: torch.special.i0e(1 / inverse) / inverse.sqrt(),
    lambda inverse: torch.special.i1e(1 / inverse) / inverse.sqrt(),
)


def _i(order: int, is_scaled: bool, x: Value) -> Value:
    size = abs(x)
    near = _ascending(order, size, 1, _I_REACH, lambda k: 1)
    far = fitted(_GROWING[order], 1 / size, 0, 1 / _I_REACH) / ir.sqrt(size)
    near, far = (near * ir.exp(-size), far) if is_scaled else (near, far * ir.exp(size))
    return _with_parity(order, x, ir.select(size <= _I_REACH, near, far))


def _k(order: int, is_scaled: bool, x: Value) -> Value:
    near, far = _logarithmic(order, x, 1, _K_REACH), _decaying(order, x, _K_REACH)
    near = ir.select(x.eq(0), math.inf, near + 1 / x if order else -near)
    near, far = (near * ir.exp(x), far) if is_scaled else (near, far * ir.exp(-x))
    return ir.select(x <= _K_REACH, near, far)


def _airy(x: Value) -> Value:
    """Away from zero, it is a Bessel function of order 1/3."""
    root, start = ir.sqrt(abs(x)), 2 / 3 * _AIRY_REACH**1.5
    z = abs(x) * root * (2 / 3)
    right = _decaying(1 / 3, z, start) * ir.exp(-z) * (1 / (math.pi * math.sqrt(3)))
    left = _oscillating(1 / 3, z, start, math.pi / 4) * (1 / math.sqrt(3))
    near = fitted(torch.special.airy_ai, x, -_AIRY_REACH, _AIRY_REACH)
    return ir.select(abs(x) <= _AIRY_REACH, near, ir.select(x > 0, right, left) * root)


for _order in (0, 1):
    elementwise(f"special_bessel_j{_order}", functools.partial(_j, _order))
    elementwise(f"special_bessel_y{_order}", functools.partial(_y, _order))
    elementwise(("i0", "special_i1")[_order], functools.partial(_i, _order, False))
    elementwise(f"special_modified_bessel_i{_order}", functools.partial(_i, _order, False))
    elementwise(f"special_i{_order}e", functools.partial(_i, _order, True))
    elementwise(f"special_modified_bessel_k{_order}", functools.partial(_k, _order, False))
    elementwise(f"special_scaled_modified_bessel_k{_order}", functools.partial(_k, _order, True))
elementwise("special_airy_ai", _airy)
elementwise(
    "special_spherical_bessel_j0",
    lambda x: ir.select(x.eq(0), 1, ir.select(abs(x).eq(math.inf), 0, ir.sin(x) / x)),
)
