"""Where a block's time went: in programs, in compiles, in PyTorch's kernels, and in Python."""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

from wick import _stats
from wick import _torch_private as private
from wick._reports import events

# What a compiled call does itself: allocating, rearranging, and its fallbacks.
_OWN = (
    "aten::empty",
    "aten::as_strided",
    "aten::detach",
    "aten::item",
    "aten::set_",
    "aten::view",
    "profiler::",
    "wick::",
)


@dataclass
class Times:
    """In seconds. The time that it took to watch is left out."""

    total: float = 0.0
    kernels: float = 0.0
    compiling: float = 0.0
    fallbacks: dict[str, float] = field(default_factory=dict)  # by op, the slowest first
    eager: dict[str, float] = field(default_factory=dict)  # likewise, for ops outside the compiled graphs
    used_device: bool = False
    has_traced: bool = False  # Dynamo has

    @property
    def python(self) -> float:
        """The rest: the program's own Python, recording ops, and Dynamo's guards and tracing."""
        known = self.kernels + self.compiling + sum(self.fallbacks.values()) + sum(self.eager.values())
        return max(0.0, self.total - known)

    def share(self, seconds: float) -> float:
        return seconds / self.total if self.total > 0 else 0.0

    def __str__(self) -> str:
        parts = {
            "in kernels": self.kernels,
            "in Python" + (" and recording" if self.used_device else " and Dynamo"): self.python,
            "in fallbacks": sum(self.fallbacks.values()),
            "in eager, outside the compiled graphs": sum(self.eager.values()),
            "compiling": self.compiling,
        }
        shown = [f"{self.share(seconds):.0%} {name}" for name, seconds in parts.items() if seconds > 0]
        return f"{1e3 * self.total:.2f} ms: {', '.join(shown)}"


@contextmanager
def measuring() -> Iterator[Times]:
    """The result is filled in when the block ends. It counts what other threads do meanwhile too."""
    times = Times()
    # Dynamo tells no backend of the code that it leaves to eager, but PyTorch's profiler sees it run.
    ops: Counter[str] = Counter()
    with private.timing_ops(ops) if "wick._compile" in sys.modules else nullcontext():
        frames = private.frames_traced()
        before, slow_before = _stats.totals(), _stats.fallback_nanoseconds()
        start = time.perf_counter_ns() - events.watching_ns()
        yield times
        times.total = (time.perf_counter_ns() - events.watching_ns() - start) / 1e9
        gained = Counter(_stats.totals()) - Counter(before)
    times.kernels, times.compiling = gained["execute_ns"] / 1e9, gained["compile_ns"] / 1e9
    times.fallbacks = _in_seconds(_stats.fallback_nanoseconds() - slow_before)
    times.used_device = gained["recorded_ops"] + gained["replays"] > 0
    times.has_traced = private.frames_traced() > frames
    if not (times.used_device or times.has_traced):  # recording and tracing call ops too
        times.eager = _in_seconds(Counter({name: ops[name] for name in ops if not name.startswith(_OWN)}))


def _in_seconds(nanoseconds: Counter[str]) -> dict[str, float]:
    return {name: amount / 1e9 for name, amount in nanoseconds.most_common()}
