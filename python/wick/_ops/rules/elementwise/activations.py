"""Activations and their gradients. Each forward is a single primitive where one exists, so that it fuses."""

import math
from collections.abc import Callable
from typing import Any

import torch

from wick._ops import ir
from wick._ops.dtypes import compute_dtype
from wick._ops.probes import full_size
from wick._ops.registry import lowers
from wick._ops.rules.elementwise.arithmetic import dtype_range
from wick._ops.rules.elementwise.unary import elementwise, primitive
from wick._ops.values import Number, Value, constant, node


def promoted(*names: str) -> Callable[[Callable[..., Value]], None]:
    """Registers an element-wise rule that gets its tensors in the dtype to compute in."""

    def register(formula: Callable[..., Value]) -> None:
        @lowers(*names)
        def rule(*arguments: Any, result: torch.dtype) -> Value:
            return formula(*(ir.promote(x, result) if isinstance(x, Value) else x for x in arguments))

    return register


elementwise("relu", lambda x: ir.clamp(x, 0, dtype_range(x.dtype)[1]))
elementwise("silu", primitive("silu"))
elementwise("hardswish", primitive("hardswish"))
elementwise("hardsigmoid", lambda x: ir.clamp(x + 3, 0, 6) / 6)
elementwise("mish", lambda x: x * ir.tanh(ir.log1p(ir.exp(x))))


@lowers("threshold")
def threshold(x: Value, limit: Number, value: Number) -> Value:
    limit_dtype = compute_dtype(x.dtype) if x.is_float else x.dtype
    return ir.select(x.widened() <= limit.checked(limit_dtype).widened(), value, x)


@promoted("threshold_backward")
def threshold_backward(grad: Value, x: Value, limit: Number) -> Value:
    return ir.select(x <= (0 if limit.equals(0) else limit), 0, grad)


@promoted("hardtanh_backward")
def hardtanh_backward(grad: Value, x: Value, low: Number, high: Number) -> Value:
    return ir.select((x <= low) | (x >= high), 0, grad)


@promoted("hardshrink_backward", "softshrink_backward")
def shrink_backward(grad: Value, x: Value, limit: Number) -> Value:
    return ir.select(abs(x) <= limit, 0, grad)


@promoted("leaky_relu")
def leaky_relu(x: Value, slope: Number) -> Value:
    return ir.select(x > 0, x, x * slope)


@promoted("leaky_relu_backward")
def leaky_relu_backward(grad: Value, x: Value, slope: Number, from_result: bool) -> Value:
    return ir.select(x > 0, grad, grad * (slope.within(0, math.inf) if from_result else slope))


@promoted("_prelu_kernel")
def prelu(x: Value, slope: Value) -> Value:
    return ir.select(x > 0, x, x * slope)


@lowers("_prelu_kernel_backward")
def prelu_backward(grad: Value, x: Value, slope: Value) -> tuple[Value, Value]:
    grad, x, slope = grad.widened(), x.widened(), slope.widened()
    return ir.select(x > 0, grad, grad * slope), ir.select(x > 0, 0, grad * x)


@promoted("elu")
def elu(x: Value, alpha: Number, scale: Number, input_scale: Number) -> Value:
    return ir.select(x < 0, ir.expm1(x * input_scale) * (x.peer(alpha) * scale), x * scale)


@promoted("elu_backward")
def elu_backward(
    grad: Value, alpha: Number, scale: Number, input_scale: Number, from_result: bool, x: Value
) -> Value:
    floor = x.peer(alpha.within(0, math.inf) if from_result else alpha) * scale
    slope = x + floor if from_result else floor * ir.exp(x * input_scale)
    return ir.select(x <= 0, grad * input_scale * slope, grad * scale)


@promoted("celu")
def celu(x: Value, alpha: Number) -> Value:
    inverse = 1 / alpha.within(math.ulp(0), math.inf).to(torch.float64)
    return ir.select(x < 0, ir.expm1(x * inverse.to(x.dtype)) * alpha, x)


@promoted("gelu")
def gelu(x: Value, approximate: str) -> Value:
    return node("gelu_tanh" if approximate == "tanh" else "gelu", x)


# A minimax fit in t = 1 / (1 + rate * |x|), from t to its sixth power. The tail's error is below 2e-8.
_TAIL_RATE = 0.28
_TAIL_TERMS = (0.115875427, 0.0715391448, 0.258853713, -0.224570109, 0.382250842, -0.103948999)


@promoted("gelu_backward")
def gelu_backward(grad: Value, x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        beta, kappa = math.sqrt(2 / math.pi), 0.044715
        curve = ir.tanh(beta * (x + kappa * (x * x * x)))
        slope = (1 - curve * curve) * (beta * (1 + 3 * kappa * (x * x)))
        return grad * (0.5 * (1 + curve) + 0.5 * x * slope)
    bell, peak = ir.exp(x * x * -0.5), 1 / math.sqrt(2 * math.pi)
    if x.dtype == torch.float64:
        return grad * (0.5 * (1 + ir.erf(x * math.sqrt(0.5))) + x * (bell * peak))
    # The distribution's tail is the bell curve times a polynomial, so one exponential serves both terms.
    distance = abs(x)
    t = 1 / ir.fma(distance, _TAIL_RATE, 1)
    tail = ir.fma(t, _TAIL_TERMS[-1], _TAIL_TERMS[-2])
    for term in reversed(_TAIL_TERMS[:-2]):
        tail = ir.fma(tail, t, term)
    below_zero = bell * ir.fma(tail, t, distance * -peak)
    return grad * ir.select(x < 0, below_zero, ir.select(x.eq(0), 0.5, 1 - below_zero))


@promoted("silu_backward")
def silu_backward(grad: Value, x: Value) -> Value:
    gate = ir.sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@promoted("mish_backward")
def mish_backward(grad: Value, x: Value) -> Value:
    gate = ir.tanh(ir.log1p(ir.exp(x)))
    return grad * (gate + x * ir.sigmoid(x) * (1 - gate * gate))


@promoted("hardswish_backward")
def hardswish_backward(grad: Value, x: Value) -> Value:
    return ir.select(x <= -3, 0, ir.select(x >= 3, grad, grad * (x / 3 + 0.5)))


@promoted("hardsigmoid_backward")
def hardsigmoid_backward(grad: Value, x: Value) -> Value:
    return ir.select((x > -3) & (x < 3), grad * constant(1 / 6, torch.float32).to(x.dtype), 0)


@promoted("sigmoid_backward")
def sigmoid_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - y) * y


@promoted("tanh_backward")
def tanh_backward(grad: Value, y: Value) -> Value:
    return grad * ir.fma(-y, y, 1)


@promoted("softplus")
def softplus(x: Value, beta: Number, limit: Number) -> Value:
    return ir.select(x * beta > limit, x, ir.log1p(ir.exp(x * beta)) / beta)


@promoted("softplus_backward")
def softplus_backward(grad: Value, x: Value, beta: Number, limit: Number) -> Value:
    growth = ir.exp(x * beta)
    return ir.select(x * beta > limit, grad, grad * growth / (growth + 1))


@lowers("log_sigmoid_forward")
def log_sigmoid(x: Value) -> tuple[Value, Value]:
    x = x.widened()
    decay = ir.exp(-abs(x))
    return ir.minimum(x, 0) - ir.log1p(decay), decay


@lowers("log_sigmoid_backward")
def log_sigmoid_backward(grad: Value, x: Value) -> Value:
    x = x.widened()
    decay = ir.exp(-abs(x))
    share = decay / (1 + decay)
    return grad.widened() * ir.select(x < 0, 1 - share, share)


def _halves(x: Value, dim: int) -> tuple[Value, Value]:
    size = x.shape[dim] // 2
    return ir.narrow(x, dim, 0, size).widened(), ir.narrow(x, dim, size, size).widened()


@lowers("glu", probe=full_size)
def glu(x: Value, dim: int) -> Value:
    signal, gate = _halves(x, dim)
    return signal * ir.sigmoid(gate)


@lowers("glu_backward", probe=full_size)
def glu_backward(grad: Value, x: Value, dim: int) -> Value:
    signal, gate = _halves(x, dim)
    gate, grad = ir.sigmoid(gate), grad.widened()
    return ir.concatenate([gate * grad, (1 - gate) * gate * signal * grad], dim)
