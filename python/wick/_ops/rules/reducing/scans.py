"""Running sums, products and extremes."""

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.values import Value, node


def scan(op: str, x: Value, dim: int) -> Value:
    """One of the IR's scans, such as "cumsum", in the dtype to compute in."""
    lines = ir.at_least_1d(ir.distinct(x, [ir.axis(x, dim)]).widened())
    scanned = node(op, lines, attributes=(ir.axis(x, dim),))
    return ir.expand(scanned, x.shape) if x.rank else ir.reshape(scanned, ())


def _register_total(name: str, op: str) -> None:
    @lowers(name)
    def rule(x: Value, dim: int, *, result: torch.dtype) -> Value:
        return scan(op, x.to(result), dim)


def _register_extreme(name: str) -> None:
    @lowers(f"cum{name}")
    def rule(x: Value, dim: int) -> tuple[Value, Value]:
        return scan(f"cum{name}", x, dim), scan(f"cumarg{name}", x, dim)

    @lowers(f"_cum{name}_helper")
    def into(x: Value, values: Value, positions: Value, dim: int) -> None:
        """What the `out=` variant calls."""
        for target, result in zip((values, positions), rule(x, dim), strict=True):
            ir.write(target, result)


_register_total("cumsum", "cumsum")
_register_total("cumprod", "cumprod")
_register_total("logcumsumexp", "cumlogsumexp")
_register_total("_logcumsumexp", "cumlogsumexp")
_register_extreme("max")
_register_extreme("min")
