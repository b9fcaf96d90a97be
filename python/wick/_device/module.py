"""`torch.wick`: the functions that PyTorch looks for in a device's module, with `torch.cuda`'s meanings."""

import contextlib

import torch

from wick import _native
from wick._device import identity
from wick._torch_private import plain_dispatch

_Device = torch.device | str | int | None

_initialized = True  # checkpointing replays random numbers only on a device that says so


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return identity.index_count()


def current_device() -> int:
    return 0


def device(device: _Device) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def synchronize(device: _Device = None) -> None:
    _native.device_sync()


def empty_cache() -> None:
    """Returns the memory that Wick keeps for later tensors to the system. Pending ops keep their operands."""
    _native.pool_trim()


class Stream(torch.cpu.Stream):
    """The device has one, and nothing is ever under way on it: a barrier returns when its work is done."""

    def synchronize(self) -> None:
        pass


_STREAM = Stream()


def current_stream(device: _Device = None) -> Stream:
    return _STREAM


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def _is_in_bad_fork() -> bool:
    return False


def manual_seed(seed: int) -> None:
    _native.device_set_generator(seed, 0)


manual_seed_all = manual_seed


def get_rng_state(device: _Device = None) -> torch.Tensor:
    """The generator's seed and offset, as 16 bytes."""
    with plain_dispatch():  # a tracer would make a fake tensor
        return torch.tensor(_native.device_advance_generator(0), dtype=torch.int64, device="cpu").view(
            torch.uint8
        )


def set_rng_state(new_state: torch.Tensor, device: _Device = None) -> None:
    if not (
        isinstance(new_state, torch.Tensor) and new_state.dtype == torch.uint8 and new_state.shape == (16,)
    ):
        raise TypeError("the state must be the 16-byte tensor that get_rng_state gave")
    with plain_dispatch():
        _native.device_set_generator(*new_state.to("cpu", copy=True).view(torch.int64).tolist())
