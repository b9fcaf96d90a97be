"""What FSDP programs import. Wick shards through `SpmdFullyShardedDataParallel`."""

import functools
from typing import Any, TypeVar

from torch import nn
from torch.utils.checkpoint import checkpoint

__all__ = ["XlaFullyShardedDataParallel", "checkpoint_module"]

AnyModule = TypeVar("AnyModule", bound=nn.Module)


class XlaFullyShardedDataParallel(nn.Module):
    """Libraries import this name even where they use only its successor."""

    def __init__(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError(
            "Wick has no XlaFullyShardedDataParallel: use SpmdFullyShardedDataParallel from "
            "torch_xla.experimental.spmd_fully_sharded_data_parallel"
        )


def checkpoint_module(module: AnyModule) -> AnyModule:
    """Has the backward pass compute the module's activations again, instead of keeping them."""
    module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
    return module
