"""Takes Dynamo's graph through AOTAutograd, and decides what has to happen around each call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from wick import _torch_private as private
from wick._compile import fallback, graphs, nodes, partition, random_inputs, resizing, writes
from wick._compile.cuda import lowering
from wick._compile.options import Options

Run = Callable[..., Any]


def compile(module: GraphModule, examples: Sequence[Any], options: Options) -> Run:
    compiler, state = graphs.Compiler(options), private.lifted_state(module)
    tensors = nodes.tensors_in([*state, *examples])
    is_flat = not any(isinstance(example, list | tuple | dict) for example in examples)
    # AOTAutograd would build the traced call's overlaps into the graph, and Dynamo does not guard them.
    checks_overlap = is_flat and all(map(nodes.is_addressable, tensors))
    with resizing.kept_whole():
        run = private.aot_autograd(
            module,
            examples,
            inputs_are_apart=checks_overlap,
            inference_compiler=compiler.inference,
            fw_compiler=compiler.forward,
            bw_compiler=torch.compiler.disable(compiler.backward),
            partition_fn=partition.partition,
            decompositions=random_inputs.DECOMPOSITIONS | lowering.DECOMPOSITIONS,
        )
    # AOTAutograd may have merged tied state.
    checks_overlap &= len(compiler.mutated_inputs) == len(state) + len(examples)
    if compiler.whole and checks_overlap and not state and _needs_no_prologue(module, examples):
        run = _counting_versions(compiler.whole, compiler.versioned_inputs)
    if checks_overlap and any(compiler.mutated_inputs) and len(tensors) > 1:
        run = _unless_overlapping(run, module, tuple(state), tuple(compiler.mutated_inputs))
    return run


def _needs_no_prologue(module: GraphModule, examples: Sequence[Any]) -> bool:
    """Whether AOTAutograd's wrappers would do nothing but cost time: they pass the inputs on as they are, and
    switch off a grad mode and an autocast that Dynamo's guards already rule out."""
    tensors = nodes.tensors_in(examples)
    return (
        all(nodes.is_ordinary(tensor) and tensor.is_cpu for tensor in tensors)
        and not nodes.hands_on_symbolic_sizes(module)
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        and not torch.is_autocast_enabled("cpu")
    )


def _counting_versions(run: Run, written: Sequence[int]) -> Run:
    """Autograd must notice that a tensor which it has saved is overwritten."""

    def counting(*arguments: Any) -> Any:
        torch.autograd.graph.increment_version([arguments[index] for index in written])
        return run(*arguments)

    return counting if written else run


def _unless_overlapping(
    run: Run, module: GraphModule, state: tuple[torch.Tensor, ...], written: tuple[bool, ...]
) -> Run:
    """In the compiled graph, a write to one input does not show through another."""

    def guarded(*arguments: Any) -> Any:
        if writes.overlap(state + arguments, written):
            return fallback.run_graph(module, "graph with overlapping inputs", *arguments)
        return run(*arguments)

    return guarded
