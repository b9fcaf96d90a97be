"""The `torch.compile` backend.

Dynamo's graph is made into functional graphs of aten ops: by `direct` where that is simple, else by
AOTAutograd, which gives one for inference, or two that `partition` has split for training. Each becomes a
`plan`: `roles` says which nodes Wick compiles, `schedule` groups them, and every group is a `segment`, whose
`template` C builds into a program when shapes are known.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.fx import GraphModule

from wick import _native, _stats
from wick import _torch_private as private
from wick._compile import attention, direct, draws, graphs, nodes, partition, resizing
from wick._compile.options import Options, parse
from wick._debug import events, startup
from wick._debug.graphs import telling_of_break

__all__ = ["backend"]


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    parsed = parse(mode, options)
    startup.start()
    return telling_of_break(_compile(module, example_inputs, parsed), module)


def _compile(module: GraphModule, example_inputs: Sequence[Any], parsed: Options) -> Callable[..., Any]:
    if foreign := _foreign_device_type(module):
        _warn_once(foreign)
        return partial(_run_eagerly, module, f"graph on {foreign}")
    private.drop_guarded_floats()
    if all(map(_is_ordinary, nodes.tensors_in(example_inputs))):
        attention.keep_whole(module, parsed.fused_random)
        with _stats.compiling():
            traced = None if _hands_on_symbolic_sizes(module) else direct.trace(module)
        if traced:
            return graphs.inference_plan(*traced, parsed)
    return _through_autograd(module, example_inputs, parsed)


@resizing.kept_whole()
def _through_autograd(
    module: GraphModule, example_inputs: Sequence[Any], options: Options
) -> Callable[..., Any]:
    compiler = graphs.Compiler(options)
    compiled = private.aot_autograd(
        module,
        example_inputs,
        inference_compiler=compiler.inference,
        fw_compiler=compiler.forward,
        bw_compiler=torch.compiler.disable(compiler.backward),
        partition_fn=partition.partition,
        decompositions=draws.DECOMPOSITIONS,
    )
    examples = tuple(example_inputs)
    if not all(map(_is_ordinary, nodes.tensors_in(examples))):
        return compiled
    if compiler.whole and _needs_no_prologue(module, examples, compiler.whole[1]):
        written = tuple(compiler.mutated_inputs)
        if not any(written):
            return compiler.whole[0]
        if not _native.overlap(examples, written):
            compiled = _counting_versions(compiler.whole[0], compiler.versioned_inputs)
    return _guard_against_overlap(compiled, module, examples, compiler.mutated_inputs)


def _counting_versions(run: Callable[..., Any], written: Sequence[int]) -> Callable[..., Any]:
    """Autograd must notice that a tensor which it has saved is overwritten."""

    def counting(*arguments: Any) -> Any:
        torch.autograd.graph.increment_version([arguments[index] for index in written])
        return run(*arguments)

    return counting


def _hands_on_symbolic_sizes(module: GraphModule) -> bool:
    """AOTAutograd marks such results, which saves Dynamo a trace of the next graph with static sizes."""
    outputs = [private.dynamo_example(node) for node in module.graph.output_node().all_input_nodes]
    return private.ends_in_a_break(module) and not all(map(nodes.is_static, nodes.tensors_in(outputs)))


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and nodes.is_plain(tensor)


def _needs_no_prologue(module: GraphModule, examples: tuple[Any, ...], input_count: int) -> bool:
    """Whether AOTAutograd's wrappers would do nothing but cost time: they pass the inputs on as they are, and
    switch off a grad mode and an autocast that Dynamo's guards already rule out."""
    tensors = nodes.tensors_in(examples)
    return (
        input_count == len(examples)
        and private.lifted_state_count(module) == 0
        and not _hands_on_symbolic_sizes(module)
        and not any(isinstance(example, list | tuple | dict) for example in examples)
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        and not torch.is_autocast_enabled("cpu")
        and all(tensor.is_cpu for tensor in tensors)
    )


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
    if events.listeners:
        events.tell_fallback(f"a {reason}", (), {})
    return module(*arguments)


def _guard_against_overlap(
    compiled: Callable[..., Any], module: GraphModule, examples: tuple[Any, ...], mutated: Sequence[bool]
) -> Callable[..., Any]:
    """AOTAutograd takes inputs that were apart when it traced to stay apart, and Dynamo does not check.
    A write to one would then not show through the other."""
    own = private.lifted_state_count(module)
    written = tuple(mutated[own:])
    at_risk = len(written) == len(examples) and any(written) and len(nodes.tensors_in(examples)) > 1
    if not at_risk or _native.overlap(examples, written):
        return compiled

    def guarded(*arguments: Any) -> Any:
        if _native.overlap(arguments, written):
            return _run_eagerly(module, "graph with overlapping inputs", *arguments)
        return compiled(*arguments)

    return guarded
