"""The devices of this process."""

import torch

from torch_xla import runtime


def device_count() -> int:
    return runtime.addressable_device_count()


def device(index: int | None = None) -> torch.device:
    if index is not None and not 0 <= index < device_count():
        raise IndexError(
            f"device index {index} is out of range: there are {device_count()}; CPU_NUM_DEVICES sets that"
        )
    return torch.device("xla", index or 0)


def devices() -> list[torch.device]:
    return [device(index) for index in range(device_count())]


def real_devices() -> list[str]:
    first = runtime.global_ordinal()
    return [f"CPU:{first + index}" for index in range(device_count())]
