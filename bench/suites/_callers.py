"""The worker of the `calls` suite."""

import importlib
import time
from collections.abc import Callable
from typing import Any

import torch

from bench import models
from bench.runners import RUNNERS, Variant
from bench.workloads import WORKLOADS

CALLS_A_SAMPLE = 200
SAMPLES_A_TURN = 20


def _multiply_add(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    return a * b + c


class Caller:
    """Each public method is a request. Those that prepare a call give its result."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.no_grad: Callable[[], Any] = torch.no_grad

    def first_call(self, workload: str, backend: str) -> tuple[float, Any]:
        """The seconds from a plain model to its first result. Only the backend's own imports count."""
        importlib.import_module("torch._dynamo")
        model, inputs = WORKLOADS[workload].build()
        start = time.perf_counter()
        with torch.no_grad():
            result = torch.compile(model, backend=backend)(*inputs)
        return time.perf_counter() - start, result.numpy()

    def small_network(self, runner: str, variant: Variant) -> Any:
        engine = RUNNERS[runner].set_up(variant)
        self.no_grad = engine.no_grad
        return self._prepare(engine.compile(models.tiny_network()), torch.randn(1, 64))

    def few_tensors(self, part: str) -> Any:
        """A whole call through Wick, or just what Dynamo calls of it, or the same function in eager."""
        inputs = [torch.randn(16) for _ in range(3)]
        if part == "eager":
            return self._prepare(_multiply_add, *inputs)
        if part == "whole":
            return self._prepare(torch.compile(_multiply_add, backend="wick"), *inputs)
        made: list[Any] = []

        def noting(module: Any, examples: list[Any]) -> Any:
            made.extend([importlib.import_module("wick._compile").backend(module, examples), *examples])
            return made[0]

        torch.compile(_multiply_add, backend=noting)(*inputs)
        return self._prepare(*made)

    def _prepare(self, function: Callable[..., Any], *inputs: torch.Tensor) -> Any:
        self.function, self.inputs = function, inputs
        with self.no_grad():
            result = function(*inputs)
        return (result[0] if isinstance(result, tuple) else result).numpy()

    def sample(self) -> list[float]:
        """The seconds of one call, each a mean over many, since a clock costs a good part of such a call."""
        function, inputs, samples = self.function, self.inputs, []
        with self.no_grad():
            for _ in range(SAMPLES_A_TURN + 1):
                start = time.perf_counter()
                for _ in range(CALLS_A_SAMPLE):
                    function(*inputs)
                samples.append((time.perf_counter() - start) / CALLS_A_SAMPLE)
        return samples[1:]
