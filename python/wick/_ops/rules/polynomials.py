"""Orthogonal polynomials of one degree, by their recurrences. A tensor of degrees is left to PyTorch."""

from collections.abc import Callable

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.values import Number, Value, constant, need

# The polynomial of degree k + 1, from x, k, and those of degrees k and k - 1.
Step = Callable[[Value, int, Value, Value], Value]

# The recurrence is unrolled. Beyond this degree, eager also has special cases for overflow.
_HIGHEST_DEGREE = 32


def _family(name: str, linear: Callable[[Value], Value], step: Step, shifted: bool = False) -> None:
    @lowers(f"special_{name}.n_scalar")
    def rule(x: Value, degree: Number, *, result: torch.dtype) -> Value:
        need(abs(degree.fixed()) <= _HIGHEST_DEGREE, "a low degree")
        last = int(degree.fixed())
        if last <= 0:
            return constant(last == 0, result, x.shape)
        # In float32, the rounding errors would grow with the square of the degree.
        x = ir.promote(x, result).to(torch.float64)
        x = 2 * x - 1 if shifted else x
        previous, present = x.peer(1), linear(x)
        for k in range(1, last):
            previous, present = present, step(x, k, present, previous)
        return present


def _chebyshev(x: Value, k: int, present: Value, previous: Value) -> Value:
    return 2 * x * present - previous


_CHEBYSHEV_KINDS: dict[str, Callable[[Value], Value]] = {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}
for _kind, _linear in _CHEBYSHEV_KINDS.items():
    _family(f"chebyshev_polynomial_{_kind}", _linear, _chebyshev)
    _family(f"shifted_chebyshev_polynomial_{_kind}", _linear, _chebyshev, shifted=True)

_family("hermite_polynomial_h", lambda x: 2 * x, lambda x, k, p, q: 2 * x * p - 2 * k * q)
_family("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * p - k * q)
_family("laguerre_polynomial_l", lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1))
_family("legendre_polynomial_p", lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1))
