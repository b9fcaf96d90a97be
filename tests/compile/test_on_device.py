"""`torch.compile` on the lazy device's tensors."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import wick
from compile_checks import compiled, counter


@pytest.fixture
def device():
    device = wick.device()
    wick.sync()
    return device


def test_a_call_traces_nothing_and_leaves_nothing_pending(device):
    function, x = compiled(lambda x: (x.t() @ x).relu()[1:]), torch.randn(4, 3)
    on_device = x.to(device)
    function(on_device)
    wick.metrics.reset()
    result = function(on_device)
    assert counter("recorded_ops") <= 1  # the whole graph
    assert (counter("compiles"), counter("executions")) == (0, 1)
    wick.sync()
    assert counter("executions") == 1
    assert result.device == on_device.device
    assert_close(result.cpu(), (x.t() @ x).relu()[1:])


def test_a_call_runs_only_what_its_inputs_have_pending(device):
    function, x = compiled(lambda x: x + 1), torch.ones(3).to(device)
    function(x)
    unrelated, needed = x * 5, x * 2
    wick.metrics.reset()
    result = function(needed)
    assert counter("executions") == 2
    assert (result.tolist(), needed.tolist(), counter("executions")) == ([3] * 3, [2] * 3, 2)
    assert (unrelated.tolist(), counter("executions")) == ([5] * 3, 3)


def test_writes_show_through_views(device):
    x = torch.zeros(2, 3).to(device)
    row = x[1]
    compiled(lambda x, y: x.add_(y))(x[:, 1:], torch.tensor(2.0))
    assert row.tolist() == [0, 2, 2]


def test_fallbacks_and_moves_between_devices(device):
    def function(x, y):
        return torch.matrix_exp(x + (y * 2).to(x.device)).cpu() + y

    x, y = torch.randn(2, 3, 3)
    assert_close(compiled(function)(x.to(device), y), function(x, y))
    assert wick.metrics.fallbacks() == {"aten::linalg_matrix_exp": 1}


def test_sizes_and_numbers_that_change(device):
    function = compiled(lambda x, rate: x.flatten() * rate / x.shape[0], dynamic=True)
    for rows, rate in ((2, 0.5), (4, 0.25), (4, 3.0)):
        x = torch.randn(rows, 3)
        assert_close(function(x.to(device), rate).cpu(), x.flatten() * rate / rows)


def test_random_values_come_from_the_devices_generator(device):
    function, x = compiled(lambda x: F.dropout(x, 0.5)), torch.ones(200).to(device)
    torch.manual_seed(1)
    first, second = function(x).cpu(), function(x).cpu()
    torch.manual_seed(1)
    assert torch.equal(function(x).cpu(), first) and not torch.equal(first, second)


def test_training(device):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
    moved, x = copy.deepcopy(model).to(device), torch.randn(4, 3, 8, 8)
    model(x).square().mean().backward()
    compiled(moved)(x.to(device)).square().mean().backward()
    assert_close([p.grad.cpu() for p in moved.parameters()], [p.grad for p in model.parameters()])
    assert_close([buffer.cpu() for buffer in moved.buffers()], [*model.buffers()])
    assert wick.metrics.fallbacks() == {}
