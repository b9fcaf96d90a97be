"""torchvision's models at 224x224, as torchvision initialises them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import wick
from compile_checks import compiled, counter, relative_error

models = pytest.importorskip("torchvision.models")


@pytest.mark.parametrize("freeze", [False, pytest.param(True, marks=pytest.mark.slow)])
@torch.no_grad()
def test_resnet18_matches_eager(freeze):
    model, x = models.resnet18().eval(), torch.randn(4, 3, 224, 224)
    assert_close(compiled(model, options={"freeze": freeze})(x), model(x), rtol=1e-5, atol=1e-5)
    assert wick.metrics.fallbacks() == {}


@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2"])
@torch.no_grad()
def test_a_model_is_one_program(name):
    model, x = models.get_model(name).eval(), torch.randn(1, 3, 224, 224)
    assert relative_error(compiled(model)(x), model(x).double()) < 1e-5
    assert wick.metrics.fallbacks() == {}
    assert counter("executions") == 1


def smooth_resnet18():
    model = models.resnet18()
    model.maxpool = nn.AvgPool2d(3, 2, 1)
    for module in model.modules():
        if hasattr(module, "relu"):
            module.relu = nn.SiLU()
    return model


@pytest.mark.parametrize(
    ("make", "bound"), [(models.resnet18, 5e-2), pytest.param(smooth_resnet18, 1e-4, marks=pytest.mark.slow)]
)
def test_resnet18_trains(make, bound):
    model, x, labels = make(), torch.randn(4, 3, 224, 224), torch.randint(1000, (4,))
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    function = compiled(model)
    output = function(x)
    assert_close(output, eager(x), rtol=1e-5, atol=1e-5)
    assert_close(model.state_dict(), eager.state_dict(), rtol=1e-5, atol=1e-5)
    F.cross_entropy(output, labels).backward()
    F.cross_entropy(exact(x.double()), labels).backward()
    for actual, wanted in zip(model.parameters(), exact.parameters(), strict=True):
        assert relative_error(actual.grad, wanted.grad) < bound
    assert wick.metrics.fallbacks() == {}
    wick.metrics.reset()
    F.cross_entropy(function(x), labels).backward()
    assert counter("compiles") == 0
