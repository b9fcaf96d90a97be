"""Sharded checkpoints. PyTorch's default planners already go through Wick's tensors shard by shard."""

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner as SPMDLoadPlanner
from torch.distributed.checkpoint import DefaultSavePlanner as SPMDSavePlanner

__all__ = ["SPMDLoadPlanner", "SPMDSavePlanner", "prime_optimizer"]


def prime_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Takes a step with gradients of zero, so that there is state to load into. Weight decay still acts."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    optimizer.step()
    optimizer.zero_grad()
    return optimizer
