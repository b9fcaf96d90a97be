"""Default mode sees every write to a weight; frozen mode folds and packs once."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import wick
from compile_checks import check, compiled, counter

FREEZE = {"freeze": True}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 16, 3)
        self.norm = nn.BatchNorm2d(16)
        self.linear = nn.Linear(16, 32)
        self.norm.running_var.uniform_(0.5, 2)
        self.eval()

    def forward(self, x):
        return self.linear(self.norm(self.conv(x)).relu().mean((2, 3)))


def image(batch=2):
    return torch.randn(batch, 8, 9, 9)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: tensor.mul_(2),
        lambda tensor: tensor.data.mul_(2),
        lambda tensor: tensor.detach().numpy().__imul__(2),
        lambda tensor: setattr(tensor, "data", tensor * 2),
    ],
    ids=["in place", "through .data", "through NumPy", "new memory"],
)
def test_default_mode_sees_a_changed_weight(change):
    net, x = Net(), image()
    steady = compiled(net)
    for tensor in (net.conv.weight, net.norm.running_var, net.linear.weight):
        before = [steady(x) for _ in range(3)][-1]
        change(tensor)
        assert_close(steady(x), net(x))
        assert not torch.allclose(steady(x), before)
    assert counter("weight_packs") == 0


def test_frozen_weights_are_folded_and_packed_once():
    net = Net()
    steady = compiled(net, options=FREEZE)
    steady(image())
    assert counter("weight_packs") > 0
    wick.metrics.reset()
    x = image()
    assert_close(steady(x), net(x))
    assert (counter("weight_packs"), counter("compiles"), counter("executions")) == (0, 0, 1)


def test_shapes_share_the_packed_weights():
    linear = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))
    net = nn.Sequential(linear, nn.Linear(64, 64))
    steady = compiled(net, options=FREEZE)
    for rows in (24, 30, 36):
        x = torch.randn(rows, 64)
        assert_close(steady(x), net(x))
    assert counter("weight_packs") == 2


def test_instances_that_share_a_graph_keep_their_own_weights():
    nets, x = [Net(), Net(), Net()], image()
    nets[2].conv = nets[0].conv
    steady = [compiled(net, options=FREEZE) for net in nets]
    for _ in range(2):
        wick.metrics.reset()
        for net, function in zip(nets, steady, strict=True):
            assert_close(function(x), net(x))
    assert (counter("weight_packs"), counter("executions")) == (0, 3)


def test_frozen_state_dies_with_its_weights():
    survivor, x = Net(), image()
    compiled(survivor, options=FREEZE)(x)
    gc.collect()
    held = wick._native.pool_bytes_in_use()
    net = Net()
    compiled(net, options=FREEZE)(x)
    assert wick._native.pool_bytes_in_use() > held
    memory = weakref.ref(net.conv.weight.untyped_storage())
    del net
    gc.collect()
    assert memory() is None
    assert wick._native.pool_bytes_in_use() == held


def test_a_buffer_that_the_graph_writes_is_not_frozen():
    net, reference = Net().train(), Net().train()
    reference.load_state_dict(net.state_dict())
    steady = compiled(net, options=FREEZE)
    for _ in range(3):
        x = image()
        assert_close(steady(x), reference(x))
    assert_close(net.state_dict(), reference.state_dict())


def test_frozen_weights_made_in_inference_mode():
    with torch.inference_mode():
        net, x = Net(), image()
        assert_close(compiled(net, options=FREEZE)(x), net(x))


def test_pytorchs_guard_filter_goes_with_freezing():
    net, x = Net(), image()
    options = {**FREEZE, "guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}
    assert_close(compiled(net, options=options)(x), net(x))


@pytest.mark.parametrize("rows", [1, 8, 20])
def test_weights_that_a_call_uses_again_and_again_are_read_afresh(rows):
    def recur(x, weight, other):
        for step in range(10):
            gate = x @ weight[40 * (step % 2) :][:40].T
            x = (gate + x @ other).tanh() * (x @ other.T)
            if step == 5:
                other.mul_(0.5)
        return x

    through = compiled(recur)
    for _ in range(2):
        check(recur, torch.randn(rows, 40), torch.randn(80, 40) / 6, torch.randn(40, 40) / 6, through=through)
