"""Recurrent layers that need no gradient, which are one op."""

import copy

import pytest
import torch
from torch import nn

import wick
from device_helpers import assert_same, count
from wick._ops.probes import leaves

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

KINDS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda *sizes, **options: nn.RNN(*sizes, nonlinearity="relu", **options),
    "projected": lambda *sizes, **options: nn.LSTM(*sizes, proj_size=6, **options),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options", [{"bias": False}, {"num_layers": 2, "bidirectional": True, "batch_first": True}]
)
@pytest.mark.parametrize("shape", [(1, 1, 3), (7, 5, 3), (2, 3)])
def test_a_layer_is_one_op_with_eagers_results(device, kind, options, shape):
    eager, x = KINDS[kind](3, 20, **options), torch.randn(shape)
    lazy, moved = copy.deepcopy(eager).to(device), x.to(device)
    with torch.no_grad():
        expected = eager(x, eager(x)[1])
        actual = lazy(moved, lazy(moved)[1])
    assert count("recorded_ops") <= 5  # two calls, and the zeros that the first starts from
    for got, wanted in zip(leaves(actual), leaves(expected), strict=True):
        assert_same(got, wanted)
        assert got.is_contiguous() == wanted.is_contiguous()
    assert wick.metrics.fallbacks() == {}


@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh", "relu"])
def test_the_bits_are_those_of_a_layer_that_trains(device, kind):
    layer, x = KINDS[kind](3, 70, bidirectional=True).to(device), torch.randn(6, 7, 3).to(device)
    expected = layer(x)[0].detach().cpu()
    with torch.no_grad():
        for _ in range(3):  # the weights are packed for keeps once they have stayed
            assert torch.equal(layer(x)[0].cpu(), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_nan_stays_in_its_sequence(device, kind):
    eager, x = KINDS[kind](3, 8).requires_grad_(False), torch.randn(5, 3, 3)
    x[2, 1, 0] = torch.nan
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        expected = eager(x)[0]
    torch.testing.assert_close(eager.to(device)(x.to(device))[0].cpu(), expected, equal_nan=True)


def test_the_last_cell_alone(device):
    eager, x = nn.LSTM(3, 8).requires_grad_(False), torch.randn(5, 2, 3)
    expected = eager(x)[1][1]
    cell = eager.to(device)(x.to(device))[1][1]
    assert_same(cell, expected)


def test_dropout_between_layers_still_drops(device):
    eager, x = nn.GRU(3, 4, 2, dropout=1.0).requires_grad_(False), torch.randn(5, 2, 3)
    expected = eager(x)[0]
    assert_same(eager.to(device)(x.to(device))[0], expected)


def test_a_weight_that_does_not_fit_is_an_error(device):
    layer, x = nn.GRU(3, 4).requires_grad_(False).to(device), torch.randn(5, 2, 3).to(device)
    layer.weight_hh_l0 = nn.Parameter(torch.ones(12, 5, device=device), requires_grad=False)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        layer(x)
