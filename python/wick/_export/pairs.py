"""A file has no complex arrays. Its weights, state, inputs and results have a last dimension of two reals."""

import torch
from torch.fx import Graph, Node

from wick import _torch_private as private
from wick._compile import nodes

aten = torch.ops.aten


def of_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def holds_pairs(node: Node) -> bool:
    return bool(node.meta.get("holds_pairs"))


def _mark(node: Node, like: torch.Tensor) -> None:
    with private.fake_mode_of(node.graph):
        example = torch.empty((*like.shape, 2), dtype=like.dtype.to_real(), device="cpu")
    node.meta.update(val=example, holds_pairs=True)


def at_edges(graph: Graph) -> None:
    """Makes the graph's complex placeholders and outputs real."""
    first, output = next(node for node in graph.nodes if node.op != "placeholder"), graph.output_node()
    for node in filter(nodes.is_complex, graph.find_nodes(op="placeholder")):
        users = [*node.users]
        with graph.inserting_before(first):
            value = graph.call_function(aten.view_as_complex.default, (node,))
        value.meta["val"] = nodes.example(node)
        for user in users:
            user.replace_input_with(node, value)
        _mark(node, nodes.example(value))
    for value in filter(nodes.is_complex, output.all_input_nodes):
        with graph.inserting_before(output):
            node = graph.call_function(aten.view_as_real.default, (value,))
        _mark(node, nodes.example(value))
        output.replace_input_with(value, node)
