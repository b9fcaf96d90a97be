"""The nodes that PyTorch runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from wick import _stats
from wick import _torch_private as private
from wick._compile import nodes
from wick._debug import events, sources

aten = torch.ops.aten

# They compute nothing, so running them in Python is no fallback.
_BOOKKEEPING = (
    aten._assert_scalar,
    aten._assert_tensor_metadata,
    aten._local_scalar_dense,
    aten.sym_constrain_range,
    aten.sym_constrain_range_for_size,
    aten.sym_numel,
    aten.sym_size,
    aten.sym_storage_offset,
    aten.sym_stride,
)


# Their kernels only choose among their bodies and call them, and those are compiled.
_CONTROL_FLOW = ("cond", "while_loop", "invoke_subgraph")
# These also collect the results of their bodies, with PyTorch's ops.
_COLLECTING = ("map_impl", "scan", "while_loop_stack_output")


def is_control_flow(node: Node) -> bool:
    return (
        isinstance(node.target, private.HigherOrderOperator)
        and node.target.name() in _CONTROL_FLOW + _COLLECTING
    )


def function(node: Node) -> Callable[..., Any]:
    if node.target is aten._local_scalar_dense.default:
        return torch.Tensor.item  # how a changing Python float arrives; several times cheaper than the op
    target: Callable[..., Any] = nodes.op_of(node)
    if is_control_flow(node):
        target = private.plain_kernel(nodes.op_of(node))
    name = _counted_name(node)
    return partial(_counted, name, target, sources.traced(node)) if name else target


def _counted(
    name: str, target: Callable[..., Any], stack: list[sources.Source], /, *args: Any, **kwargs: Any
) -> Any:
    _stats.count_fallback(name)
    if events.listeners:
        events.tell_fallback(target if isinstance(target, private.OpOverload) else name, args, kwargs, stack)
    return target(*args, **kwargs)


def _counted_name(node: Node) -> str | None:
    """The name under which the node counts as a fallback, if it does. The device counts its own."""
    if isinstance(node.target, private.HigherOrderOperator):
        if node.target.name() in _CONTROL_FLOW:
            return None
        wrapped = [argument for argument in node.args if isinstance(argument, private.OpOverload)]
        return str(wrapped[0].name()) if wrapped else f"higher_order::{node.target.name()}"
    if not isinstance(node.target, private.OpOverload) or node.target.namespace == "profiler":
        return None
    on_device = any(nodes.device_of(other).type != "cpu" for other in (node, *node.all_input_nodes))
    if on_device or nodes.is_view(node) or node.target.overloadpacket in _BOOKKEEPING:
        return None
    return str(node.target.name())


def with_eager_strides(node: Node, tensor: torch.Tensor) -> torch.Tensor:
    strides = nodes.eager_strides(node, tensor.shape)
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
