"""What Wick did in this process since it started, or since `reset()`."""

from collections.abc import Mapping

from wick import _stats

__all__ = ["counters", "fallbacks", "report", "reset", "timers"]

_TIMER_SUFFIX = "_ns"


def fallbacks() -> dict[str, int]:
    """How often each op ran through PyTorch because Wick lacks it, the most frequent first."""
    return _stats.fallbacks()


def counters() -> dict[str, int]:
    """Counts of events, among them `compiles` and `executions`."""
    return {name: count for name, count in _stats.totals().items() if not name.endswith(_TIMER_SUFFIX)}


def timers() -> dict[str, float]:
    """Seconds spent. `compile` is all of Wick's own share, lowering included, and none of Dynamo's."""
    return {
        name.removesuffix(_TIMER_SUFFIX): nanoseconds / 1e9
        for name, nanoseconds in _stats.totals().items()
        if name.endswith(_TIMER_SUFFIX)
    }


def reset() -> None:
    """Sets every counter and timer to zero and forgets the fallbacks. Compiled programs stay."""
    _stats.reset()


def report() -> str:
    """All of the above as text."""
    sections = [
        _section("Counters", counters()),
        _section("Timers", {name: f"{seconds:.3f} s" for name, seconds in timers().items()}),
        _section("Fallbacks", fallbacks()),
    ]
    return "\n".join(sections)


def _section(title: str, rows: Mapping[str, object]) -> str:
    width = max(map(len, rows), default=0)
    lines = [f"  {name:<{width}}  {value}" for name, value in rows.items()]
    return "\n".join([title, *(lines or ["  none"])])
