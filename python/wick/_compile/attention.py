"""Keeps attention with dropout whole where the fused generator draws. AOTAutograd would spell it out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from wick import _torch_private as private
from wick._compile import nodes
from wick._device import is_device
from wick._ops import dropped_attention

# The positions of the arguments that must be true for each function to drop anything.
_SWITCHES: dict[Any, dict[str, int]] = {
    functional.scaled_dot_product_attention: {"dropout_p": 4},
    functional.multi_head_attention_forward: {"dropout_p": 10, "training": 13},
}


def keep_whole(module: GraphModule, fused_random: bool) -> None:
    """Changes Dynamo's graph, and those inside it, such as a checkpoint's."""
    for part in module.modules():
        if not isinstance(part, GraphModule):
            continue
        calls = [node for node in part.graph.nodes if _drops(node) and _fuses(node, fused_random)]
        for call in calls:
            call.target = _intercepted(nodes.op_of(call))
        if calls:
            part.recompile()


def _drops(node: Node) -> bool:
    return node.target in _SWITCHES and all(
        node.args[position] if position < len(node.args) else node.kwargs.get(name, name == "training")
        for name, position in _SWITCHES[node.target].items()
    )


def _fuses(node: Node, fused_random: bool) -> bool:
    devices = [tensor.device for tensor in nodes.tensors_in(private.dynamo_example(node))]
    return any(map(is_device, devices)) or (fused_random and all(device.type == "cpu" for device in devices))


def _intercepted(function: Callable[..., Any]) -> Callable[..., Any]:
    def attention_with_dropout(*args: Any, **kwargs: Any) -> Any:
        with _Interception():
            return function(*args, **kwargs)

    return attention_with_dropout


class _Interception(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.multi_head_attention_forward:
            with self:
                return private.call_past_mode(func, types, args, kwargs)
        output = _attend(*args, **kwargs) if func is functional.scaled_dot_product_attention else None
        return func(*args, **kwargs) if output is None else output


def _attend(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    if torch.is_autocast_enabled(query.device.type):
        narrow = torch.get_autocast_dtype(query.device.type)
        query, key, value = (x if x.dtype == torch.float64 else x.to(narrow) for x in (query, key, value))
    return dropped_attention.attend(query, key, value, *args, **kwargs)
