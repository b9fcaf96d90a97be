"""What scripts grown from PyTorch/XLA's examples and tests use: progress lines, summaries and isolation."""

import functools
import multiprocessing
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torch_xla import runtime
from wick._device import instrumentation


def mp_test(func: Callable[..., object]) -> Callable[..., None]:
    """Runs a test in a forked process, and fails if that does."""

    def run(*args: Any, **kwargs: Any) -> None:
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork
        func(*args, **kwargs)

    @functools.wraps(func)
    def isolated(*args: Any, **kwargs: Any) -> None:
        process = multiprocessing.get_context("fork").Process(target=run, args=args, kwargs=kwargs)
        process.start()
        process.join()
        if process.exitcode:
            raise AssertionError(f"the test's process ended with status {process.exitcode}")

    return isolated


def now(format: str = "%H:%M:%S") -> str:
    return time.strftime(format)


def get_summary_writer(logdir: str | None) -> Any:
    if not logdir:
        return None
    from torch.utils.tensorboard import SummaryWriter  # which needs the tensorboard package

    return SummaryWriter(logdir)


def close_summary_writer(summary_writer: Any) -> None:
    if summary_writer is not None:
        summary_writer.close()


def write_to_summary(
    summary_writer: Any,
    global_step: int | None = None,
    dict_to_write: Mapping[str, Any] | None = None,
    write_xla_metrics: bool = False,
) -> None:
    scalars = dict(dict_to_write or {})
    if write_xla_metrics:
        scalars |= {f"{name}__Value": count for name, count in instrumentation.counters().items()}
        scalars |= {
            f"{name}__TotalSamples": metric.count for name, metric in instrumentation.metrics().items()
        }
    for name, value in scalars.items() if summary_writer is not None else ():
        summary_writer.add_scalar(name, value, global_step)


def _print_line(kind: str, device: object, **fields: object) -> None:
    given = (f"{name}={value}" for name, value in fields.items() if value is not None)
    print("|", kind, f"Device={device}/{runtime.global_ordinal()}", *given, f"Time={now()}", flush=True)


def print_training_update(
    device: object,
    step: int,
    loss: float,
    rate: float,
    global_rate: float,
    epoch: int | None = None,
    summary_writer: Any = None,
) -> None:
    figures = {"Loss": f"{loss:.5f}", "Rate": f"{rate:.2f}", "GlobalRate": f"{global_rate:.2f}"}
    _print_line("Training", device, Epoch=epoch, Step=step, **figures)
    write_to_summary(summary_writer, None, {"examples/sec": rate, "average_examples/sec": global_rate})


def print_test_update(
    device: object, accuracy: float | None, epoch: int | None = None, step: int | None = None
) -> None:
    _print_line(
        "Test", device, Step=step, Epoch=epoch, Accuracy=None if accuracy is None else f"{accuracy:.2f}"
    )
