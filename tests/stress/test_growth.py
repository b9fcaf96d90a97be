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
        return sum(kernel.name.count("matmul") * kernel.calls for kernel in profile.kernels), x.grad.cpu()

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


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_share_one_backward_program(reentrant):
    def gradients(device, depth):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(24, 24).to(device) for _ in range(depth)]
        y = torch.randn(5, 24).to(device).requires_grad_()
        for layer in layers:
            y = checkpoint(lambda t, layer=layer: layer(t).sin(), y, use_reentrant=reentrant)
        y.square().sum().backward()
        return torch.stack([layer.weight.grad for layer in layers]).cpu()

    wick.metrics.reset()
    torch.testing.assert_close(gradients(wick.device(), 12), gradients("cpu", 12))
    assert wick.metrics.counters()["executions"] >= 12
    assert wick.metrics.counters()["compiles"] <= 6


def test_a_very_deep_model_trains_in_pieces_that_share_programs():
    def trained(device):
        torch.manual_seed(0)
        layers = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)) for _ in range(260)]
        model = torch.nn.Sequential(*layers).to(device)
        optimizer = torch.optim.Adam(model.parameters(), eps=1.0, foreach=True)
        x = torch.randn(3, 4).to(device)
        for layer in model:
            x = x + 0.1 * layer(x).tanh()
        x.square().sum().backward()
        optimizer.step()
        return torch.cat([optimizer.state[p]["exp_avg"].cpu().flatten() for p in model.parameters()]), [
            p.detach().cpu() for p in model.parameters()
        ]

    wick.metrics.reset()
    torch.testing.assert_close(trained(wick.device()), trained("cpu"), rtol=1e-2, atol=1e-4)
    counters = wick.metrics.counters()
    assert counters["executions"] > counters["compiles"] > 2
    assert wick.metrics.fallbacks() == {}


def test_long_lists_are_lowered_in_parts():
    lists = [
        [torch.full((2,), float(i), device=device) for i in range(600)] for device in (wick.device(), "cpu")
    ]
    results = []
    for tensors in lists:
        torch._foreach_mul_(tensors, [float(i % 7) for i in range(600)])
        torch._foreach_add_(tensors[1:], tensors[:-1])  # each reads what the one before it wrote
        results.append(torch.stack(torch._foreach_add(tensors, tensors, alpha=2)).cpu())
    assert torch.equal(*results)
    with pytest.raises(RuntimeError, match="same number of tensors"):
        torch._foreach_add_(lists[0], lists[0][1:])


def test_a_very_long_update_is_one_program_so_that_it_can_be_dropped_whole():
    weights = [torch.ones(2, device=wick.device(), requires_grad=True) for _ in range(2000)]
    optimizer = torch.optim.Adam(weights, 0.5)
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    wick.sync()
    wick.metrics.reset()
    optimizer.step()
    assert wick.metrics.counters()["executions"] == 1
    assert weights[-1].tolist() == pytest.approx([0.5, 0.5])
