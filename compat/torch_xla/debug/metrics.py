"""Wick's events under PyTorch/XLA's names. A counter or metric at zero is not listed, and reads as None.

Each name ticks at one of Wick's real events.

`xla::<op>`: when the op is recorded, or compiled as part of a graph. On the plain device, a view is no op,
and an op that PyTorch defines by others counts as those.

`aten::<op>`: when the op falls back to PyTorch; `aten::_local_scalar_dense` for each `.item()`.

`CompileTime`, `UncachedCompile`; `CachedCompile`: for each program compiled; for each that was found in a
cache.

`ExecuteTime`, `TensorsGraphSize`: for each program run. In eager mode the timers are `EagerOpCompileTime` and
`EagerOpExecuteTime`.

`TransferToDeviceTime`, `OutboundData`: for each tensor copied to the device. A seed ticks the timer.

`TransferFromDeviceTime`, `InboundData`: for each read.

`MarkStep`: for each `sync`.

`DynamoExtractCompiledGraph`: for each graph that the bridge compiles.

`RunCachedGraphInputData`, `RunCachedGraphOutputData`: for each call of such a graph: the time until its
inputs are ready, and from then until its outputs are.

`DynamoSyncInputExecuteTime`: for each of those calls that had pending inputs.
"""

from collections.abc import Sequence

from wick._device import instrumentation

clear_counters = instrumentation.clear_counters
clear_metrics = instrumentation.clear_metrics

_SHORT_COUNTERS = ("CachedCompile", "UncachedCompile", "MarkStep", "DynamoExtractCompiledGraph")
_SHORT_METRICS = ("CompileTime", "ExecuteTime", "TransferToDeviceTime", "TransferFromDeviceTime")


def counter_names() -> list[str]:
    return list(instrumentation.counters())


def counter_value(name: str) -> int | None:
    return instrumentation.counters().get(name)


def metric_names() -> list[str]:
    return list(instrumentation.metrics())


def metric_data(name: str) -> tuple[int, float, tuple[tuple[float, float], ...]] | None:
    """The count, the total, and the latest samples as (time, value). Durations are in nanoseconds."""
    metric = instrumentation.metrics().get(name)
    return (metric.count, metric.total, tuple(metric.samples)) if metric else None


def clear_all() -> None:
    clear_counters()
    clear_metrics()


def executed_fallback_ops() -> list[str]:
    return list(instrumentation.fallbacks())


def metrics_report() -> str:
    return instrumentation.report()


def short_metrics_report(
    counter_names: Sequence[str] | None = None, metric_names: Sequence[str] | None = None
) -> str:
    """The named ones, or the most telling, and always the fallbacks."""
    counters = dict.fromkeys((*(counter_names or _SHORT_COUNTERS), *executed_fallback_ops()))
    return instrumentation.report(counters, metric_names or _SHORT_METRICS)
