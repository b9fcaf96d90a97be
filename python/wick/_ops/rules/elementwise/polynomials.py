"""Orthogonal polynomials. Each element may have a degree of its own."""

import math

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.values import Number, Value, node

# In the order of wk_polynomial_family.
_FAMILIES = (
    *(f"chebyshev_polynomial_{kind}" for kind in "tuvw"),
    *("hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"),
)
# Beyond these degrees, eager takes every Hermite polynomial to overflow.
_LAST_HERMITE = {torch.float32: 128, torch.float64: 512}


def _register(name: str, family: int) -> None:
    @lowers(*(f"special_{name}{overload}" for overload in ("", ".x_scalar", ".n_scalar")))
    def rule(x: Value | Number, degree: Value | Number, *, result: torch.dtype) -> Value:
        x, degree = ir.promote(x, result), ir.promote(degree, result)
        y = node("orthogonal", 2 * x - 1 if "shifted" in name else x, degree, x.peer(family))
        if "hermite" in name:
            return ir.select((degree >= _LAST_HERMITE[x.dtype] + 1) & (degree < 2.0**63), math.nan, y)
        return y


for _family, _name in enumerate(_FAMILIES):
    _register(_name, _family)
    if "chebyshev" in _name:
        _register(f"shifted_{_name}", _family)
