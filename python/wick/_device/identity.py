"""The device's name, which is chosen once, when it is registered, and the indices that go with it.

An index is only a label on tensors: all indices share one trace and all the cores.
"""

from collections.abc import Callable

import torch

_device: torch.device | None = None
_count: Callable[[], int] | None = None


def current() -> torch.device | None:
    return _device


def adopt_name(name: str) -> torch.device:
    global _device
    _device = torch.device(name, 0)
    return _device


def count_indices_with(count: Callable[[], int]) -> None:
    global _count
    _count = count


def index_count() -> int:
    return _count() if _count else 1


def is_device(device: torch.device) -> bool:
    return _device is not None and device.type == _device.type


def exists(device: torch.device) -> bool:
    return is_device(device) and (not device.index or device.index < index_count())


def index_of(device: torch.device) -> int:
    """The index of one of the device's names, or an error if there is no such index."""
    if not exists(device):
        last = index_count() - 1
        known = f"there are only {_device} to {device.type}:{last}" if last else f"there is only {_device}"
        raise RuntimeError(f"invalid device {device}: {known}")
    return device.index or 0
