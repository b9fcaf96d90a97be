"""One process for each replica."""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla._processes import spawn

__all__ = ["MpModelWrapper", "MpSerialExecutor", "spawn"]


class MpSerialExecutor:
    """Made before `spawn` and handed to the replicas, it lets one of them at a time run a function."""

    def __init__(self) -> None:
        self._lock = torch.multiprocessing.get_context("spawn").Lock()

    def run(self, fn: Callable[[], Any]) -> Any:
        with self._lock:
            return fn()


class MpModelWrapper:
    """A model that forked replicas share until each moves it to its device, one at a time."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._in_turn = MpSerialExecutor()

    def to(self, device: torch.device | str) -> torch.nn.Module:
        self._in_turn.run(lambda: self._model.to(device))
        return self._model
