"""Activation checkpointing for a whole module."""

import functools
from typing import TypeVar

from torch import nn
from torch.utils.checkpoint import checkpoint

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def checkpoint_module(module: AnyModule) -> AnyModule:
    """Has the backward pass compute the module's activations again, instead of keeping them."""
    module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
    return module
