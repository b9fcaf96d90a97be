"""Who runs a job, and the requests that a process answers about it."""

import itertools
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy
import torch

from bench.suites.jobs.programs import JOBS, Job

RUNNERS = ("eager", "inductor", "jax", "device", "replay")
CHECKED_ITERATIONS = 24


class TorchRunner:
    def __init__(self, job: Job, device: torch.device, step: Callable[..., Any]) -> None:
        self.model, self.device, self.step = job.model, device, step

    def prepare(self, batch: tuple[Any, ...]) -> Any:
        """What is not timed."""
        return batch

    def iterate(self, batch: Any) -> list[Any]:
        results = self.step(*[item.to(self.device) if torch.is_tensor(item) else item for item in batch])
        return [each.cpu() for each in results] if isinstance(results, tuple) else [self.read(results)]

    @staticmethod
    def read(result: torch.Tensor) -> Any:
        return result.cpu() if result.ndim else result.item()

    def weights(self) -> dict[str, Any]:
        return {name: weight.detach().cpu().numpy().copy() for name, weight in self.model.named_parameters()}


@dataclass
class Start:
    """A job's first iterations."""

    seconds: list[float] = field(default_factory=list)
    # Each of the step's results over those iterations, and then the change in all weights.
    values: list[Any] = field(default_factory=list)
    tolerance: float = 0.0


def joined(arrays: Any) -> Any:
    return numpy.concatenate([numpy.zeros(0), *map(numpy.ravel, arrays)])


def fallback_count() -> int:
    return sum(sys.modules["wick"].metrics.fallbacks().values()) if "wick" in sys.modules else 0


class Session:
    """Each public method is a request."""

    clock: Callable[[], float] = time.perf_counter

    def start(self, name: str, runner: str) -> Start | None:
        """None if the job has no form for that runner."""
        device = torch.device("cpu")
        if runner in ("device", "replay"):
            import wick

            device = wick.device()
        elif runner == "inductor":
            torch.compiler.reset()
        torch.manual_seed(0)
        self.job = JOBS[name](device)
        step = wick.replay(self.job.step) if runner == "replay" else self.job.step
        whole = (lambda *batch: finish(*step(*batch))) if (finish := self.job.finish) else step
        self.runner: Any = TorchRunner(
            self.job, device, torch.compile(whole) if runner == "inductor" else whole
        )
        if runner == "jax":
            from bench.suites.jobs import in_jax

            if name not in in_jax.INFERENCE | in_jax.TRAINING:
                return None
            self.runner = in_jax.Runner(name, self.job)

        self.seeds = itertools.count(1)
        before = self.runner.weights()
        seconds, results = zip(*(self._iterate() for _ in range(CHECKED_ITERATIONS)), strict=True)
        update = joined(weight - before[name] for name, weight in sorted(self.runner.weights().items()))
        values = [joined(each) for each in zip(*results, strict=True)][self.job.random_results :]
        return Start(list(seconds), [*values, update], self.job.tolerance)

    def sample(self, seconds: float) -> list[float]:
        """Times iterations for that long, after one that refills the caches and wakes the threads."""
        self._iterate()
        samples: list[float] = []
        end = self.clock() + seconds
        while not samples or self.clock() < end:
            samples.append(self._iterate()[0])
        return samples

    def fallbacks(self) -> int:
        """In one iteration."""
        before = fallback_count()
        self._iterate()
        return fallback_count() - before

    def replayed_call(self) -> float:
        """The seconds of a replayed call with next to no arithmetic, its program and result included."""
        import wick

        add = wick.replay(lambda x, y: x + y)
        x, y = torch.randn(16).to(wick.device()), torch.randn(16).to(wick.device())
        samples = []
        for _ in range(21):
            start = self.clock()
            for _ in range(200):
                total = add(x, y)
            wick.sync()
            samples.append((self.clock() - start) / 200)
        torch.testing.assert_close(total.cpu(), x.cpu() + y.cpu())
        return median(samples)

    def _iterate(self) -> tuple[float, list[Any]]:
        torch.default_generator.manual_seed(next(self.seeds))  # Every runner gets the same batches.
        batch = self.runner.prepare(self.job.batch())
        start = self.clock()
        results = self.runner.iterate(batch)
        return self.clock() - start, results
