"""`torch.compile(optimizer.step)`."""

import copy

import pytest
import torch
from torch import nn, optim
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import wick
from compile_checks import compiled, counter

OPTIMIZERS = {
    "SGD": lambda p: optim.SGD(p, lr=0.1, momentum=0.9, weight_decay=0.01),
    "SGD foreach": lambda p: optim.SGD(p, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    "Adam": lambda p: optim.Adam(p, lr=0.1, amsgrad=True, foreach=False),
    "AdamW foreach": lambda p: optim.AdamW(p, lr=0.1, foreach=True),
    "AdamW tensor rate": lambda p: optim.AdamW(p, lr=torch.tensor(0.1)),
    "RMSprop": lambda p: optim.RMSprop(p, lr=0.1, momentum=0.5),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_scheduled_step_is_one_program_in_place(name):
    actual = [nn.Parameter(torch.randn(5, 3).t()), nn.Parameter(torch.randn(7))]
    expected = copy.deepcopy(actual)
    optimizers = [OPTIMIZERS[name](parameters) for parameters in (actual, expected)]
    schedules = [optim.lr_scheduler.ExponentialLR(optimizer, 0.8) for optimizer in optimizers]
    traces = CompileCounterWithBackend("wick")
    steps = torch.compile(optimizers[0].step, backend=traces), optimizers[1].step
    addresses = [parameter.data_ptr() for parameter in actual]
    for index in range(6):
        if index == 3:
            wick.metrics.reset()
            traces.clear()
        for a, b in zip(actual, expected, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for step, schedule in zip(steps, schedules, strict=True):
            step()
            schedule.step()
    assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    assert [parameter.data_ptr() for parameter in actual] == addresses
    assert (traces.frame_count, counter("compiles"), counter("executions")) == (0, 0, 3)
    assert wick.metrics.fallbacks() == {}


def test_gradient_clipping():
    parameters = [nn.Parameter(torch.randn(4, 3)), nn.Parameter(torch.randn(5))]
    for parameter in parameters:
        parameter.grad = torch.full_like(parameter, 2)
    norm = compiled(lambda: nn.utils.clip_grad_norm_(parameters, 1.0), fullgraph=False)()
    assert_close(norm, torch.tensor(68.0).sqrt())
    assert_close(parameters[1].grad, torch.full((5,), 2 / norm.item()))
    assert wick.metrics.fallbacks() == {}


def test_a_resumed_run_has_the_same_bits():
    def start():
        torch.compiler.reset()
        model = nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout(), nn.Linear(9, 1))
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        return model, optimizer

    def train(model, optimizer, steps):
        forward, update = compiled(model), compiled(optimizer.step, fullgraph=False)
        for _ in range(steps):
            optimizer.zero_grad()
            forward(torch.randn(16, 6)).square().mean().backward()
            update()
            optimizer.param_groups[0]["lr"] *= 0.9

    model, optimizer = start()
    train(model, optimizer, 3)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict(), torch.get_rng_state()))
    train(model, optimizer, 1)
    resumed, optimizer = start()
    resumed.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    torch.set_rng_state(saved[2])
    train(resumed, optimizer, 1)
    assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
