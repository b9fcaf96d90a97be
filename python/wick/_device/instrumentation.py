"""The device's events under the names that users of `torch._lazy` and `torch_xla` know.

A counter is a number; a metric also keeps its latest samples. Both are apart from `wick.metrics`, and metrics
are kept only after `start`.
"""

import functools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Concatenate, NamedTuple, ParamSpec

import torch

from wick import _native
from wick._torch_private import hide_from_dynamo

Rest = ParamSpec("Rest")
Transfer = Callable[Concatenate[torch.Tensor, Rest], torch.Tensor]

_SAMPLES_KEPT = 1024
_PERCENTILES = (1, 5, 10, 20, 50, 80, 90, 95, 99)


class Program(NamedTuple):
    """One run of a program at a barrier; see wk_program_report."""

    key: int
    record_count: int
    input_count: int
    output_count: int
    is_first: bool
    compiled: bool
    compile_ns: int
    execute_ns: int
    # None for new ops; () if no input has changed; else its number, and the old and new dtype and shape.
    change: tuple[Any, ...] | None


@dataclass
class Metric:
    count: int = 0
    total: float = 0.0
    samples: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=_SAMPLES_KEPT))


KERNELS: dict[str, _native.Kernel] = {}  # by names such as "add.Tensor"
listeners: list[Callable[[Program], None]] = []

_lock = threading.RLock()
_counters: Counter[str] = Counter()
_fallbacks: Counter[str] = Counter()
_lowerings: Counter[str] = Counter()
_metrics: dict[str, Metric] = {}
_prefix = ""  # of the counters of recorded ops; empty before `start`
_is_eager = _counts_reuse = False
_this_thread = threading.local()


def start(prefix: str) -> None:
    global _prefix
    _prefix = prefix
    hide_from_dynamo(_run_op, callees_too=True)
    _watch()


def _watch() -> None:
    hide_from_dynamo(_note_program, callees_too=True)
    _native.device_watch(_note_program if _prefix or listeners else None)


def listen(listener: Callable[[Program], None]) -> None:
    """Works without `start` too."""
    listeners.append(listener)
    _watch()


def stop_listening(listener: Callable[[Program], None]) -> None:
    listeners.remove(listener)
    _watch()


def family(op: str) -> str:
    """What the overloads of an op and of its in-place form share: "aten::add" for "aten::add_.Tensor"."""
    name = op.partition(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")


def count(name: str, amount: int = 1) -> None:
    with _lock:
        _counters[name] += amount


def count_fallback(op: str) -> None:
    with _lock:
        _fallbacks[op] += 1


def count_recorded(op: str, amount: int = 1) -> None:
    count(f"{_prefix}::{family(op).removeprefix('aten::')}", amount)


def sample(name: str, value: float) -> None:
    """A metric whose name ends in "Time" is in nanoseconds."""
    with _lock:
        metric = _metrics.get(name) or _metrics.setdefault(name, Metric())
        metric.count += 1
        metric.total += value
        metric.samples.append((time.time(), float(value)))


def transfer(timer: str, volume: str) -> Callable[[Transfer[Rest]], Transfer[Rest]]:
    """Samples the time of a function that moves a tensor, and the bytes of its result."""

    def decorate(function: Transfer[Rest]) -> Transfer[Rest]:
        @functools.wraps(function)
        def timed(tensor: torch.Tensor, /, *args: Rest.args, **kwargs: Rest.kwargs) -> torch.Tensor:
            if not _prefix:
                return function(tensor, *args, **kwargs)
            start = time.perf_counter_ns()
            result = function(tensor, *args, **kwargs)
            sample(timer, time.perf_counter_ns() - start)
            sample(volume, result.nbytes)
            return result

        return timed

    return decorate


def set_eager(enabled: bool) -> None:
    """In eager mode each op runs as soon as it is recorded."""
    global _is_eager
    _is_eager = enabled
    _native.device_after_each_op(_run_op if enabled else None)


def is_eager() -> bool:
    return _is_eager


def _run_op() -> None:
    _this_thread.runs_op = True
    try:
        _native.device_sync()
    finally:
        _this_thread.runs_op = False


def _note_program(*facts: Any) -> None:
    program = Program._make(facts)
    kind = "EagerOp" if getattr(_this_thread, "runs_op", False) else ""
    count("UncachedCompile" if program.compiled else "CachedCompile")
    if program.compiled:
        sample(f"{kind}CompileTime", program.compile_ns)
    sample(f"{kind}ExecuteTime", program.execute_ns)
    sample("TensorsGraphSize", program.record_count)
    for listener in tuple(listeners):
        listener(program)


def _collect_from_kernels() -> None:
    for name, kernel in KERNELS.items():
        recordings, lowerings = kernel.take_counts()
        if recordings:
            count_recorded(name, recordings)
        if lowerings:
            _lowerings[name] += lowerings
        if _counts_reuse and recordings > lowerings:
            words = name.replace(".", "_").split("_")
            node = "".join(word[:1].upper() + word[1:] for word in words)
            count(f"IrNodeReused_torch::lazy::{node}", recordings - lowerings)


def set_counts_reuse(enabled: bool) -> None:
    """Whether to count the calls that found their lowered form remembered."""
    global _counts_reuse
    _collect_from_kernels()
    _counts_reuse = enabled


def lowerings() -> dict[str, int]:
    """For each op, how many of its signatures were lowered and remembered."""
    with _lock:
        _collect_from_kernels()
        return dict(sorted(_lowerings.items()))


def forget_lowerings() -> None:
    with _lock:
        _collect_from_kernels()
        _lowerings.clear()
    _native.forget_lowered_calls()


def fallbacks() -> Counter[str]:
    merged: Counter[str] = Counter()
    with _lock:
        for op, number in _fallbacks.items():
            merged[family(op)] += number
    return merged


def counters() -> dict[str, int]:
    """Those above zero, by name."""
    with _lock:
        _collect_from_kernels()
        return dict(sorted((_counters + fallbacks()).items()))


def metrics() -> dict[str, Metric]:
    with _lock:
        return {name: Metric(m.count, m.total, m.samples.copy()) for name, m in sorted(_metrics.items())}


def clear_counters() -> None:
    with _lock:
        _collect_from_kernels()
        _counters.clear()
        _fallbacks.clear()


def clear_metrics() -> None:
    with _lock:
        _metrics.clear()


def report(counter_names: Iterable[str] | None = None, metric_names: Iterable[str] | None = None) -> str:
    """Those of the named ones that are not zero, or else all, in the layout that existing tools parse."""
    known_counters, known_metrics = counters(), metrics()
    lines: list[str] = []
    for name in known_metrics if metric_names is None else metric_names:
        lines += _metric_lines(name, known_metrics[name]) if name in known_metrics else []
    for name in known_counters if counter_names is None else counter_names:
        lines += [f"Counter: {name}", f"  Value: {known_counters[name]}"] if name in known_counters else []
    return "".join(f"{line}\n" for line in lines)


def _metric_lines(name: str, metric: Metric) -> list[str]:
    show = _duration if name.endswith("Time") else _size if name.endswith("boundData") else "{:.2f}".format
    lines = [f"Metric: {name}", f"  TotalSamples: {metric.count}", f"  Accumulator: {show(metric.total)}"]
    values = sorted(value for _, value in metric.samples)
    if (seconds := metric.samples[-1][0] - metric.samples[0][0]) > 0:
        lines.append(f"  ValueRate: {show(sum(values) / seconds)} / second")
        lines.append(f"  Rate: {len(values) / seconds:g} / second")
    shares = "; ".join(f"{share}%={show(values[len(values) * share // 100])}" for share in _PERCENTILES)
    return [*lines, f"  Percentiles: {shares}"]


def _duration(nanoseconds: float) -> str:
    text, rest = "", nanoseconds / 1e3
    for unit, size, width in (("h", 3.6e9, 2), ("m", 6e7, 2), ("s", 1e6, 2), ("ms", 1e3, 3)):
        whole, rest = divmod(rest, size)
        text += f"{int(whole):0{width}}{unit}" if whole else ""
    return f"{text}{rest:07.3f}us"


def _size(byte_count: float) -> str:
    power = min(4, max(0, int(byte_count).bit_length() - 1) // 10)
    return f"{byte_count / 1024**power:.2f}{('B', 'KB', 'MB', 'GB', 'TB')[power]}"
