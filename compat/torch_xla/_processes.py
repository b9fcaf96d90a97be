"""Starting one process for each replica, and how those find one another."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from torch_xla import runtime
from wick.spmd import _devices

# Set in the processes that `spawn` starts: the file through which they meet.
_STORE_VARIABLE = "_WICK_XLA_STORE"

_store: dist.Store | None = None


def launch(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    """Runs `fn(index, *args)` once for each device: in a process of its own if there are several."""
    spawn(fn, args, nprocs=1 if debug_single_process else None, start_method=start_method)


def spawn(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> Any:
    """As `launch`, on `nprocs` devices. Without `join` it returns PyTorch's `ProcessContext`."""
    if nprocs is not None and nprocs < 1:
        raise ValueError(f"nprocs must be None, for all devices, or at least 1, not {nprocs}")
    count = nprocs or runtime.addressable_device_count()
    if runtime.process_count() > 1 or (count == 1 and join):  # a launcher has started the processes
        fn(runtime.local_ordinal(), *args)
        return None
    return start_replicas(fn, args, count, join, daemon, start_method)


def start_replicas(
    fn: Callable[..., object],
    args: Sequence[Any],
    count: int,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> Any:
    """If one of the processes fails, the others are ended, and its error is raised here."""
    folder = tempfile.mkdtemp(prefix="torch_xla-")
    threads = max(1, torch.get_num_threads() // count)
    context: Any = torch.multiprocessing.start_processes(
        _run_replica,
        (count, threads, os.path.join(folder, "store"), fn, tuple(args)),
        nprocs=count,
        join=False,
        daemon=daemon,
        start_method=start_method,
    )
    if not join:
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return context
    try:
        while not context.join():
            pass
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return None


def _run_replica(
    index: int, count: int, threads: int, store: str, fn: Callable[..., object], args: tuple[Any, ...]
) -> None:
    global _store
    _store = None
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(index)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)))
    os.environ[_STORE_VARIABLE] = store
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(threads)
    fn(index, *args)


def timeout() -> timedelta:
    """How long a replica waits for the others: as long as a device of `wick.spmd` does."""
    return _devices._timeout()


def store(timeout: timedelta) -> dist.Store:
    """The key-value store that all processes of the job share."""
    global _store
    if _store is None:
        if runtime.process_count() == 1:
            _store = dist.HashStore()
        elif _STORE_VARIABLE in os.environ:
            _store = dist.FileStore(os.environ[_STORE_VARIABLE], -1)
        else:
            shared, _, _ = next(dist.rendezvous("env://", timeout=timeout))
            # torchrun's store outlives the processes that it restarts.
            _store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", shared)
        _store.set_timeout(timeout)
    return _store
