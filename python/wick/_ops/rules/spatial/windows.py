"""Windows that are tables of taps along one dimension, as pooling, resizing and grid sampling use them.

Taps and weights are [taps, windows], or [batch, taps, windows] if each item has its own. A tap outside the
dimension is skipped.
"""

import torch

from wick._ops import ir
from wick._ops.values import Value, node


def _table(entries: Value) -> Value:
    return entries if entries.rank == 3 else ir.unsqueeze(entries, 0)


def _apply(op: str, x: Value, taps: Value, weights: Value | None, *attributes: int) -> Value:
    x, taps = x.widened() if x.is_float else x.to(torch.int64), _table(taps.to(torch.int32))
    rest = [] if weights is None else [ir.expand(weights.to(x.dtype), taps.shape)]
    return node(op, x, taps, *rest, attributes=attributes)


def resample(x: Value, dim: int, taps: Value, weights: Value) -> Value:
    """Each window's weighted sum."""
    return _apply("resample", x, taps, weights, dim)


def spread(grad: Value, dim: int, taps: Value, weights: Value, size: int) -> Value:
    """The gradient of `resample` from a dimension of that size."""
    return _apply("spread", grad, taps, weights, dim, size)


def largest(x: Value, dim: int, taps: Value) -> tuple[Value, Value]:
    """Each window's maximum and its int32 position: the first of equals, or the last NaN."""
    return _apply("window_max", x, taps, None, dim), _apply("window_argmax", x, taps, None, dim)
