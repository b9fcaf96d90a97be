"""Optimizers whose `step` takes `found_inf`, and does nothing where that is not zero.

They read the flag: a barrier makes no core wait here, and a skipped step then costs nothing.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla import _analysis

__all__ = ["SGD", "Adam", "AdamW"]


def _skipping(base: type[torch.optim.Optimizer]) -> Callable[..., Any]:
    # Optimizer wraps the `step` of each class that is instantiated, to run the hooks; they must run once.
    plain_step = base.step.__wrapped__ if hasattr(base.step, "hooked") else base.step  # type: ignore[attr-defined]

    def step(
        self: torch.optim.Optimizer,
        closure: Callable[[], Any] | None = None,
        found_inf: torch.Tensor | None = None,
    ) -> Any:
        if found_inf is not None and found_inf.dim() > 0:
            raise ValueError(f"found_inf must have no dimensions, but has the shape {tuple(found_inf.shape)}")
        with _analysis.caused_by(_analysis.OPTIMIZER):
            overflowed = found_inf is not None and bool(found_inf)
        if not overflowed:
            return plain_step(self, closure)
        with torch.enable_grad():
            return closure() if closure else None

    return step


class SGD(torch.optim.SGD):
    step = _skipping(torch.optim.SGD)


class Adam(torch.optim.Adam):
    step = _skipping(torch.optim.Adam)


class AdamW(torch.optim.AdamW):
    step = _skipping(torch.optim.AdamW)
