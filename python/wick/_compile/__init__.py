"""The `torch.compile` backend.

Dynamo's graph goes through AOTAutograd, which gives functional graphs of aten ops: one for inference, or two
that `partition` has split for training. Each becomes a `plan.Plan`: `roles` says which nodes Wick compiles,
`schedule` groups them, and every group is a `segment.Segment`, built into a program when shapes are known.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.fx import GraphModule

from wick import _native, _stats
from wick import _torch_private as private
from wick._compile import draws, graphs, nodes
from wick._compile.options import parse
from wick._compile.partition import partition

__all__ = ["backend"]


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    parsed = parse(mode, options)
    if foreign := _foreign_device_type(module):
        _warn_once(foreign)
        return partial(_run_eagerly, module, f"graph on {foreign}")
    compiler = graphs.Compiler(parsed)
    compiled = private.aot_autograd(
        module,
        example_inputs,
        inference_compiler=compiler.inference,
        fw_compiler=compiler.forward,
        bw_compiler=compiler.backward,
        partition_fn=partition,
        decompositions=draws.DECOMPOSITIONS,
    )
    return _guard_against_overlap(compiled, module, tuple(example_inputs), compiler.mutated_inputs)


def _foreign_device_type(module: GraphModule) -> str | None:
    examples = [private.dynamo_example(node) for node in module.graph.nodes]
    devices = {tensor.device for tensor in nodes.tensors_in(examples) if tensor.device.type != "cpu"}
    if not devices:
        return None
    from wick import _device

    return next((device.type for device in devices if not _device.is_device(device)), None)


@cache
def _warn_once(device_type: str) -> None:
    message = f"wick compiles for CPUs: graphs with {device_type} tensors run in PyTorch, uncompiled"
    warnings.warn(message, stacklevel=1)


def _run_eagerly(module: GraphModule, reason: str, *arguments: Any) -> Any:
    _stats.count_fallback(reason)
    return module(*arguments)


def _guard_against_overlap(
    compiled: Callable[..., Any], module: GraphModule, examples: tuple[Any, ...], mutated: Sequence[bool]
) -> Callable[..., Any]:
    """AOTAutograd takes inputs that were apart when it traced to be apart for ever, and Dynamo does not check.
    A write to one would then not show through the other."""
    own = private.lifted_state_count(module)
    written = tuple(mutated[own:])
    tensors = nodes.tensors_in(examples)
    readable = all(
        type(tensor) in (torch.Tensor, torch.nn.Parameter) and nodes.is_plain(tensor) for tensor in tensors
    )
    if len(written) != len(examples) or not any(written) or len(tensors) < 2 or not readable:
        return compiled
    if _native.overlap(examples, written):
        return compiled

    def guarded(*arguments: Any) -> Any:
        if _native.overlap(arguments, written):
            return _run_eagerly(module, "graph with overlapping inputs", *arguments)
        return compiled(*arguments)

    return guarded
