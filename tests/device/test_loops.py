"""PyTorch's control flow operators, called on the device outside torch.compile."""

import pytest
import torch
from torch._higher_order_ops import scan, while_loop

import wick
from device_helpers import assert_same, count


def recur(x, weight):
    return scan(lambda state, row: ((new := (state @ weight + row).tanh()), new * 2), x[0] * 0, x)[1]


def halve(x, weight):
    return while_loop(lambda y: y.norm() > 0.01, lambda y: ((y @ weight).tanh() / 2,), (x,))[0]


@pytest.mark.parametrize("loop", [recur, pytest.param(halve, marks=pytest.mark.slow)])
def test_a_body_is_compiled_once(device, loop):
    x, weight = torch.randn(20, 2, 3), torch.randn(3, 3) / 3
    for scale in (1, 2):
        wick.metrics.reset()
        assert_same(loop((x * scale).to(device), weight.to(device)), loop(x * scale, weight))
    assert (count("compiles"), wick.metrics.fallbacks()) == (0, {})
    assert count("recorded_ops") < 2 * count("executions") + 5  # where the bodies have four ops or more


@pytest.mark.slow
def test_a_loop_has_a_second_derivative(device):
    def curvature(x, weight):
        loss = recur(x, weight.requires_grad_()).sin().sum()
        (slope,) = torch.autograd.grad(loss, weight, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)[0]

    x, weight = torch.randn(3, 2, 3), torch.randn(3, 3) / 3
    assert_same(curvature(x.to(device), weight.to(device)), curvature(x, weight))
