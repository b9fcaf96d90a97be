"""What Wick did in this process since it started, or since `reset()`."""

from collections.abc import Mapping

from wick import _stats

__all__ = ["counters", "fallbacks", "report", "reset", "timers"]

_TIMER_SUFFIX = "_ns"


def fallbacks() -> dict[str, int]:
    """How often each op ran through PyTorch because Wick lacks it, the most frequent first."""
    return _stats.fallbacks()


def counters() -> dict[str, int]:
    """Counts of events, in all threads.

    - `compiles`, `executions`: programs compiled (not found in the cache), and programs run.
    - `weight_packs`: weights packed for a kernel and kept.
    - `random_draws`: random tensors that PyTorch drew as a program's inputs, under `torch.compile`.
    - `recorded_ops`, `automatic_barriers`: ops that the device recorded, and traces that it cut by itself.
    - `replays`: calls that `wick.replay` ran without their Python.
    - `jit_routines`: pieces of machine code generated, CUDA kernels included.
    - `cuda_launches`, `cuda_graph_replays`: Wick's kernels launched or captured on a GPU, and compiled calls
      that ran as one CUDA graph.
    - `collectives`, `collective_bytes`: those that sharded programs ran, and the bytes that they sent from
      this process's first device.
    - `unpartitioned_ops`: ops compiled without a sharding rule, whose operands are gathered.
    """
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
