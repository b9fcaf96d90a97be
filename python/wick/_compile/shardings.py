"""Puts the marks of `wick.spmd` on the way of the data.

A mark arrives as `wick::constrain`, which has no result. Here it becomes the view `wick::shard`, through
which all later uses of the tensor go. As a view it aliases as the tensor does, and the backward pass
repeats it.

With several devices, a compiled backward pass on the device stays pending until the next barrier, so that
gradients come out already split.
"""

import torch
from torch.fx import Graph, Node

from wick import _torch_private as private
from wick._compile import nodes
from wick._device import is_device


def apply(graph: Graph) -> None:
    for mark in [node for node in graph.nodes if _is_mark(node)]:
        tensor = nodes.first_input(mark)
        if tensor.op == "placeholder" and _is_on_device(tensor):
            continue  # PyTorch runs this one ahead of the program, and so the caller's tensor keeps the mark
        _route(tensor, mark)
        graph.erase_node(mark)


def _is_mark(node: Node) -> bool:
    return isinstance(node.target, private.OpOverload) and node.target.name() == "wick::constrain"


def _route(tensor: Node, mark: Node) -> None:
    later = [user for user in tensor.users if user > mark and not _writes_to(user, tensor)]
    is_returned = any(user.op == "output" for user in later)
    with mark.graph.inserting_before(mark):
        result = _emit(mark, tensor, torch.ops.wick.shard.default, tensor, mark.args[1])
        if is_returned and _may_be_copied(tensor, later):
            # PyTorch would make a returned view after the program, which would then never see the mark.
            result = _emit(mark, tensor, torch.ops.aten.clone.default, result)
            is_returned = False
    for user in later:
        if user.op != "output" or not is_returned or _is_on_device(tensor):
            user.replace_input_with(tensor, result)


def _is_on_device(node: Node) -> bool:
    return is_device(nodes.device_of(node))


def _writes_to(user: Node, tensor: Node) -> bool:
    return nodes.is_write(user) and nodes.first_input(user) is tensor


def _may_be_copied(tensor: Node, later: list[Node]) -> bool:
    """Whether the tensor is all of memory that the caller sees in no other way."""
    owner = nodes.owner(tensor)
    if owner.op != "call_function" or not nodes.fills_storage(nodes.example(tensor)):
        return False
    if nodes.byte_count(owner) != nodes.byte_count(tensor):
        return False
    returned = tensor.graph.output_node().all_input_nodes
    return all(_is_view_through(output, tensor, later) for output in returned if nodes.owner(output) is owner)


def _is_view_through(view: Node, tensor: Node, later: list[Node]) -> bool:
    return (
        view is tensor or nodes.strip(view, lambda node: nodes.is_view(node) and node not in later) in later
    )


def _emit(mark: Node, like: Node, op: private.OpOverload, *args: object) -> Node:
    node = mark.graph.call_function(op, args)  # type: ignore[arg-type]
    node.meta = {**mark.meta, "val": nodes.example(like)}
    return node
