"""Wick: a lazy-tensor device and `torch.compile` backend for CPU PyTorch, and a runtime for saved models.

Importing it changes nothing in PyTorch, and does not import it. `torch.compile(backend="wick")` needs no
import at all.
"""

import importlib
from typing import TYPE_CHECKING, Any

from wick import metrics

if TYPE_CHECKING:
    from wick._calibration import calibrate
    from wick._debug.explanation import explain
    from wick._debug.profiler import profile
    from wick._device import device, set_precision, sync
    from wick._export import export
    from wick._generate import generate
    from wick._gguf import load_gguf
    from wick._model import Model, load
    from wick._replay import replay

__all__ = [
    "Model",
    "calibrate",
    "device",
    "explain",
    "export",
    "generate",
    "load",
    "load_gguf",
    "metrics",
    "profile",
    "replay",
    "set_precision",
    "sync",
]

# Each module is imported when one of its names is first asked for, so that `load` works without PyTorch.
_HOMES = {
    "Model": "_model",
    "calibrate": "_calibration",
    "device": "_device",
    "explain": "_debug.explanation",
    "export": "_export",
    "generate": "_generate",
    "load": "_model",
    "load_gguf": "_gguf",
    "profile": "_debug.profiler",
    "replay": "_replay",
    "set_precision": "_device",
    "sync": "_device",
}


def __getattr__(name: str) -> Any:
    if name == "spmd":
        return importlib.import_module("wick.spmd")
    if name not in _HOMES:
        raise AttributeError(f"module 'wick' has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module(f"wick.{_HOMES[name]}"), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
