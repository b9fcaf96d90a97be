"""The fused optimizer steps, and gradient unscaling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.rules.elementwise.arithmetic import interpolate
from wick._ops.values import Number, Value, need

_DOUBLE = torch.float64

# From a parameter, its gradient, its states and the op's options, to the new parameter and states.
Step = Callable[..., Sequence[Value | None]]


def _scalar(x: Value, dtype: torch.dtype) -> Value:
    return ir.reshape(x, ()).to(dtype)


def _decayed(grad: Value, parameter: Value, weight_decay: Value) -> Value:
    return ir.select(weight_decay.eq(0), grad, ir.fma(parameter, weight_decay.to(grad.dtype), grad))


def _sgd(
    parameter: Value,
    grad: Value,
    buffer: Value | None,
    weight_decay: Value,
    momentum: Value,
    rate: Value,
    dampening: Value,
    nesterov: bool,
    is_first_step: bool,
) -> tuple[Value, Value | None]:
    dtype, grad = grad.dtype, _decayed(grad, parameter, weight_decay)
    if buffer is not None:
        buffer = (
            grad if is_first_step else ir.fma(grad, (1 - dampening).to(dtype), buffer * momentum.to(dtype))
        )
        grad = ir.fma(buffer, momentum.to(dtype), grad) if nesterov else buffer
    return ir.fma(grad, -rate.to(dtype), parameter), buffer


def _adam(decouples_decay: bool) -> Step:
    def step(
        parameter: Value,
        grad: Value,
        average: Value,
        square: Value,
        largest_square: Value | None,
        count: Value,
        rate: Value,
        beta1: Value,
        beta2: Value,
        weight_decay: Value,
        eps: Value,
        amsgrad: bool,
    ) -> tuple[Value | None, ...]:
        dtype, count = grad.dtype, _scalar(count, _DOUBLE)
        if decouples_decay:
            parameter = parameter * (1 - rate * weight_decay).to(dtype)
        else:
            grad = _decayed(grad, parameter, weight_decay)
        average = interpolate(average, grad, (1 - beta1).to(dtype))
        square = ir.fma(grad * (1 - beta2).to(dtype), grad, square * beta2.to(dtype))
        largest_square = (
            ir.maximum(largest_square, square) if amsgrad and largest_square is not None else None
        )
        correction = ir.sqrt(1 - ir.power(beta2, count)).to(dtype)
        root = ir.sqrt(square if largest_square is None else largest_square)
        denominator = root / correction + eps.to(dtype)
        size = (rate / (1 - ir.power(beta1, count))).to(dtype)
        return parameter - size * average / denominator, average, square, largest_square, None

    return step


def _adagrad(
    parameter: Value,
    grad: Value,
    total: Value,
    count: Value,
    rate: Value,
    rate_decay: Value,
    weight_decay: Value,
    eps: Value,
) -> tuple[Value, Value, None]:
    dtype, grad = grad.dtype, _decayed(grad, parameter, weight_decay)
    size = (rate / (1 + (_scalar(count, _DOUBLE) - 1) * rate_decay)).to(dtype)
    total = ir.fma(grad, grad, total)
    return parameter - size * grad / (ir.sqrt(total) + eps.to(dtype)), total, None


def _option(option: Any) -> Any:
    if isinstance(option, Value):
        return _scalar(option, _DOUBLE)
    return option.to(_DOUBLE) if isinstance(option, Number) else option


def _stepped(step: Step, maximize_at: int, arguments: Sequence[Any]) -> list[list[Value]]:
    """The lists of tensors among the arguments, after the step. What it leaves alone keeps its identity."""
    lists = [list(each) for each in arguments if isinstance(each, list)]
    *options, grad_scale, found_inf = (_option(each) for each in arguments[len(lists) :])
    maximize = options.pop(maximize_at)
    need(all(len(each) in (0, len(lists[0])) for each in lists), "lists of one length")
    for position in range(len(lists[0])):
        parameter, grad, *states = (each[position].widened() if each else None for each in lists)
        assert grad is not None
        unscaled = None if grad_scale is None else grad / grad_scale.to(grad.dtype)
        grad = grad if unscaled is None else unscaled
        parameter, *states = step(parameter, -grad if maximize else grad, *states, *options)
        for values, new in zip(lists, (parameter, unscaled, *states), strict=True):
            if new is not None:
                old = values[position]
                new = new.to(old.dtype)
                values[position] = new if found_inf is None else ir.select(found_inf.eq(1), old, new)
    return lists


def _register(name: str, step: Step, maximize_at: int) -> None:
    """`maximize_at` is the place of `maximize` among the options that precede `grad_scale`."""

    @lowers(name, f"{name}.tensor_lr")
    def functional(*arguments: Any, eager: Sequence[Any]) -> list[list[Value]]:
        return _stepped(step, maximize_at, arguments)[: len(eager)]

    @lowers(f"{name}_", f"{name}_.tensor_lr")
    def in_place(*arguments: Any) -> None:
        for targets, values in zip(arguments, _stepped(step, maximize_at, arguments), strict=False):
            for target, new in zip(targets, values, strict=True):
                if new is not target:
                    ir.write(target, new)


_register("_fused_sgd", _sgd, maximize_at=-2)
_register("_fused_adam", _adam(decouples_decay=False), maximize_at=-1)
_register("_fused_adamw", _adam(decouples_decay=True), maximize_at=-1)
_register("_fused_adagrad", _adagrad, maximize_at=-1)


@lowers("_amp_foreach_non_finite_check_and_unscale_")
def check_and_unscale(grads: list[Value], found_inf: Value, inverse_scale: Value) -> None:
    found = found_inf
    for grad in (each for each in grads if each.count):
        x = grad.widened()
        is_finite = ir.reduce("amin", abs(x) < math.inf, range(x.rank))
        found = ir.select(ir.reshape(is_finite, ()), found, 1)
        ir.write(grad, x * _scalar(inverse_scale, x.dtype))
    ir.write(found_inf, found)
