"""Graphs that skip AOTAutograd, and those that must not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from compile_checks import check, compiled, double
from wick import _torch_private as private
from wick._compile import recording


@pytest.fixture
def autograd_traces(monkeypatch):
    traces, original = [], private.aot_autograd
    monkeypatch.setattr(private, "aot_autograd", lambda *a, **k: traces.append(1) or original(*a, **k))
    return traces


def write_to_a_view_whose_base_is_dead(x):
    y = (x * 2).view(-1)
    y += 1
    return y.relu_()


def write_between_two_reads(x):
    y = x * 2
    before = y + 1
    return before, y.mul_(y), y + 1


def write_that_shows_through_a_view(x):
    y = x * 2
    row = y[0]
    y.add_(1)
    return row + 0


def write_through_a_view(x):
    y = x * 2
    y[0].zero_()
    return y


def write_to_the_same_tensor_by_another_name(x):
    y = x * 2
    y.contiguous().float().add_(1)
    return y


DIRECT = {
    "views as results": lambda x: (x.t(), (x + 1)[1:, None], x.T.contiguous()),
    "several results": lambda x: (x.max(0)[1], *x.split(3), x.chunk(2, 1)[1] * 2),
    "equal calls on other tensors": lambda x: (x + 1) * (x + 2) + (x + 3) * (x + 3),
    "numbers of other types": lambda x: (x.long() * 2, x.long() * 2.0, x * 0.0, (x * -0.0).reciprocal()),
    "a constant": lambda x: x + torch.tensor([1.0, 2, 3, 4]),
    "random values": lambda x: (torch.rand(3), x + torch.randn_like(x))[1],
    "sizes": lambda x: (x.reshape(x.shape[0] // 2, -1) / x.numel(), x.shape[1] * 3),
    "a dead base": write_to_a_view_whose_base_is_dead,
    "a write between reads": write_between_two_reads,
    "another name": write_to_the_same_tensor_by_another_name,
}
THROUGH_AUTOGRAD = {
    "a view that sees a write": write_that_shows_through_a_view,
    "a write through a view": write_through_a_view,
    "a write to an input": lambda x: x.add_(1) * 2,
    "a write that rounds": lambda x: x.half().add_(x * 0.001),
    "a write from its own memory": lambda x: (y := x * 2)[:2].add_(y[2:]),
    "a change of shape": lambda x: (x + 1).unsqueeze_(0),
    "an out argument": lambda x: torch.add(x, 1, out=torch.empty_like(x)),
    "running statistics": lambda x: (F.batch_norm(x, m := x[0] * 1, x[1].abs(), training=True), m),
    "dropout": lambda x: F.dropout(x, 0.5),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", DIRECT)
def test_a_simple_graph_is_traced_directly(name, dynamic, autograd_traces):
    check(DIRECT[name], torch.randn(6, 4), through=compiled(DIRECT[name], dynamic=dynamic))
    assert not autograd_traces


@pytest.mark.parametrize("name", THROUGH_AUTOGRAD)
def test_another_graph_goes_through_autograd(name, autograd_traces):
    check(THROUGH_AUTOGRAD[name], torch.randn(4, 4))
    assert autograd_traces


def test_a_custom_op_goes_through_autograd(autograd_traces):
    check(lambda x: double(x) + 1, torch.randn(3), fallbacks={"wick_test::double": 1})
    assert autograd_traces


def test_a_result_that_needs_a_gradient_gets_one():
    x = torch.ones(3, requires_grad=True)
    assert compiled(lambda x: x * 2)(x).requires_grad
    with torch.no_grad():
        assert not compiled(lambda x: x * 2)(x).requires_grad


def test_equal_layers_are_recorded_once(monkeypatch, autograd_traces):
    calls, record = [], recording.record
    monkeypatch.setattr(recording, "record", lambda *arguments: calls.append(1) or record(*arguments))
    model = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(4, 4), nn.ReLU(inplace=True))))
    with torch.no_grad():
        check(model, torch.randn(2, 3, 4))
    assert (len(calls), autograd_traces) == (2, [])


def test_symbolic_sizes_cross_a_graph_break():
    def function(x):
        y = x + 1
        torch._dynamo.graph_break()
        return y * 2

    traces, x = CompileCounterWithBackend("wick"), torch.randn(4)
    torch._dynamo.mark_dynamic(x, 0)
    steady = torch.compile(function, backend=traces)
    for each in (x, torch.randn(7)):
        check(function, each, through=steady)
    assert traces.frame_count == 2
