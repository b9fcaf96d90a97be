"""Every allocation in C fails once: each, the first time that it is reached through a new chain of calls.

The failure must be a MemoryError, after which the same call works and no tensor has changed. `make coverage`
lists the allocations that this file does not reach.
"""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import wick
from wick import _native, spmd
from wick._device.capture import Capture
from wick.spmd import _devices

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def failing(fresh_dynamo):
    wick.device()
    before = _native.fail_new_allocations(True)
    yield
    after = _native.fail_new_allocations(False)
    print(f"{after - before} allocations failed, {after} so far")
    assert after > 0


def is_lack_of_memory(error):
    """Dynamo wraps what a backend raises."""
    return isinstance(error, MemoryError) or isinstance(getattr(error, "inner_exception", None), MemoryError)


def persist(call, *arguments):
    while True:
        before = _native.fail_new_allocations(True)
        try:
            return call(*arguments)
        except Exception as error:
            if not is_lack_of_memory(error) or _native.fail_new_allocations(True) == before:
                raise


def moved(tensor):
    return persist(tensor.to, wick.device())


def read(*tensors):
    return [persist(tensor.detach().cpu) for tensor in tensors]


class Mixed(nn.Module):
    """Has something for every pass."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(2, 16), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.places = nn.Embedding(64, 16)
        self.projections = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        self.head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 96), nn.GELU(), nn.Linear(96, 5))

    def forward(self, images, labels):
        x = self.stem(images).flatten(2).mT + self.places(torch.arange(64, device=images.device))
        query, key, value = (projection(x)[:, None] for projection in self.projections)
        spelled = (query @ key.mT / 4).softmax(-1) @ value
        fused = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = torch.cat([spelled, -fused], -1).cumsum(2).tanh()
        return functional.cross_entropy(self.head(x).mean((1, 2)), labels)


def batch(size):
    return torch.randn(size, 3, 16, 16), torch.randint(5, (size,))


def loss_and_gradients(function, model, *inputs):
    loss = function(*inputs)
    return loss, *torch.autograd.grad(loss, list(model.parameters()))


def on_the_device(model):
    twin = copy.deepcopy(model)
    persist(twin.to, wick.device())
    return twin


def test_a_model_on_the_device():
    model = Mixed()
    twin = on_the_device(model)
    for inputs in (batch(4), batch(4), batch(8)):
        results = persist(loss_and_gradients, twin, twin, *map(moved, inputs))
        persist(wick.sync)
        assert_close(read(*results), list(loss_and_gradients(model, model, *inputs)), rtol=1e-4, atol=1e-4)
    assert_close(read(*twin.parameters()), list(model.parameters()), rtol=0, atol=0)


@pytest.mark.slow
def test_a_compiled_model():
    """Dynamo traces again after most failures."""
    model = Mixed()
    function = torch.compile(model, backend="wick", dynamic=True)
    for inputs in (batch(4), batch(6), batch(4)):
        results = persist(loss_and_gradients, function, model, *inputs)
        assert_close(results, loss_and_gradients(model, model, *inputs), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_frozen_weights_and_writes_to_arguments():
    model = nn.Sequential(nn.Linear(96, 96), nn.BatchNorm1d(96), nn.Linear(96, 4)).eval()

    def add_to(total, x):
        total[1].add_(model(x).sum(0))

    function = torch.compile(add_to, backend="wick", options={"freeze": True})
    actual, expected = torch.zeros(2, 4), torch.zeros(2, 4)
    for x in torch.randn(3, 100, 96):
        persist(function, actual, x)
        add_to(expected, x)
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


WRITES = [
    lambda x: x.T[1].add_(1),
    lambda x: x.mul_(x.flip(0)),
    lambda x: x.view(torch.int32)[0].add_(1),
    lambda x: x.index_add_(0, x.new_zeros(2, dtype=torch.long), x[:2].clone()),
    lambda x: x[2].copy_(x.view(-1).unique(dim=0)[:128]),
    lambda x: x[3].copy_(torch.ones(128)),
    lambda x: x[4, :2].copy_(torch.stack([x[0, :2]] * 40).sum(0)),
    lambda x: x.as_strided((3, 3), (7, 130), 5).fill_(2),
    lambda x: x.resize_(130, 128)[128:].zero_(),
]


def test_each_write_on_the_device_happens_once():
    expected = torch.arange(128.0 * 128).view(128, 128)
    actual = moved(expected)
    for write in WRITES * 2:
        persist(write, actual)
        write(expected)
    assert_close(read(actual), [expected])


def test_automatic_barriers_and_failed_checks():
    total = moved(torch.zeros(3))
    for _ in range(8300):
        persist(total.add_, 1)
    persist(total.index_fill_, 0, persist(moved(torch.tensor([7.0])).long), 0)
    with pytest.raises(IndexError):
        persist(wick.sync)
    assert read(total)[0].tolist() == [8300] * 3


@torch.no_grad()
def test_repeated_layers_of_changing_sizes():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh()) for _ in range(40)))
    twin = on_the_device(model)
    for x in (torch.randn(rows, 8) for rows in range(2, 8)):
        assert_close(read(persist(twin, moved(x))), [model(x)], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_sharded_model(compiles):
    persist(_devices.configure, 4)
    try:
        model, inputs, mesh = Mixed(), batch(6), persist(spmd.Mesh, [2, 0, 1, 3], (2, 2))
        twin, (images, labels) = on_the_device(model), map(moved, inputs)
        persist(spmd.mark_sharding, images, mesh, (0, None, 1, None))
        persist(spmd.mark_sharding, twin.head[1].weight, mesh, (1, 0))
        persist(spmd.mark_sharding, twin.places.weight, mesh, ((0, 1), None))
        function = torch.compile(twin.head, backend="wick") if compiles else twin
        inputs, given = (
            ([torch.ones(4, 32)], [moved(torch.ones(4, 32))]) if compiles else (inputs, (images, labels))
        )
        assert_close(
            read(persist(function, *given)),
            [(model.head if compiles else model)(*inputs)],
            rtol=1e-4,
            atol=1e-4,
        )
        assert len(persist(spmd.local_shards, images)) == 4
        assert_close(read(*twin.parameters()), list(model.parameters()), rtol=0, atol=0)
    finally:
        persist(_devices.configure, 1)


def test_the_debugging_tools(tmp_path):
    def profiled():
        with wick.profile(tmp_path / "profile.html"):
            return (x @ x).relu().cpu()

    x = moved(torch.ones(9, 9))
    assert "barrier" in str(persist(wick.explain, lambda: (x + 1).sum().item())).lower()
    with contextlib.redirect_stdout(None):
        assert persist(profiled)[0, 0] == 9


def test_labelled_steps_and_pieces(monkeypatch):
    def rotated(x):
        return x * 3 + torch.cat([-x[:, 24:], x[:, :24]], 1) * x

    monkeypatch.setenv("WICK_DEBUG", "times")
    x = torch.randn(5, 48)
    assert_close(read(persist(rotated, moved(x))), [rotated(x)])


def test_the_memory_plan_of_a_long_program():
    x = torch.randn(3)
    actual = moved(x)
    for _ in range(2100):
        actual = persist(actual.cummax, 0).values
    assert_close(read(actual), [x.cummax(0).values])


def test_capturing_pending_work():
    pending = persist(moved(torch.ones(3)).exp)
    assert persist(Capture, [pending]).outline() == ("f32[3] aten::exp",)
    assert_close(read(pending), [torch.ones(3).exp()])


def test_joining_other_processes():
    assert persist(_devices.configure, 2, 0, object()).count == 2
    persist(_devices.configure, 1)
