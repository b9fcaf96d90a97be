"""Layers that PyTorch builds from other ops on a custom device than on the CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import wick
from device_helpers import assert_same, count
from wick._ops.probes import leaves


def results_and_gradients(function, inputs, parameters=(), order=1):
    inputs = [x.clone().requires_grad_() for x in inputs]
    results = outputs = list(leaves(function(*inputs)))
    for remaining in reversed(range(order)):
        loss = sum(output.sin().sum() for output in outputs)
        outputs = torch.autograd.grad(loss, [*inputs, *parameters], create_graph=remaining > 0)
    return [*results, *outputs]


def assert_layer_agrees(device, eager, x, order=1):
    lazy = copy.deepcopy(eager).to(device)
    actual = results_and_gradients(lazy, [x.to(device)], lazy.parameters(), order)
    expected = results_and_gradients(eager, [x], eager.parameters(), order)
    for pair in zip(actual, expected, strict=True):
        assert_same(*pair, rtol=1e-4, atol=1e-4)
    assert wick.metrics.fallbacks() == {}


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize(
    "options",
    [
        {"bidirectional": True, "num_layers": 2, "batch_first": True},
        {"bias": False, "dtype": torch.float64},
        {"num_layers": 2, "dropout": 1.0},
    ],
)
def test_recurrent_layers(device, kind, options):
    assert_layer_agrees(device, kind(3, 4, **options), torch.randn(5, 2, 3, dtype=options.get("dtype")))


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_can_be_traced_and_take_complex_numbers(device, kind):
    layer, x = kind(3, 4), torch.randn(2, 2, 3)
    expected, x = layer(x)[0], x.to(device)
    assert_same(torch.export.export(layer.to(device), (x,)).module()(x)[0], expected)
    layer, x = kind(3, 4, dtype=torch.complex64), torch.randn(2, 2, 3, dtype=torch.complex64)
    expected = layer(x)[0]
    assert_same(layer.to(device)(x.to(device))[0], expected)


def test_a_gru_in_forward_mode_and_in_inference_mode(device):
    layer, x = nn.GRU(3, 4), torch.randn(2, 2, 3)
    expected = torch.func.jvp(lambda t: layer(t)[0], (x,), (x,))
    layer, x = layer.to(device), x.to(device)
    assert_same(torch.func.jvp(lambda t: layer(t)[0], (x,), (x,))[1], expected[1])
    with torch.inference_mode():
        assert_same(layer(x)[0], expected[0])


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_recurrent_cells_compile_on_the_device(device, fresh_dynamo, kind):
    cell, x = kind(3, 4, bias=False), torch.randn(2, 3)
    expected = cell(x)[0]
    assert_same(torch.compile(cell.to(device), backend="wick", fullgraph=True)(x.to(device))[0], expected)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_lstm_with_projections(device):
    assert_layer_agrees(device, nn.LSTM(3, 4, proj_size=2), torch.randn(5, 2, 3))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
@pytest.mark.parametrize(("batch", "order"), [(2, 1), (2, 2), (0, 1)])
def test_recurrent_cells(device, kind, batch, order):
    assert_layer_agrees(device, kind(3, 4), torch.randn(batch, 3), order)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_under_autocast(device, kind):
    eager, x = kind(3, 4), torch.randn(5, 2, 3)
    lazy = torch.autocast(device.type)(copy.deepcopy(eager).to(device))
    actual = results_and_gradients(lazy, [x.to(device)])
    for pair in zip(actual, results_and_gradients(eager, [x]), strict=True):
        assert_same(*pair, rtol=0.05, atol=0.05)


def test_packed_sequences(device):
    layer, x = nn.GRU(3, 4), torch.randn(5, 2, 3)
    expected = layer(nn.utils.rnn.pack_padded_sequence(x, [5, 2]))[0].data
    packed = nn.utils.rnn.pack_padded_sequence(x.to(device), [5, 2])
    assert_same(layer.to(device)(packed)[0].data, expected)
    rest = x.new_zeros(1, 2, 4, device=device), layer._flat_weights, True, 1, 0.0, False, False
    assert_same(torch.gru(packed.data, packed.batch_sizes.to(device), *rest)[0], expected)


@pytest.mark.parametrize(
    ("key_heads", "mask", "options"),
    [
        (4, None, {"is_causal": True, "scale": 0.3}),
        (2, torch.ones(5, 6, dtype=torch.bool).tril(-1), {"enable_gqa": True}),  # one row is all masked
        (4, torch.arange(12.0).view(2, 1, 1, 6), {}),
        (1, torch.arange(6.0).view(1, 1, 6), {}),  # which the fused op doesn't take
    ],
)
def test_attention(device, key_heads, mask, options):
    def attend(query, key, value):
        placed = None if mask is None else mask.to(query.device)
        return functional.scaled_dot_product_attention(query, key, value, placed, **options)

    inputs = [torch.randn(2, 5, 4, 8).transpose(1, 2), *torch.randn(2, 2, key_heads, 6, 8)]
    actual = results_and_gradients(attend, [x.to(device) for x in inputs])
    expected = results_and_gradients(attend, inputs)
    for pair in zip(actual, expected, strict=True):
        assert_same(*pair)
    assert actual[0].stride() == expected[0].stride()
    assert wick.metrics.fallbacks() == {}


@pytest.mark.parametrize(
    ("query", "key", "mask"),
    [
        ((3, 4), (5, 4), (3, 5)),
        ((2, 3, 4), (2, 5, 4), (3, 5)),
        ((2, 2, 3, 4), (2, 2, 5, 4), (2, 3, 5)),
        ((2, 2, 3, 4), (2, 2, 5, 4), (1, 5)),
        ((2, 2, 3, 4), (1, 2, 5, 4), (3, 5)),
        ((2, 2, 3, 4), (2, 1, 5, 4), (3, 5)),
        ((0, 2, 3, 4), (0, 2, 5, 4), (3, 5)),
        ((2, 2, 2, 3, 4), (2, 2, 2, 5, 4), (3, 5)),
    ],
)
def test_attention_takes_every_rank_and_broadcasts(device, query, key, mask):
    inputs = [torch.randn(shape) for shape in (query, key, key, mask)]
    actual = functional.scaled_dot_product_attention(*(x.to(device) for x in inputs))
    assert_same(actual, functional.scaled_dot_product_attention(*inputs))


def test_attention_is_one_op_unless_the_math_backend_is_chosen(device):
    x = torch.randn(1, 2, 3, 4).to(device)
    wick.metrics.reset()
    functional.scaled_dot_product_attention(x, x, x)
    assert count("recorded_ops") == 1
    with sdpa_kernel(SDPBackend.MATH):
        functional.scaled_dot_product_attention(x, x, x)
    assert count("recorded_ops") > 2


def test_attention_compiles_on_the_device(device, fresh_dynamo):
    def attend(x):
        return functional.scaled_dot_product_attention(x, x, x, x[..., :3] > 0)

    x = torch.randn(1, 2, 3, 4)
    assert_same(torch.compile(attend, backend="wick", dynamic=True)(x.to(device)), attend(x))


def test_attention_refuses_what_eager_does(device):
    x = torch.randn(1, 2, 3, 4).to(device)
    with pytest.raises(RuntimeError, match="same dtype"):
        functional.scaled_dot_product_attention(x, x, x.double())
    with pytest.raises(RuntimeError, match="attn_mask dtype"):
        functional.scaled_dot_product_attention(x, x, x, x[..., :3].long())
