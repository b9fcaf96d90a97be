"""`torch.func` and tensor subclasses, on both front ends."""

import pytest
import torch
from torch import func
from torch.nn import functional as F
from torch.testing._internal.two_tensor import TwoTensor

import wick


def loss(weight, x):
    return F.layer_norm(torch.tanh(x @ weight), (4,)).softmax(-1).square().sum()


def attention_loss(x):
    return F.scaled_dot_product_attention(x, x, x).square().sum()


class Marked(torch.Tensor):
    pass


def wrapper_subclass(weight, x):
    pair = x @ TwoTensor(weight, weight * 2).sin()
    return pair.a, pair.b


def jagged(weight, x):
    return F.linear(torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged), weight).values()


CASES = {
    "gradient for each sample": func.vmap(func.grad(loss), (None, 0)),
    "forward mode": lambda weight, x: func.jvp(lambda w: loss(w, x), (weight,), (weight,)),
    "hessian": func.hessian(loss),
    "batched attention": lambda _, x: func.vmap(func.grad(attention_loss))(x.expand(2, 1, 1, 3, 4)),
    "plain subclass": lambda weight, x: (x.as_subclass(Marked) @ weight).sin(),
    "wrapper subclass": wrapper_subclass,
    "jagged": jagged,
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_eager(name, front_end):
    weight, x, function = torch.randn(4, 4), torch.randn(3, 4), CASES[name]
    expected = function(weight, x)
    if front_end == "device":
        actual = function(weight.to(wick.device()), x.to(wick.device()))
    else:
        torch.compiler.reset()
        actual = torch.compile(function, backend="wick")(weight, x)
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-4, atol=1e-5)
    assert wick.metrics.counters()["executions"] > 0
    assert wick.metrics.fallbacks() == {}
