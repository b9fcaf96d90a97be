"""The window functions of signal processing."""

import math
from collections.abc import Callable
from typing import Any

import torch

from wick._ops import ir
from wick._ops.dtypes import compute_dtype
from wick._ops.nesting import call
from wick._ops.probes import full_size
from wick._ops.registry import aten, lowers
from wick._ops.values import Number, Value, constant


def _window(name: str, overloads: tuple[str, ...], shape: Callable[..., Value]) -> None:
    """`shape` takes positions from 0 to 1, and the overload's numbers."""

    @lowers(name, f"{name}.periodic", *(f"{name}.{overload}" for overload in overloads), probe=full_size)
    def rule(*arguments: Any, result: torch.dtype) -> Value:
        length, *options = arguments
        if length <= 1:
            return constant(1, result, (length,))
        is_periodic = options[0] is not False  # one overload has its dtype there
        numbers = [option.fixed() for option in options if isinstance(option, Number)]
        return shape(ir.iota(length).to(compute_dtype(result)) / (length - 1 + is_periodic), *numbers)


def _hamming(position: Value, alpha: float = 0.54, beta: float = 0.46) -> Value:
    return alpha - beta * ir.cos(position * (2 * math.pi))


def _kaiser(position: Value, beta: float = 12) -> Value:
    radius = 2 * position - 1
    peak: Value = call(aten("i0"), position.peer(beta))
    raised: Value = call(aten("i0"), beta * ir.sqrt(1 - radius * radius))
    return raised / peak


_window("hann_window", (), lambda position: _hamming(position, 0.5, 0.5))
_window("hamming_window", ("periodic_alpha", "periodic_alpha_beta"), _hamming)
_window("blackman_window", (), lambda x: _hamming(x, 0.42, 0.5) + 0.08 * ir.cos(x * (4 * math.pi)))
_window("bartlett_window", (), lambda position: 2 * ir.minimum(position, 1 - position))
_window("kaiser_window", ("beta",), _kaiser)
