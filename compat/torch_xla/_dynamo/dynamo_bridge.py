"""Compiles an FX graph once, with Wick's `torch.compile` backend, for calls that trace nothing."""

import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from torch_xla import _analysis
from torch_xla._dynamo import config
from torch_xla._steps import untraced
from wick import _compile, _device, _native
from wick._compile import bare
from wick._device import capture, instrumentation


@untraced
def extract_compiled_graph(xla_model: GraphModule, xla_args: Sequence[Any]) -> Callable[..., Any]:
    """A function that does what the module does, which may be AOTAutograd's or `fx.symbolic_trace`'s."""
    if not bare.is_functional(xla_model):
        compiled: Callable[..., Any] = torch.compile(xla_model, backend=backend, dynamic=False)
        return compiled
    return _metered(bare.compile_functional(xla_model), xla_args)


def backend(model: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    return _metered(_compile.backend(model, example_inputs), example_inputs)


def _metered(function: Callable[..., Any], examples: Sequence[Any]) -> Callable[..., Any]:
    instrumentation.count("DynamoExtractCompiledGraph")
    tensors = {index: value for index, value in enumerate(examples) if isinstance(value, torch.Tensor)}
    for index, tensor in tensors.items():
        if tensor.is_cpu:
            warnings.warn(
                f"Found tensor with shape {tensor.shape} on cpu, as input {index} of a compiled graph. "
                "It stays there, where Wick compiles too.",
                stacklevel=1,
            )
    run = _on_cpu(function) if tensors and all(tensor.is_cpu for tensor in tensors.values()) else function

    @untraced
    def call(*arguments: Any) -> Any:
        start = time.perf_counter_ns()
        if _native.device_pending() and any(map(capture.is_pending, arguments)):
            if config.skip_input_data_check:
                raise RuntimeError(
                    "with skip_input_data_check, input data to dynamo graph can not be a pending ir: "
                    "call torch_xla.sync() first"
                )
            instrumentation.count("DynamoSyncInputExecuteTime")
            with _analysis.caused_by(_analysis.DYNAMO_INPUTS):
                _device.materialize(arguments)
        ready = time.perf_counter_ns()
        instrumentation.sample("RunCachedGraphInputData", ready - start)
        results = run(*arguments)
        instrumentation.sample("RunCachedGraphOutputData", time.perf_counter_ns() - ready)
        return results

    return call


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Programs on CPU tensors pass no barrier, so the instrumentation learns of them from Wick's totals."""

    def run(*arguments: Any) -> Any:
        before, on_device = _native.counters(), list[instrumentation.Program]()
        instrumentation.listeners.append(on_device.append)
        try:
            return function(*arguments)
        finally:
            instrumentation.listeners.remove(on_device.append)
            if not on_device:
                _sample_since(before)

    return run


def _sample_since(before: dict[str, int]) -> None:
    now = _native.counters()
    for metric, events, timer in (
        ("CompileTime", "compiles", "compile_ns"),
        ("ExecuteTime", "executions", "execute_ns"),
    ):
        count = now[events] - before[events]
        for _ in range(count):
            instrumentation.sample(metric, (now[timer] - before[timer]) / count)
