"""Wick's events under PyTorch/XLA's names. A counter or metric at zero is not listed, and reads as None."""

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
