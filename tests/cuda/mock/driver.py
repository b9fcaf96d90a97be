"""The mock driver's library, and its `mock_*` functions. Importing this loads nothing, not even PyTorch."""

import ctypes
import functools
import os
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[3]
HostFunction = ctypes.CFUNCTYPE(None, c_void_p)


class Counts(NamedTuple):
    """What has happened in this process. Subtract an earlier `counts()` from a later one."""

    modules: int = 0  # loaded
    unloads: int = 0
    kernels: int = 0  # in the loaded modules
    launches: int = 0  # of PTX kernels, captured ones too; a graph's replay adds none
    graph_launches: int = 0
    synchronizations: int = 0  # waits of the host for a stream, an event or a device; PyTorch's too
    allocations: int = 0  # made, less freed
    calls: int = 0  # of the driver's API, which `failing_call` can make fail

    def __sub__(self, earlier):
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


class _Statistics(ctypes.Structure):
    _fields_ = [*((name, c_int64) for name in Counts._fields), ("last_stream", c_uint64)]


@functools.cache
def library():
    """Loads the mock, where `dlopen("libcuda.so.1")` finds it. MOCK_CUDA_BUILD can name the build folder."""
    path = Path(os.environ.get("MOCK_CUDA_BUILD", ROOT / "build/release"), "mock_cuda/libcuda.so.1")
    loaded = ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
    for function, result, arguments in [
        (loaded.mock_counts, POINTER(_Statistics), []),
        (loaded.mock_last_failure, c_char_p, []),
        (loaded.mock_fail_call, None, [c_int64]),
        (loaded.mock_seed, None, [c_uint64]),
        (loaded.mock_assert, None, [c_int, c_char_p]),
        (loaded.mock_host_address, c_void_p, [c_uint64, c_size_t]),
        (loaded.mock_catch_up, c_int, [c_int, c_void_p]),
        (loaded.mock_capture_call, c_int, [c_void_p, HostFunction, c_void_p]),
        (loaded.mock_spy_on_launch, None, [c_void_p, c_size_t]),
    ]:
        function.restype, function.argtypes = result, arguments
    return loaded


def counts():
    statistics = library().mock_counts().contents
    return Counts(*(getattr(statistics, name) for name in Counts._fields))


def last_stream():
    """The stream of the last launch of a kernel or a graph, as `torch.cuda.Stream.cuda_stream` gives it."""
    return library().mock_counts().contents.last_stream


def last_failure():
    return library().mock_last_failure().decode(errors="replace")


def seed(value):
    """Chooses the order in which the blocks and threads of later launches run."""
    library().mock_seed(value)


def recover():
    """Runs all queued work. Returns the sticky error that either device has, or 0, and clears it."""
    return library().mock_recover()


@contextmanager
def failing_call(nth):
    """The nth driver call, from 1, runs out of memory. Yields a function that tells whether it has been made.

    PyTorch's calls through the runtime do not count, nor do those that free, unload, destroy or pop.
    """
    first = counts().calls
    library().mock_fail_call(nth)
    try:
        yield lambda: counts().calls - first >= nth
    finally:
        library().mock_fail_call(0)
