"""Marks on the device: what they survive, and that the work is really split."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import wick
from spmd_helpers import assert_holds, last_costs, line, on_devices, sharded, square
from wick import spmd

pytestmark = pytest.mark.usefixtures("devices")


@on_devices(2, 4, 8)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_column_then_row_mlp_has_one_all_reduce_and_shares_its_multiplies(devices, compiled):
    model, x = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)), torch.randn(2, 8, 32)
    split = copy.deepcopy(model).to(wick.device())
    spmd.mark_sharding(split[0].weight, line(), ("x", None))
    spmd.mark_sharding(split[2].weight, line(), (None, "x"))
    with torch.no_grad():
        result = (torch.compile(split, backend="wick") if compiled else split)(x.to(wick.device()))
    wick.sync()
    costs = last_costs()
    assert [cost.counts for cost in costs] == [{"all_reduce": 1}] * devices
    assert [cost.multiplies for cost in costs] == [2 * 16 * 32 * 128 // devices] * devices
    assert_close(result.cpu(), model(x))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    ("batch", "spec"), [(8, ("x", None, None)), (3, ("x", None, None)), (8, (None, "x", None))]
)
def test_a_recurrent_layer_is_split_by_its_batch(kind, batch, spec):
    layer, x = (
        kind(3, 5, 2, bidirectional=True, batch_first=True).requires_grad_(False),
        torch.randn(batch, 4, 3),
    )
    expected = layer(x)
    actual = layer.to(wick.device())(sharded(x, line(), *spec))
    wick.sync()
    if (batch, spec[0]) == (8, "x"):
        assert [cost.counts for cost in last_costs()] == [{}] * 4
    assert_close(actual, expected, check_device=False)


def test_a_result_has_the_sharding_that_propagates_to_it():
    x, w = torch.randn(4, 6, 5), torch.randn(8, 5)
    result = nn.functional.linear(sharded(x, square(), "x", None, None), sharded(w, square(), "y", None))
    assert_holds(result, x @ w.T, (2, 1, 2))
    assert_holds(result.transpose(0, 1), (x @ w.T).transpose(0, 1), (1, 2, 2))
    assert spmd.sharding_of(result.sum()) is None


def test_a_mark_outlasts_every_kind_of_write():
    expected = torch.randn(6, 7)
    tensor = sharded(expected, square(), "x", "y")
    other = torch.randn(6, 7)
    for write in [
        lambda t: t.mul_(2),
        lambda t: t[1].add_(1),
        lambda t: t.view(-1).sub_(3),
        lambda t: t.T.copy_(t.T * 2),
        lambda t: t.copy_(other),
        lambda t: t.view(torch.int32).bitwise_and_(-2),
        lambda t: torch.fft.irfft(torch.fft.rfft(t), 7, out=t),
        lambda t: t.polygamma_(33).nan_to_num_().clamp_(-1, 1),  # a fallback
        lambda t: t.fill_(4),
    ]:
        write(expected)
        write(tensor)
        assert_holds(tensor, expected, (2, 2))
        assert [shard.data.numel() for shard in spmd.local_shards(tensor)] == [12, 9, 12, 9]


def test_reading_gathers_a_copy_and_leaves_the_shards():
    expected = torch.randn(8, 8)
    result = sharded(expected, line(), "x", None) + 1
    file = io.BytesIO()
    torch.save(result, file)
    assert_close(torch.load(io.BytesIO(file.getvalue())), expected + 1)
    assert_close(torch.linalg.det(result).cpu(), torch.linalg.det(expected + 1))
    assert result[5, 2].item() == (expected + 1)[5, 2].item()
    assert f"{expected[7, 7] + 1:.4f}" in repr(result)
    assert_holds(result, expected + 1, (4, 1))


def test_a_change_of_sharding_at_any_time_gives_the_right_result():
    x, w = torch.randn(6, 10), torch.randn(10, 7)
    on_device, weight = x.to(wick.device()), sharded(w, square(), "x", None)
    for spec in [("x", "y"), ("y", None), None, (None, ("x", "y")), (None, None), ("x", "y")]:
        earlier = on_device @ weight
        if spec:
            spmd.mark_sharding(on_device, square(), spec)
        else:
            assert spmd.sharding_of(spmd.clear_sharding(on_device)) is None
        assert_close(earlier.cpu(), x @ w)
        on_device += 1
        x += 1
        assert_close((on_device @ weight).cpu(), x @ w)


def test_copies_keep_the_sharding_and_are_independent():
    expected = torch.randn(4, 4)
    tensor = sharded(expected, line(), None, "x")
    cloned, deep = tensor.clone(), copy.deepcopy(tensor)
    tensor.zero_()
    assert_holds(cloned, expected, (1, 4))
    assert_holds(deep.copy_(torch.ones(4, 4)), torch.ones(4, 4), (1, 4))
    assert_holds(torch.full_like(tensor, 2), torch.full((4, 4), 2.0), (1, 4))
    spmd.local_shards(cloned)[0].data.zero_()
    assert_holds(spmd.mark_sharding(cloned, line(), ("x", None)), expected, (4, 1))
    assert_holds(tensor, torch.zeros(4, 4), (1, 4))


def test_a_mark_on_a_part_splits_the_work_on_that_part():
    whole, w = torch.randn(8, 12), torch.randn(4, 4)
    on_device = whole.to(wick.device())
    part = spmd.mark_sharding(on_device[:, 4:8], line(), ("x", None))
    on_device += 1
    result = part @ w.to(wick.device())
    wick.sync()
    assert [cost.multiplies for cost in last_costs()] == [2 * 4 * 4] * 4
    assert_holds(result, (whole + 1)[:, 4:8] @ w, (4, 1))
    assert_holds(part, (whole + 1)[:, 4:8], (4, 1))


def test_gradients_are_split_as_their_tensors_are():
    w, x = torch.randn(8, 6, requires_grad=True), torch.randn(4, 8)
    weight, activation_gradients = sharded(w, square(), None, ("x", "y")), []
    for _ in range(2):
        hidden = spmd.mark_sharding(x.to(wick.device()) @ weight, square(), ("x", None))
        hidden.register_hook(activation_gradients.append)
        hidden.tanh().sum().backward()
        (x @ w).tanh().sum().backward()
        assert_holds(weight.grad, w.grad, (1, 4))
    assert_holds(activation_gradients[0], 1 - (x @ w).tanh() ** 2, (2, 1))
    spmd.clear_sharding(weight).grad = None
    weight.sum().backward()
    assert spmd.sharding_of(weight.grad) is None


def test_a_weight_that_is_marked_before_it_is_drawn_is_never_whole():
    def draw():
        torch.manual_seed(3)
        return nn.Linear(512, 512, device=wick.device()).weight

    weight = spmd.mark_sharding(draw(), line(), ("x", None))
    wick.sync()
    for cost in last_costs():
        assert cost.counts == {}
        assert cost.temporary_bytes < weight.nbytes / 4
    assert torch.equal(weight.cpu(), draw().cpu())


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}])
def test_training_splits_the_optimizer_state_and_settles(options):
    model, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)), torch.randn(8, 8)
    split = copy.deepcopy(model).to(wick.device())
    for weight in split.parameters():
        spmd.mark_sharding(weight, line(), ("x", None)[: weight.dim()])
    optimizers = [torch.optim.AdamW(each.parameters(), **options) for each in (model, split)]
    for step in range(5):
        if step == 3:
            wick.metrics.reset()
        for each, optimizer, batch in zip(
            (model, split), optimizers, (x, sharded(x, line(), "x", None)), strict=True
        ):
            each(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert wick.metrics.counters()["compiles"] == 0
    assert wick.metrics.counters()["executions"] == 2
    assert_holds(split[0].weight, model[0].weight, (4, 1))
    moments = [
        optimizer.state[each[0].weight]["exp_avg"]
        for each, optimizer in zip((model, split), optimizers, strict=True)
    ]
    assert_holds(moments[1], moments[0], (4, 1))


def test_a_bad_index_on_one_device_raises_and_loses_nothing():
    table = torch.randn(5, 4)
    weight = sharded(table, line(), None, "x")
    weight += weight[sharded(torch.tensor([0, 1, 2, 9]), line(), "x")].sum()
    with pytest.raises(IndexError, match="9"):
        wick.sync()
    assert_holds(weight, table, (1, 4))
