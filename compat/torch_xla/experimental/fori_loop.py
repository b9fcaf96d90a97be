"""Loops with tensors for bounds. They run in Python, as does PyTorch's own `while_loop` on the device."""

from collections.abc import Callable
from typing import Any

import torch


def fori_loop(
    lower: torch.Tensor, upper: torch.Tensor, body_fun: Callable[..., Any], *input_value: Any
) -> Any:
    """Applies `body_fun` `upper - lower` times. Returns the count that is left, then the values."""
    count = upper - lower
    if count < 0:
        raise ValueError(f"`upper` must not be below `lower`, but {int(upper)} is below {int(lower)}")
    for _ in range(int(count)):
        results = body_fun(*input_value)
        input_value = tuple(results) if isinstance(results, list | tuple) else (results,)
    return torch.zeros_like(count), *input_value
