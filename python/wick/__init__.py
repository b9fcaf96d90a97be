"""Wick: a lazy-tensor device and `torch.compile` backend for CPU PyTorch.

Importing it changes nothing in PyTorch. `torch.compile(backend="wick")` needs no import at all.
"""

from wick import metrics
from wick._device import device, sync

__all__ = ["device", "metrics", "sync"]
