"""Which devices there are: groups of this process's cores, or else one for each process of a job."""

import atexit
import math
import os
import threading
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from wick import _device, _native
from wick import _torch_private as private

_DEFAULT_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class _Setup:
    count: int
    rank: int = 0
    peers: Any = None  # a _peers.Peers, if there are other processes


_setup: _Setup | None = None
_lock = threading.Lock()


def _has_default_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _process_count() -> int:
    if _has_default_group():
        return dist.get_world_size()
    text = os.environ.get("WORLD_SIZE", "1") if "RANK" in os.environ else "1"
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"WORLD_SIZE must be a positive number, not {text!r}")
    return int(text)


def device_count() -> int:
    """How many devices there are: the processes of a job, or else WICK_NUM_DEVICES, or else one."""
    if _setup:
        return _setup.count
    return _process_count() if _process_count() > 1 else _native.spmd_requested_devices()


def describe() -> str:
    count = device_count()
    if _setup.peers if _setup else _process_count() > 1:
        return f"there are {count} devices, one for each process, with the ids 0 to {count - 1}"
    there = (
        "there is only device 0"
        if count == 1
        else f"there are {count} devices, with the ids 0 to {count - 1}"
    )
    return f"{there}; set WICK_NUM_DEVICES before the first mesh is made to change that"


def local_devices() -> range:
    setup = start()
    return range(setup.rank, setup.rank + 1) if setup.peers else range(setup.count)


def start() -> _Setup:
    """Fixes the devices for good. Among processes, the first call waits for all of them."""
    with _lock:
        return _setup or (configure(device_count()) if _process_count() == 1 else _connect())


def configure(count: int, rank: int = 0, peers: Any = None) -> _Setup:
    """Tests and projections may call this again, once no sharded tensor or compiled function is left."""
    global _setup
    _native.spmd_take_last_program()
    _native.spmd_configure(count, rank, peers)
    _device.join_backward_passes(count > 1)
    _setup = _Setup(count, rank, peers)
    return _setup


def _timeout() -> timedelta:
    text = os.environ.get("WICK_TIMEOUT")
    if not text:
        return (private.default_group_timeout() if _has_default_group() else None) or _DEFAULT_TIMEOUT
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0.001 <= seconds <= 1e9:
        raise ValueError(f"WICK_TIMEOUT must be a positive number of seconds, not {text!r}")
    return timedelta(seconds=seconds)


def _connect() -> _Setup:
    """Wick's messages get connections of their own, so that they never meet the user's collectives."""
    from wick.spmd._peers import Peers

    timeout = _timeout()
    if not _has_default_group():
        dist.init_process_group("gloo", timeout=timeout)
        atexit.register(_leave, os.getpid())
    assert dist.group.WORLD is not None
    rank, count = dist.get_rank(), dist.get_world_size()
    return configure(count, rank, Peers(dist.group.WORLD.get_group_store(), rank, count, timeout))


def _leave(owner: int) -> None:
    if os.getpid() == owner and _has_default_group():
        dist.destroy_process_group()


def is_shared() -> bool:
    """Whether other processes hold devices."""
    return start().peers is not None


def agree(action: str) -> None:
    if peers := start().peers:
        peers.agree(action)
