"""Moving the tensors inside nested data between the CPU and the device."""

from collections.abc import Mapping
from typing import Any

import torch

from torch_xla.utils.utils import for_each_instance, for_each_instance_rewrite
from wick import _device


def is_xla_tensor(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.device.type == "xla"


def to_cpu(data: Any, convert: bool = True) -> Any:
    """Runs what the device tensors have pending, as one program, and with `convert` copies them out."""
    tensors: list[torch.Tensor] = []
    for_each_instance(data, is_xla_tensor, tensors.append)
    _device.materialize(tensors)
    return for_each_instance_rewrite(data, is_xla_tensor, _cpu_copy) if convert else data


def _cpu_copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().cpu()
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(copy, tensor.requires_grad)
    return copy.requires_grad_(tensor.requires_grad)


def to_device(data: Any, device: torch.device | str, sharding: Any = None) -> Any:
    """`sharding` is a ShardingSpec, for each tensor of its rank, or for a dict a dict of them."""
    if isinstance(sharding, Mapping):
        if not isinstance(data, Mapping):
            raise ValueError(f"input_sharding is a dict, so a batch must be one, not a {type(data).__name__}")
        return {key: to_device(part, device, sharding.get(key)) for key, part in data.items()}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        moved = tensor.detach().to(device)
        if sharding is not None and len(sharding.partition_spec) == moved.dim():
            sharding.apply(moved)
        return moved.requires_grad_(tensor.requires_grad)

    return for_each_instance_rewrite(data, lambda item: isinstance(item, torch.Tensor) and item.is_cpu, move)
