"""The IR's primitives on complex values, in terms of their parts. With these, a rule for real tensors that
only moves elements and does arithmetic serves complex ones too."""

import math
from collections.abc import Callable, Sequence

from wick._ops import ir
from wick._ops.values import COMPLEX_PRIMITIVES, Value, joined, need, node

Parts = tuple[Value, Value]


def on_each_part(function: Callable[..., Value], *operands: Value) -> Value:
    """For a function that is linear in its complex operands."""
    pairs = [x.parts() if x.dtype.is_complex else (x, x) for x in operands]
    return joined(*(function(*parts) for parts in zip(*pairs, strict=True)))


def _linear(op: str) -> None:
    def primitive(*operands: Value, attributes: Sequence[int]) -> Value:
        need(op != "scatter" or attributes[0] in (0, 1), "complex numbers to be written or added")
        return on_each_part(lambda *parts: node(op, *parts, attributes=attributes), *operands)

    COMPLEX_PRIMITIVES[op] = primitive


for _op in ("view", "update", "gather", "scatter", "select", "neg", "add", "sub", "sum", "cumsum"):
    _linear(_op)


def _define(op: str, formula: Callable[..., Parts | Value]) -> None:
    """The formula takes the real and the imaginary part of each operand."""

    def primitive(*operands: Value, attributes: Sequence[int]) -> Value:
        result = formula(*(part for x in operands for part in x.parts()))
        return joined(*result) if isinstance(result, tuple) else result

    COMPLEX_PRIMITIVES[op] = primitive


def _product(times: Callable[[Value, Value], Value]) -> Callable[..., Parts]:
    return lambda a, b, c, d: (times(a, c) - times(b, d), times(a, d) + times(b, c))


def _quotient(a: Value, b: Value, c: Value, d: Value) -> Parts:
    """Smith's method, which squares nothing that could overflow."""
    is_flat, is_zero = abs(c) >= abs(d), c.eq(0) & d.eq(0)
    large, small = ir.select(is_flat, c, d), ir.select(is_flat, d, c)
    ratio = ir.select(is_zero, 0, small / large)
    scale = 1 / ir.select(is_zero, 0, large + small * ratio)
    real = ir.select(is_flat, a + b * ratio, a * ratio + b)
    return real * scale, ir.select(is_flat, b - a * ratio, b * ratio - a) * scale


def _scaled(factor: Value, size: Value) -> Value:
    """A zero stays one, however large the size."""
    return ir.select(factor.eq(0), factor, factor * size)


def _exp(a: Value, b: Value) -> Parts:
    size = ir.exp(a)
    return _scaled(size, ir.cos(b)), ir.select(b.eq(0), b, _scaled(size, ir.sin(b)))


def _sqrt(a: Value, b: Value) -> Parts:
    large = ir.select(abs(b).eq(math.inf), math.inf, ir.sqrt(abs(a) / 2 + ir.hypot(a / 2, b / 2)))
    small = ir.select(abs(b).eq(math.inf) | b.eq(0), abs(b), abs(b) / (2 * large))
    return ir.select(a < 0, small, large), node("copysign", ir.select(a < 0, large, small), b)


_define("mul", _product(Value.__mul__))
_define("matmul", _product(lambda x, y: node("matmul" if x.dtype.itemsize == 4 else "wide_matmul", x, y)))
COMPLEX_PRIMITIVES["wide_matmul"] = COMPLEX_PRIMITIVES["matmul"]
_define("div", _quotient)
_define("exp", _exp)
_define("log", lambda a, b: (ir.log(ir.hypot(a, b)), node("atan2", b, a)))
_define("sqrt", _sqrt)
_define("abs", ir.hypot)
_define("eq", lambda a, b, c, d: a.eq(c) & b.eq(d))
_define("ne", lambda a, b, c, d: a.ne(c) | b.ne(d))
