"""Wick's events under PyTorch/XLA's names. A counter or metric at zero is not listed, and reads as None."""

from collections.abc import Sequence

from wick._device import ledger

clear_counters = ledger.clear_counters
clear_metrics = ledger.clear_metrics

_SHORT_COUNTERS = ("CachedCompile", "UncachedCompile", "MarkStep", "DynamoExtractCompiledGraph")
_SHORT_METRICS = ("CompileTime", "ExecuteTime", "TransferToDeviceTime", "TransferFromDeviceTime")


def counter_names() -> list[str]:
    return list(ledger.counters())


def counter_value(name: str) -> int | None:
    return ledger.counters().get(name)


def metric_names() -> list[str]:
    return list(ledger.metrics())


def metric_data(name: str) -> tuple[int, float, tuple[tuple[float, float], ...]] | None:
    """The count, the total, and the latest samples as (time, value). Durations are in nanoseconds."""
    metric = ledger.metrics().get(name)
    return (metric.count, metric.total, tuple(metric.samples)) if metric else None


def clear_all() -> None:
    clear_counters()
    clear_metrics()


def executed_fallback_ops() -> list[str]:
    return list(ledger.fallbacks())


def metrics_report() -> str:
    return ledger.report()


def short_metrics_report(
    counter_names: Sequence[str] | None = None, metric_names: Sequence[str] | None = None
) -> str:
    """The named ones, or the most telling, and always the fallbacks."""
    counters = dict.fromkeys((*(counter_names or _SHORT_COUNTERS), *executed_fallback_ops()))
    return ledger.report(counters, metric_names or _SHORT_METRICS)
