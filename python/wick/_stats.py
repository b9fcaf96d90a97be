"""What the Python side records for `wick.metrics`. The C side keeps its own counters."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from wick import _native

_lock = threading.Lock()
_fallbacks: Counter[str] = Counter()
_fallback_ns: Counter[str] = Counter()
_counters = {"random_draws": 0, "cuda_graph_replays": 0}
_compile_ns = 0
_this_thread = threading.local()


def count_fallback(name: str) -> None:
    """Notes one run through PyTorch of the op called `name`, such as "aten::sort.stable"."""
    if not getattr(_this_thread, "is_capturing", False):
        with _lock:
            _fallbacks[name] += 1


@contextmanager
def not_counting_fallbacks() -> Iterator[None]:
    """For the capture of a CUDA graph, in which no op runs."""
    _this_thread.is_capturing = True
    try:
        yield
    finally:
        _this_thread.is_capturing = False


def time_fallback(name: str, start: int) -> None:
    """Adds the time since `start`, a reading of `time.perf_counter_ns`."""
    with _lock:
        _fallback_ns[name] += time.perf_counter_ns() - start


def fallback_nanoseconds() -> Counter[str]:
    with _lock:
        return _fallback_ns.copy()


def count(name: str) -> None:
    with _lock:
        _counters[name] += 1


@contextmanager
def compiling() -> Iterator[None]:
    """Adds the block's time to the `compile` timer, less what the C compiler adds itself. May nest."""
    global _compile_ns
    if getattr(_this_thread, "compiling", False):
        yield
        return
    _this_thread.compiling = True
    start = _clock_outside_c_compiler()
    try:
        yield
    finally:
        _this_thread.compiling = False
        with _lock:
            _compile_ns += max(0, _clock_outside_c_compiler() - start)


def _clock_outside_c_compiler() -> int:
    return time.perf_counter_ns() - _native.counters()["compile_ns"]


def fallbacks() -> dict[str, int]:
    with _lock:
        return dict(_fallbacks.most_common())


def totals() -> dict[str, int]:
    """Every counter of both sides; a name that ends in _ns is a timer."""
    merged = _native.counters() | _counters
    merged["compile_ns"] += _compile_ns
    merged["fallback_ns"] = fallback_nanoseconds().total()
    return merged


def reset() -> None:
    global _compile_ns
    with _lock:
        _fallbacks.clear()
        _fallback_ns.clear()
        _counters.update(dict.fromkeys(_counters, 0))
        _compile_ns = 0
        _native.reset_counters()
