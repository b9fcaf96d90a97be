"""Polynomials that stand for smooth functions. Their coefficients are computed, to a dtype's precision."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import torch

from wick._ops import ir
from wick._ops.values import Value

# Takes and gives float64 tensors. Its values should be about 1, as the error is absolute.
Smooth = Callable[[torch.Tensor], torch.Tensor]

_NODES = 64
_NEGLIGIBLE = {torch.float32: 2.0**-26, torch.float64: 2.0**-50}


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = x.peer(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = ir.fma(total, x, coefficient)
    return total


def series(x: Value, coefficient: Callable[[int], float], reach: float) -> Value:
    """A power series, with the terms that matter where |x| is at most `reach`."""
    count = next(k for k in itertools.count(2) if abs(coefficient(k)) * reach**k < _NEGLIGIBLE[x.dtype])
    return polynomial(x, [coefficient(k) for k in range(count)])


@functools.cache
def _chebyshev_coefficients(function: Smooth, low: float, high: float) -> list[float]:
    orders = torch.arange(_NODES, dtype=torch.float64, device="cpu")
    values = function((high + low) / 2 + (high - low) / 2 * torch.cos((orders + 0.5) * (math.pi / _NODES)))
    # Whole turns come off first, as the rounding of a large angle would show in the last coefficients.
    angles = torch.outer(orders, 2 * orders + 1) % (4 * _NODES) * (math.pi / (2 * _NODES))
    coefficients = (torch.cos(angles) * values).mean(1) * 2
    coefficients[0] /= 2
    return coefficients.tolist()


def fitted(function: Smooth, x: Value, low: float, high: float) -> Value:
    """The function's Chebyshev series between two bounds, by Clenshaw's recurrence."""
    terms = _chebyshev_coefficients(function, low, high)
    is_small = [abs(term) < _NEGLIGIBLE[x.dtype] for term in terms]
    count = next(k for k in range(2, _NODES) if is_small[k] and is_small[k + 1])
    t = ir.fma(x, 2 / (high - low), -(high + low) / (high - low))
    twice, later, present = t + t, x.peer(0), x.peer(terms[count - 1])
    for term in reversed(terms[1 : count - 1]):
        later, present = present, ir.fma(twice, present, term - later)
    return ir.fma(t, present, terms[0] - later)
