"""Functions of a number's sign, exponent and digits."""

import math

import torch

from wick._ops import ir
from wick._ops.nesting import call
from wick._ops.registry import aten, lowers
from wick._ops.rules.elementwise.arithmetic import binary
from wick._ops.rules.elementwise.unary import elementwise, primitive
from wick._ops.values import Number, Value, constant, need, node

binary(("copysign.Tensor", "copysign.Scalar"), primitive("copysign"))
binary(("gcd",), primitive("gcd"))
binary(("lcm",), lambda x, y: abs(x / node("gcd", x, y) * y))
elementwise("angle", lambda x: ir.select(ir.is_nan(x), x, ir.select(x < 0, x.peer(math.pi), 0)))


@lowers("signbit")
def signbit(x: Value) -> Value:
    x = x.widened()
    return (node("copysign", x.peer(1), x) if x.is_float else x) < 0


@lowers("nextafter")
def nextafter(x: Value, towards: Value, *, result: torch.dtype) -> Value:
    need(result.itemsize >= 4, "full precision")
    return node("nextafter", x.to(result), towards.to(result))


@lowers("frexp.Tensor")
def frexp(x: Value) -> tuple[Value, Value]:
    return node("mantissa", x.widened()), node("exponent", x.widened())


@lowers("ldexp.Tensor")
def ldexp(x: Value, exponent: Value, *, result: torch.dtype) -> Value:
    if exponent.is_float:
        need(x.dtype == exponent.dtype, "one dtype")
        return x.widened() * ir.promote(ir.power(x.widened().peer(2), exponent.widened()), result)
    need(x.is_float and result != torch.float64, "a wider dtype, in which the power is exact")
    limited = ir.clamp(exponent.to(torch.float64), -400, 400)
    return x.to(torch.float64) * ir.power(limited.peer(2), limited)


@lowers("round.decimals")
def round_to_decimals(x: Value, decimals: int) -> Value:
    need(x.is_float and abs(decimals) < 38, "floats, and a power of ten that float32 holds")
    x = x.widened()
    scale = constant(10.0 ** abs(decimals), x.dtype)
    return node("round", x / scale) * scale if decimals < 0 else node("round", x * scale) / scale


def _shift_in_place(name: str, shift: str) -> None:
    @lowers(f"{name}.Tensor", f"{name}.Scalar", probe=None)
    def rule(x: Value, count: Value | Number) -> Value:
        call(aten(f"{shift}.Tensor" if isinstance(count, Value) else f"{shift}.Tensor_Scalar"), x, count)
        return x


_shift_in_place("__ilshift__", "bitwise_left_shift_")
_shift_in_place("__irshift__", "bitwise_right_shift_")
