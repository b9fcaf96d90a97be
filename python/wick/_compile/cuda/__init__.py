"""Graphs on CUDA tensors, which are compiled where WICK_CUDA is 1.

Their segments hold only loops, gathers and scatters, and become `programs` for the GPU; `lowering` says which
nodes those are. PyTorch runs the rest between them, and `replay` records a steady call as one CUDA graph.
"""

import functools

import torch
from torch.fx import Graph

from wick import _native
from wick._compile import nodes
from wick._reports import startup


def obstacle(device: torch.device) -> str | None:
    """Why a graph with tensors on this device, which is neither the CPU nor Wick's, cannot be compiled."""
    if device.type != "cuda" or torch.version.hip:
        return "wick has no kernels for that device"
    if not startup.is_on("WICK_CUDA"):
        return "WICK_CUDA=1 turns on wick's experimental CUDA kernels"
    return _obstacle_on(device.index or 0)


_obstacle_on = functools.cache(_native.cuda_obstacle)


def devices_in(graph: Graph) -> set[torch.device]:
    tensors = nodes.tensors_in([*map(nodes.example, graph.nodes)])
    return {tensor.device for tensor in tensors if tensor.is_cuda}
