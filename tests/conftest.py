"""Fixtures for every Python test."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import wick

# At its first use, autograd starts a thread for each device, and a forked child can then run no backward.
# Tracing makes up a CUDA device, so that use must come before any test.
torch.zeros((), requires_grad=True).backward()


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    wick.metrics.reset()


@pytest.fixture
def fresh_dynamo():
    """Dynamo remembers which sizes and numbers of a function have changed, and limits its recompiles."""
    torch.compiler.reset()


def run_compiled(function, *arguments):
    torch.compiler.reset()
    return torch.compile(function, backend="wick", fullgraph=True)(*arguments)


def run_on_device(function, *arguments):
    device = wick.device()
    moved = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), arguments)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), function(*moved))


@pytest.fixture(params=["compile", "device"])
def run(request):
    """`run(function, *cpu_arguments)` gives the function's results on the CPU, through each front end."""
    return run_compiled if request.param == "compile" else run_on_device


@pytest.fixture
def on_device():
    """As `run`, for sweeps of a lowering that both front ends share: the device alone is much quicker."""
    return run_on_device
