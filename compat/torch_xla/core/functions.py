"""Collectives for model parallelism, where every replica goes on to compute the same loss.

The gradient of the result is then the same everywhere, so these pass it back without a collective.
"""

from typing import Any

import torch
from torch import Tensor

from torch_xla import runtime
from torch_xla.core import xla_model as xm


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, reduce_type: str, groups: Any) -> Tensor:
        result: Tensor = xm.all_reduce(reduce_type, value, groups=groups)
        ctx.reduce_type = reduce_type
        ctx.save_for_backward(value, result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        value, result = ctx.saved_tensors
        if ctx.reduce_type == xm.REDUCE_MUL:
            gradient = gradient * torch.where(value == 0, 0, result / value)
        elif ctx.reduce_type != xm.REDUCE_SUM:
            gradient = torch.where(value == result, gradient, 0)
        return gradient, None, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, dim: int) -> Tensor:
        ctx.dim, ctx.shape = dim, value.shape
        result: Tensor = xm.all_gather(value, dim)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        parts = gradient.tensor_split(runtime.world_size(), ctx.dim)
        return parts[runtime.global_ordinal()].reshape(ctx.shape), None


def all_reduce(reduce_type: str, value: Tensor, scale: float = 1.0, groups: Any = None) -> Tensor:
    result: Tensor = _AllReduce.apply(value, reduce_type, groups)
    return result if scale == 1 else result * scale


def all_gather(value: Tensor, dim: int = 0) -> Tensor:
    result: Tensor = _AllGather.apply(value, dim)
    return result
