"""Recurrent layers, which are one op, as is their gradient."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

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


def padded(layer, x):
    first, state = layer(x)
    return first, layer(x.flip(0), state)


def packed(layer, x):
    sequence = pack_padded_sequence(x, [2, 6, 1, 6, 4, 3, 3], layer.batch_first, enforce_sorted=False)
    output, state = layer(sequence, layer(sequence)[1])
    return *pad_packed_sequence(output, layer.batch_first, -1.5, total_length=9), output.data, state


def derivatives(run, layer, x, order=1):
    x = x.clone().requires_grad_()
    results = outputs = list(leaves(run(layer, x)))
    for remaining in reversed(range(order)):
        loss = sum(each.sin().sum() for each in outputs if each.requires_grad)
        outputs = torch.autograd.grad(loss, [x, *layer.parameters()], create_graph=remaining > 0)
    return [*results, *outputs]


def assert_derivatives_agree(device, run, eager, x, order=1, tolerance=1e-4):
    actual = derivatives(run, copy.deepcopy(eager).to(device), x.to(device), order)
    expected = derivatives(run, eager, x, order)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)
    assert wick.metrics.fallbacks() == {}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options", [{"bias": False}, {"num_layers": 2, "bidirectional": True, "batch_first": True}]
)
@pytest.mark.parametrize("run", [padded, packed])
def test_gradients_are_eagers(device, kind, options, run):
    assert_derivatives_agree(device, run, KINDS[kind](3, 20, **options), torch.randn(7, 7, 3))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("run", [lambda layer, x: layer(x[:2]), packed])
def test_second_derivatives_are_eagers(device, kind, run):
    layer = KINDS[kind](3, 7, bidirectional=kind == "gru")
    assert_derivatives_agree(device, run, layer, torch.randn(6, 7, 3), order=2, tolerance=1e-3)


@pytest.mark.parametrize("order", [1, 2])
def test_tied_weights_and_a_checkpoint(device, order):
    layer = nn.GRU(4, 4)
    layer.weight_hh_l0 = layer.weight_ih_l0

    def run(layer, x):
        return checkpoint(layer, layer(x)[0], use_reentrant=False)

    assert_derivatives_agree(device, run, layer, torch.randn(3, 2, 4), order)


def test_bfloat16_trains(device):
    layer, x = nn.GRU(3, 8, 2).bfloat16(), torch.randn(3, 2, 3).bfloat16()
    assert_derivatives_agree(device, lambda layer, x: layer(x), layer, x, tolerance=0.1)


def test_a_batch_of_gradients(device):
    layer, x = nn.GRU(2, 3), torch.randn(2, 1, 2)
    expected = torch.autograd.functional.jacobian(lambda x: layer(x)[0], x)
    layer.to(device)
    assert_same(
        torch.autograd.functional.jacobian(lambda x: layer(x)[0], x.to(device), vectorize=True), expected
    )


@pytest.mark.parametrize("run", [padded, packed])
def test_training_records_as_many_ops_at_any_length(device, run):
    layer, counts = nn.LSTM(3, 4, 2, dropout=0.5).to(device), set()
    for length in (6, 300):
        x = torch.randn(length, 7, 3).to(device)
        wick.metrics.reset()
        derivatives(run, layer, x)
        counts.add(count("recorded_ops"))
    assert len(counts) == 1 and counts.pop() < 200


@pytest.mark.parametrize("kind", KINDS)
def test_the_definitions_for_the_cpu_agree_with_the_kernels(device, kind):
    layer = KINDS[kind](3, 7, 2, bidirectional=True)
    x, states = torch.randn(2, 3, 3), [*leaves(layer(torch.randn(2, 2, 3))[1])]

    def run(place):
        first, weights = ([each.detach().to(place) for each in part] for part in (states, layer.parameters()))
        call = x.to(place), None, first, weights, layer.mode.lower(), 2, True, True
        results = torch.ops.wick.recurrent(*call, True)
        grads, saved = results[: 1 + len(states)], results[1 + len(states) :]
        return [*results, *torch.ops.wick.recurrent_backward(grads, saved, *call)]

    with torch.no_grad():
        torch.testing.assert_close(run(device), run("cpu"), check_device=False, check_stride=True)


@pytest.mark.parametrize("lengths", [[3, 0], [2, 3], [3], []])
def test_bad_lengths_are_eagers_errors(device, lengths):
    with pytest.raises(RuntimeError) as expected:
        pack_padded_sequence(torch.ones(3, 2, 1), lengths)
    with pytest.raises(RuntimeError) as actual:
        pack_padded_sequence(torch.ones(3, 2, 1, device=device), lengths)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize("sizes", [[1, 2, 2], [2, 1, 1], [2, 4, -1]])
def test_bad_batch_sizes_are_an_error(device, sizes):
    layer, x = nn.GRU(3, 4).to(device), torch.ones(5, 3, device=device)
    with pytest.raises(RuntimeError, match="batch sizes"):
        layer(nn.utils.rnn.PackedSequence(x, torch.tensor(sizes)))[0].data.cpu()


def test_a_zero_state_times_an_infinite_weight_is_nan(device):
    layer, x = nn.GRU(3, 4).requires_grad_(False), torch.randn(1, 2, 3)
    layer.weight_hh_l0[0, 0] = torch.inf
    expected, layer = layer(x)[0], layer.to(device)
    for _ in range(4):  # once it is packed for keeps, the product with zeros could be skipped
        torch.testing.assert_close(layer(x.to(device))[0].cpu(), expected, equal_nan=True)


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
