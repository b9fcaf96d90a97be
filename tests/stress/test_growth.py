"""Memory that must be given back, or must not grow faster than the job."""

import mmap
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import wick


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_empty_cache_returns_the_memory_of_freed_tensors():
    large = torch.ones(32 << 20, device=wick.device()).cumsum_(0)
    wick.sync()
    before = resident_bytes()
    del large
    torch.wick.empty_cache()
    assert before - resident_bytes() > 120 << 20


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_computed_again_and_not_kept(reentrant):
    def layer():
        return torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 16))

    blocks = torch.nn.Sequential(*(layer() for _ in range(4))).to(wick.device())
    x = torch.randn(8, 16).to(wick.device()).requires_grad_()

    def step(run):
        x.grad, y = None, x
        for block in blocks:
            y = run(block, y)
        y.square().mean().backward()
        wick.sync()

    def products(run):
        with wick.profile(None) as profile:
            step(run)
        return sum(kernel.name.count("matmul") for kernel in profile.kernels), x.grad.cpu()

    kept, expected = products(lambda block, y: block(y))
    again, gradient = products(lambda block, y: checkpoint(block, y, use_reentrant=reentrant))
    assert again >= kept + 4
    assert torch.equal(gradient, expected)


def test_slices_gradients_are_added_in_place_to_a_total_from_an_earlier_program():
    x = torch.randn(64, 512)
    total = torch.full_like(x, -0.0)

    def add_rows(total, x):
        for i in range(len(x)):
            total = total + torch.ops.aten.select_backward(x[i], x.shape, 0, i)
        return total

    arguments = total.to(wick.device()), x.to(wick.device())
    with wick.profile(None) as profile:
        result = add_rows(*arguments).cpu()
    assert torch.equal(result, add_rows(total, x))
    assert sum(kernel.bytes for kernel in profile.kernels) < 200 * x.nbytes
    assert sum(kernel.flops for kernel in profile.kernels) < 8 * x.numel()
