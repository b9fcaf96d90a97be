"""Tangents pass through compiled functions as they do through eager's."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import wick
from compile_checks import compiled


def function(x, weight):
    return torch.conv2d(x * x, weight).sin().flatten(1).tanh()


def arguments(requires_grad=False):
    torch.manual_seed(0)
    return torch.randn(2, 8, 4, 4), torch.randn(8, 8, 3, 3).div(8).requires_grad_(requires_grad)


def tangent_of(run, x, weight):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(run(forward_ad.make_dual(x, x.cos()), weight)).tangent


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_dual_input_at_the_first_call(requires_grad):
    given = arguments(requires_grad)
    assert_close(tangent_of(compiled(function, fullgraph=False), *given), tangent_of(function, *given))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_dual_input_between_plain_ones(requires_grad):
    run, given = compiled(function), arguments(requires_grad)
    run(*given)
    assert_close(tangent_of(run, *given), tangent_of(function, *given))
    assert_close(run(*given), function(*given))
    assert wick.metrics.fallbacks() == {"graph in forward-mode differentiation": 1}
    assert wick.metrics.counters()["executions"] == 2


def test_jvp_around_and_inside():
    def inside(*given):
        return torch.func.jvp(function, given, given)

    given, run = arguments(), compiled(function, fullgraph=False)
    run(*given)
    assert_close(torch.func.jvp(run, given, given), inside(*given))
    wick.metrics.reset()
    assert_close(compiled(inside)(*given), inside(*given))
    assert wick.metrics.counters()["executions"] > 0


def test_a_dual_tensor_crosses_a_graph_break():
    def broken(x, weight):
        with forward_ad.dual_level():
            y = function(forward_ad.make_dual(x, x.cos()), weight)
            torch._dynamo.graph_break()
            return forward_ad.unpack_dual(y.exp()).tangent

    assert_close(compiled(broken, fullgraph=False)(*arguments()), broken(*arguments()))


def test_a_dual_gradient():
    def tangent_of_gradient(run):
        x, weight = arguments(requires_grad=True)
        y = run(x, weight)
        with forward_ad.dual_level():
            (gradient,) = torch.autograd.grad(y, weight, forward_ad.make_dual(y.detach(), y.detach().cos()))
            return forward_ad.unpack_dual(gradient).tangent

    assert_close(tangent_of_gradient(compiled(function)), tangent_of_gradient(function), rtol=1e-4, atol=1e-4)
