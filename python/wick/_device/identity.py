"""The device's name, which is chosen once, when it is registered."""

import torch

_device: torch.device | None = None


def current() -> torch.device | None:
    return _device


def adopt_name(name: str) -> torch.device:
    global _device
    _device = torch.device(name, 0)
    return _device


def is_device(device: torch.device) -> bool:
    return _device is not None and device.type == _device.type


def check_index(device: torch.device) -> None:
    if device.index not in (None, 0):
        raise RuntimeError(f"invalid device {device}: there is only {_device}")
