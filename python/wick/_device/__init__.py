"""The lazy device's Python side: what has to talk to PyTorch. src/trace holds its state.

`registration` makes the device known to PyTorch, `kernels` decides what each op does on it, `lowered_calls`
hands C those that have a rule, and `fallback` runs the others. The rest each serve one part of PyTorch.

From a model's third size on, a barrier cuts at repeated layers, so a new size compiles three small programs
and `executions` counts each layer. A training step is not cut so, since its saved activations would cross
every cut.
"""

from collections.abc import Iterable

import torch

from wick import _native
from wick._device.identity import is_device
from wick._device.instrumentation import count_recorded
from wick._device.lowered_calls import bound_compiled_call, delegate, join_backward_passes
from wick._device.precision import set_precision
from wick._device.registration import register

__all__ = [
    "bound_compiled_call",
    "count_recorded",
    "delegate",
    "device",
    "is_device",
    "join_backward_passes",
    "materialize",
    "register",
    "set_precision",
    "sync",
]


def device() -> torch.device:
    """The lazy device. The first call registers it with PyTorch, under the name "wick"."""
    return register("wick")


def sync() -> None:
    """Runs everything that is pending on the device, and raises the first error that it meets."""
    _native.device_sync()


def materialize(tensors: Iterable[object]) -> None:
    """Runs what the device tensors among these have pending, and nothing else."""
    _native.device_compute(tuple(tensors), False)
