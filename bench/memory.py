"""Allocators, and this process's memory as Linux counts it."""

import ctypes
import ctypes.util
import gc
from functools import cache
from pathlib import Path

LIBRARIES = {"tcmalloc": "tcmalloc_minimal", "jemalloc": "jemalloc"}
# What PyTorch's run_cpu launcher sets; and freed pages are kept, which saves faulting them in again.
JEMALLOC_SETTINGS = (
    "oversize_threshold:1,background_thread:true,metadata_thp:auto,dirty_decay_ms:-1,muzzy_decay_ms:-1"
)


@cache
def allocator_environment(allocator: str) -> dict[str, str] | None:
    """What makes a new process use that allocator; None if it is not installed."""
    if allocator == "system":
        return {}
    library = ctypes.util.find_library(LIBRARIES[allocator])
    return {"LD_PRELOAD": library, "MALLOC_CONF": JEMALLOC_SETTINGS} if library else None


def release_free_memory() -> None:
    """Hands back what the allocator holds unused, so that the resident size is what the process needs."""
    gc.collect()
    process = ctypes.CDLL(None)
    if hasattr(process, "MallocExtension_ReleaseFreeMemory"):
        process.MallocExtension_ReleaseFreeMemory()
    elif hasattr(process, "mallctl"):
        every_arena = b"arena.4096.purge"
        process.mallctl(every_arena, None, None, None, ctypes.c_size_t(0))
    elif hasattr(process, "malloc_trim"):
        process.malloc_trim(0)


def status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def peak_bytes() -> int:
    return status_bytes("VmHWM")


def peak_data_bytes() -> int:
    """The peak without mapped files, which are mostly the libraries' code."""
    return peak_bytes() - status_bytes("RssFile")


def reset_peak() -> None:
    release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")
