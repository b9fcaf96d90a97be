"""Compiling a graph that someone else has already taken through AOTAutograd."""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from wick import _torch_private as private
from wick._compile import graphs, nodes
from wick._compile.options import Options
from wick._device import is_device


def is_functional(module: GraphModule) -> bool:
    """Whether the graph has AOTAutograd's form (ops with examples that write to nothing, and flat results),
    and is for Wick's devices."""
    graph = module.graph
    examples = nodes.tensors_in([nodes.example(node) for node in graph.nodes])
    return (
        bool(examples)
        and all(tensor.is_cpu or is_device(tensor.device) for tensor in examples)
        and isinstance(graph.output_node().args[0], list | tuple)
        and not any(node.op in ("call_module", "call_method") for node in graph.nodes)
        and not any(
            isinstance(node.target, private.OpOverload) and nodes.mutates(node) for node in graph.nodes
        )
    )


def compile_functional(module: GraphModule) -> Callable[..., Any]:
    """As for a backward graph, nothing is known about its caller but the examples."""
    run = graphs.Compiler(Options()).backward(module, None)
    return lambda *arguments: run(list(arguments))
