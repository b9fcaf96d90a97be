"""What runs when, and what is compiled."""

import gc
import weakref

import pytest
import torch
from torch import nn

import wick
from device_helpers import assert_equal, assert_same, count, pending


def test_nothing_runs_before_a_read(device):
    y = (torch.ones(3, device=device) + 1).exp()[1:]
    assert count("executions") == 0
    y.cpu()
    y.cpu()
    wick.sync()
    assert (count("executions"), count("compiles")) == (1, 1)


def test_a_read_runs_only_what_it_depends_on(device):
    shared = torch.ones(3).to(device).exp()
    first, second = shared + 1, shared * 2
    del shared
    first.cpu()
    assert pending() == 1
    assert_same(second, torch.ones(3).exp() * 2)


def test_dropped_work_never_runs(device):
    x = torch.ones(3).to(device)
    for _ in range(5000):
        x = x.sin()
    del x
    assert pending() == 0


@pytest.mark.slow
def test_an_optimizer_of_thousands_of_parameters_is_not_lowered_again(device, monkeypatch):
    parameters = [torch.ones(2).to(device).requires_grad_() for _ in range(6000)]
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    optimizer = torch.optim.AdamW(parameters, 0.25, weight_decay=0)
    optimizer.step()
    monkeypatch.setattr(wick._ops, "lower", None)
    optimizer.step()
    assert parameters[-1].tolist() == pytest.approx([0.5, 0.5])


def test_an_optimizers_step_keeps_none_of_its_callers_tensors(device):
    weight = torch.ones(2).to(device).requires_grad_()
    optimizer = torch.optim.SGD([weight])

    def step():
        loss = weight.sum()
        optimizer.step()
        return weakref.ref(loss)

    step()
    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()


def test_a_seen_signature_is_not_lowered_again(device, monkeypatch):
    x = torch.ones(7, 3, device=device)
    x.add(1.5, alpha=2)
    monkeypatch.setattr(wick._ops, "lower", None)
    assert_equal(x.add(2.5, alpha=3), torch.full((7, 3), 8.5))


def test_numbers_cause_no_compile(device):
    x = torch.randn(5)
    lazy = x.to(device)
    for i in range(2, 8):
        step = lambda t: (t * (i / 7) + i).clamp(max=i + 0.25) / torch.tensor(i)  # noqa: B023, E731
        assert_same(step(lazy), step(x))
    assert count("compiles") == 1


def test_a_moving_slice_stops_compiling(device):
    expected, rows = torch.zeros(2, 20, 4), torch.randn(20, 2, 4)
    cache, lazy_rows = expected.to(device), rows.to(device)
    for i in range(20):
        expected[:, i] = rows[i] * 2
        cache[:, i] = lazy_rows[i] * 2
        wick.sync()
    assert_equal(cache, expected)
    assert count("compiles") == 2


def test_unchanged_weights_are_packed_once(device):
    layer, x = nn.Linear(64, 64).requires_grad_(False), torch.randn(32, 64)
    weight, bias = layer.weight.to(device), layer.bias.to(device)
    outputs = [nn.functional.linear(x.to(device), weight, bias).cpu() for _ in range(5)]
    assert count("weight_packs") == 1
    assert torch.equal(outputs[0], outputs[-1])

    writes = [lambda w: w.data.mul_(2), lambda w: w[3].zero_(), lambda w: w.lgamma_().clamp_(max=1)]
    for write in [*writes, lambda w: w.view(torch.int32).bitwise_xor_(-(2**31))]:
        write(weight)
        write(layer.weight)
        for _ in range(3):
            assert_same(nn.functional.linear(x.to(device), weight, bias), layer(x), rtol=1e-4, atol=1e-4)


def test_a_loop_without_sync_reaches_a_steady_state(device):
    expected, factor = torch.ones(100, dtype=torch.float64), torch.rand(100, dtype=torch.float64)
    x, lazy_factor, most_pending = expected.to(device), factor.to(device), 0
    for i in range(10_000):
        expected = expected * factor + i
        x = x * lazy_factor + i
        most_pending = max(most_pending, pending())
    assert_same(x, expected)
    assert count("compiles") <= 5
    assert count("automatic_barriers") > 0
    assert most_pending <= 8192


def test_a_loop_with_a_long_body_is_cut_at_the_same_place(device):
    x, compiles = torch.zeros(4).to(device), []
    for _ in range(60):
        for i in range(1, 38):
            for _ in range(i):
                x = x + 1
            x = -x
        compiles.append(count("compiles"))
    assert 0 < compiles[25] == compiles[-1] <= 3
    assert x.tolist() == [0] * 4


def test_inputs_that_pile_up_force_a_barrier(device):
    batch, total = torch.ones(1 << 20), torch.zeros((), device=device)
    start, most = wick._native.pool_bytes_in_use(), 0
    for _ in range(100):
        total += batch.to(device).mean()
        most = max(most, wick._native.pool_bytes_in_use() - start)
    assert total.item() == 100
    assert most < 48 << 20
    assert count("compiles") <= 3


def test_memory_is_returned_when_tensors_die(device):
    start = wick._native.pool_bytes_in_use()
    x = torch.ones(1000, 100).to(device)
    y = (x @ x.T)[:, :9].unique(dim=0) + (x @ x.T).unique()
    wick.sync()
    assert wick._native.pool_bytes_in_use() > start
    del x, y
    assert wick._native.pool_bytes_in_use() <= start


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "mobilenet_v2"])
def test_a_vision_model_is_one_program(device, name):
    model, x = pytest.importorskip("torchvision.models").get_model(name).eval(), torch.randn(1, 3, 64, 64)
    with torch.no_grad():
        expected = model(x)
        model.to(device)
        for _ in range(3):
            assert_same(model(x.to(device)), expected, rtol=1e-4, atol=1e-4)
    assert (count("compiles"), count("executions"), wick.metrics.fallbacks()) == (1, 3, {})
