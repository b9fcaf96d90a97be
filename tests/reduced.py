"""What the tests of reduced precision and of quantized weights share."""

import copy

import pytest
import torch
from torch import nn

import wick


def compiled(model, **options):
    return torch.compile(model, backend="wick", options=options, fullgraph=True)


def on_device(model, **options):
    moved = copy.deepcopy(model).to(wick.device())
    wick.set_precision(moved, **options)
    return lambda *inputs: moved(*(x.to(wick.device()) for x in inputs)).cpu()


each_front_end = pytest.mark.parametrize("reduce", [compiled, on_device])


def error(result, expected):
    return float((result - expected).float().norm() / expected.float().norm())


def perceptron():
    return nn.Sequential(nn.Linear(70, 96), nn.GELU(), nn.Linear(96, 45))
