"""A frozen model notices every write that PyTorch makes to its weights, and no read costs it a repack."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import wick
from compile_checks import compiled, counter

FREEZE = {"freeze": True}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(24, 80), nn.Linear(80, 8)
        self.norm = nn.BatchNorm1d(80)
        self.eval()

    def forward(self, x):
        return self.second(self.norm(self.first(x)))


def move_to_foreign_memory(net):
    for tensor in (*net.parameters(), *net.buffers()):
        tensor.data = torch.from_numpy(tensor.detach().numpy().copy())


def step_one_row(optimizer):
    def step(net):
        net.first.weight.grad = torch.zeros(80, 24)
        net.first.weight.grad[41] = 1
        optimizer([net.first.weight], lr=0.5, fused=True).step()

    return step


def recalibrate(net):
    net.train()(torch.randn(32, 24) + 3)
    net.eval()


def instance_norm(net):
    nn.functional.instance_norm(torch.randn(2, 80, 5) + 3, net.norm.running_mean, net.norm.running_var)


def offload_and_reload(net):
    storage = net.first.weight.untyped_storage()
    if storage.resizable():
        size = storage.nbytes()
        storage.resize_(0)
        storage.resize_(size)
    net.first.weight.normal_()


def swap(net):
    torch.utils.swap_tensors(net.first.weight, nn.Parameter(torch.randn(80, 24)))


def write_in_another_graph(net):
    compiled(lambda weight: weight[41].add_(1).sum())(net.first.weight)


WRITES = {
    "one element": lambda net: net.first.weight[41, 7].add_(1),
    "load_state_dict": lambda net: net.load_state_dict(Net().state_dict()),
    "new memory": lambda net: setattr(net.first.weight, "data", net.first.weight * 2),
    ".data": lambda net: net.first.weight.data.mul_(2),
    "storage": lambda net: net.first.weight.untyped_storage().copy_(torch.randn(80, 24).untyped_storage()),
    "foreach": lambda net: torch._foreach_neg_([net.first.weight]),
    "out": lambda net: torch.mm(torch.randn(80, 2), torch.randn(2, 24), out=net.first.weight.data),
    "Adam": step_one_row(torch.optim.Adam),
    "SGD": step_one_row(torch.optim.SGD),
    "Adagrad": step_one_row(torch.optim.Adagrad),
    "batch norm": recalibrate,
    "instance norm": instance_norm,
    "offload": offload_and_reload,
    "another graph": write_in_another_graph,
    "swap": swap,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("foreign", [False, True], ids=["own memory", "foreign memory"])
def test_every_write_is_noticed(mode, foreign):
    with mode():
        net, x = Net(), torch.randn(32, 24)
        if foreign:
            move_to_foreign_memory(net)
        frozen = compiled(net, options=FREEZE)
        for name, write in WRITES.items():
            before = frozen(x)
            assert counter("weight_packs") >= 2
            write(net)
            assert not torch.allclose(net(x), before), name
            assert_close(frozen(x), net(x), rtol=1e-4, atol=1e-4, msg=name)


@torch.no_grad()
def test_one_element_written_through_data_is_noticed():
    net, x = Net(), torch.randn(32, 24)
    frozen = compiled(net, options=FREEZE)
    for tensor in (net.first.weight, net.norm.running_var, net.second.bias):
        frozen(x)
        tensor.data.view(-1)[-1] += 1
        assert_close(frozen(x), net(x))


@torch.no_grad()
def test_weights_on_one_storage_all_hear_of_a_write():
    nets, x = [Net(), Net()], torch.randn(32, 24)
    flat = torch.randn(2, 80, 24)
    for net, weight in zip(nets, flat, strict=True):
        net.first.weight.data = weight
    frozen = [compiled(net, options=FREEZE) for net in nets]
    for _ in range(2):
        for net, function in zip(nets, frozen, strict=True):
            assert_close(function(x), net(x))
        flat[1, 3, 3] += 1


@torch.no_grad()
def test_reading_the_weights_packs_nothing_again():
    net, x = Net(), torch.randn(32, 24)
    frozen, plain = compiled(net, options=FREEZE), compiled(net)
    frozen(x), plain(x)
    wick.metrics.reset()
    for read in (net, plain, lambda _: torch.save(net, io.BytesIO()), lambda _: copy.deepcopy(net)):
        read(x)
        frozen(x)
    assert counter("weight_packs") == counter("compiles") == 0


@torch.no_grad()
def test_a_compiled_function_can_free_a_frozen_weight():
    def free(weight):
        weight.untyped_storage().resize_(0)
        return weight.dim()

    net = Net()
    compiled(net, options=FREEZE)(torch.randn(32, 24))
    compiled(free)(net.first.weight)
    net.first.weight.untyped_storage().resize_(net.first.weight.nbytes)
    assert net.first.weight.fill_(1).sum() == 80 * 24


@torch.no_grad()
def test_a_frozen_buffer_can_grow():
    net = Net()
    compiled(net, options=FREEZE)(torch.randn(32, 24))
    assert net.norm.running_mean.resize_(1000).fill_(1).sum() == 1000
    assert net.norm.running_var.resize_as_(torch.empty(1000)).fill_(1).sum() == 1000


@torch.no_grad()
def test_a_graph_with_a_side_effect_freezes_its_weights_and_not_its_inputs():
    linear, square = nn.Linear(24, 80, bias=False), torch.eye(3)
    frozen = compiled(lambda x, y: (y.add_(0).inverse(), linear(x)), options=FREEZE)
    for x in torch.randn(3, 32, 24):
        assert_close(frozen(x, square)[1], linear(x))
    assert counter("weight_packs") == 1


@pytest.mark.parametrize("writes", [False, True], ids=["direct", "through AOTAutograd"])
@torch.no_grad()
def test_only_parameters_and_buffers_are_frozen(writes):
    class Holder(nn.Module):
        def __init__(self):
            super().__init__()
            self.plain, self.inner = torch.randn(80, 24), nn.Module()
            self.inner.register_buffer("buffer", torch.randn(80, 24))

        def forward(self, x):
            x = x.mul_(1) if writes else x
            return x @ self.plain.T, x @ self.inner.buffer.T

    holder, x = Holder(), torch.randn(32, 24)
    plain = holder.plain.numpy()
    frozen = compiled(holder, options=FREEZE)
    frozen(x)
    assert counter("weight_packs") == 1
    plain[3, 3] += 1
    assert_close(frozen(x), holder(x))
