"""Mixed precision on the device."""

from typing import Any

import torch

from torch_xla import _analysis

__all__ = ["GradScaler", "autocast"]


class autocast(torch.autocast):
    """`torch.autocast` for a device, by default in bfloat16."""

    def __init__(
        self,
        device: torch.device | str,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        cache_enabled: bool = True,
    ) -> None:
        super().__init__(torch.device(device).type, dtype or torch.bfloat16, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """PyTorch's, for the device. It skips a step that overflowed, whatever `use_zero_grad` says."""

    def __init__(self, *args: Any, use_zero_grad: bool = False, **kwargs: Any) -> None:
        super().__init__("xla", *args, **kwargs)

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        with _analysis.caused_by(_analysis.OPTIMIZER):  # it reads whether a gradient overflowed
            return super().step(optimizer, *args, **kwargs)
