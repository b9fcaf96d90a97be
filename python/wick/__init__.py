"""Wick: a lazy-tensor device and `torch.compile` backend for CPU PyTorch.

Importing it changes nothing in PyTorch. `torch.compile(backend="wick")` needs no import at all.
"""

import importlib
from types import ModuleType

from wick import metrics
from wick._debug import environment  # noqa: F401  (gives the front ends their tools)
from wick._debug.explanation import explain
from wick._debug.profiler import profile
from wick._device import device, set_precision, sync

__all__ = ["device", "explain", "metrics", "profile", "set_precision", "sync"]


def __getattr__(name: str) -> ModuleType:
    """`wick.spmd` defines ops in PyTorch, so it is imported only when it is asked for."""
    if name == "spmd":
        return importlib.import_module("wick.spmd")
    raise AttributeError(f"module 'wick' has no attribute {name!r}")
