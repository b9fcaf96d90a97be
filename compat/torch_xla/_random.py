"""The device's generator, whose whole state is one integer here.

Philox has a key and a position. This layer fixes the key, and maps integers one to one onto positions, so
reading the state changes nothing and any process can resume from it.
"""

import contextlib
import operator
import time
from collections.abc import Iterator

import torch

from wick import _native
from wick._device import instrumentation, module

_KEY = 0x5851F42D4C957F2D
_DEFAULT_SEED = 101  # PyTorch/XLA's
_BLOCK = 4  # positions are multiples of this
_STATES = 2**60
_SPREAD = 0x9E3779B97F4A7C15 % _STATES  # odd, and puts neighbouring seeds far apart
_GATHER = pow(_SPREAD, -1, _STATES)


def take_over_seeding() -> None:
    """Has `torch.manual_seed` set a state of this form. Replicas that were given no seed all start alike."""
    vars(module).update(manual_seed=manual_seed, manual_seed_all=manual_seed)
    seed = torch.initial_seed()
    manual_seed(seed if seed < 2**32 else _DEFAULT_SEED)  # unless it was given one, PyTorch draws 64 bits
    instrumentation.clear_metrics()


def manual_seed(seed: int, device: object = None) -> None:
    """Seeds the device's generator, which all devices of a process share."""
    start = time.perf_counter_ns()
    _native.device_set_generator(_KEY, operator.index(seed) * _SPREAD % _STATES * _BLOCK)
    instrumentation.sample("TransferToDeviceTime", time.perf_counter_ns() - start)


def get_rng_state(device: object = None) -> int:
    """The seed that continues the random numbers from here."""
    _, position = _native.device_advance_generator(0)
    return position // _BLOCK * _GATHER % _STATES


@contextlib.contextmanager
def fork_rng(device: object = None, enabled: bool = True) -> Iterator[None]:
    state = get_rng_state()
    try:
        yield
    finally:
        if enabled:
            manual_seed(state)
