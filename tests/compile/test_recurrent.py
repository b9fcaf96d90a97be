"""Recurrent layers under torch.compile."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import wick
from compile_checks import check, compiled
from wick._compile import builder
from wick._ops.probes import leaves

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


LAYERS = {
    "lstm": lambda: nn.LSTM(5, 12),
    "deep_lstm": lambda: nn.LSTM(5, 12, 2, bidirectional=True, batch_first=True, dropout=0.5),
    "projected_lstm": lambda: nn.LSTM(5, 12, 2, bias=False, bidirectional=True, proj_size=7),
    "gru": lambda: nn.GRU(5, 20, 2, bidirectional=True, batch_first=True),
    "rnn": lambda: nn.RNN(5, 12, bias=False, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_one_trace_and_one_lowering_serve_every_length_and_batch(name, monkeypatch):
    model = LAYERS[name]().eval()
    run = compiled(model, dynamic=True).__call__
    check(model, torch.randn(4, 3, 5), through=run)
    monkeypatch.setattr(builder, "lower", lambda node, *_, **__: pytest.fail(f"{node} is lowered again"))
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in ((2, 9, 5), (1100, 2, 5), (6, 6, 5)):
            check(model, torch.randn(shape), through=run)


def test_a_layer_stays_whole_in_a_graph_that_needs_autograds_tracer():
    model = nn.GRU(5, 12).eval()

    def advance(x, state):
        output, last = model(x, state)
        state.copy_(last)
        return output

    run = compiled(advance, dynamic=True)
    check(advance, torch.randn(4, 3, 5), torch.randn(1, 3, 12), through=run)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(advance, torch.randn(9, 2, 5), torch.randn(1, 2, 12), through=run)


def test_a_frozen_layer_has_the_same_bits():
    model, x = nn.LSTM(5, 70).eval(), torch.randn(6, 3, 5)
    frozen = compiled(model, options={"freeze": True})
    for length in (6, 6, 1):
        torch.testing.assert_close(frozen(x[:length]), compiled(model)(x[:length]), rtol=0, atol=0)


def test_other_backends_get_pytorchs_ops():
    model, x = nn.GRU(5, 12).eval(), torch.randn(2, 3, 5)
    check(model, x)
    assert "wick" not in make_fx(model, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x).code
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN"):
        torch.compile(model, backend="eager", fullgraph=True)(x)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_dropout_between_layers_is_eagers(kind):
    check(kind(5, 12, 3, dropout=0.5, bidirectional=True, batch_first=True), torch.randn(4, 3, 5))


def test_bfloat16():
    layer, x = nn.LSTM(5, 12, 2).bfloat16(), torch.randn(2, 3, 5).bfloat16()
    check(layer, x, atol=0.02, rtol=0)


def test_an_lstm_whose_gradient_nothing_needs():
    model = nn.LSTM(5, 12, bidirectional=True)
    with torch.enable_grad():
        check(lambda x: model(x)[0].detach(), torch.randn(4, 3, 5))


def gradients(run, model, x):
    torch.manual_seed(0)
    with torch.enable_grad():
        results = [*leaves(run(x))]
        loss = sum(each.sin().sum() for each in results)
        return [*results, *torch.autograd.grad(loss, list(model.parameters()))]


@pytest.mark.parametrize("name", LAYERS)
def test_one_trace_trains_at_every_length_as_eager_does(name):
    model = LAYERS[name]()
    run = compiled(model, dynamic=True)
    for shape, stance in (((4, 3, 5), "default"), ((9, 2, 5), "fail_on_recompile")):
        x = torch.randn(shape)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(
                gradients(run, model, x), gradients(model, model, x), rtol=1e-4, atol=1e-4
            )
    assert wick.metrics.fallbacks() == {}


@pytest.mark.parametrize("allow_rnn", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_layer_without_a_kernel_is_left_to_eager_or_unrolled_with_its_dropout(allow_rnn):
    model, x = nn.GRU(5, 4, 2, dropout=0.5).double(), torch.randn(2, 3, 5).double()
    with torch._dynamo.config.patch(allow_rnn=allow_rnn):
        actual = gradients(torch.compile(model, backend="wick"), model, x)
    torch.testing.assert_close(actual, gradients(model, model, x))
    assert (wick.metrics.counters()["executions"] > 0) == allow_rnn


@pytest.mark.parametrize("is_sorted", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_packed_sequences_train(is_sorted):
    model = nn.LSTM(5, 12, 2, bidirectional=True, dropout=0.5)

    def classify(x):
        output, last = model(nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=is_sorted))
        return nn.utils.rnn.pad_packed_sequence(output)[0], last

    run = torch.compile(classify, backend="wick")
    for lengths in map(torch.tensor, ([4, 2, 1], [6, 6, 3], [5, 4, 4, 2])):
        x = torch.randn(int(lengths[0]), len(lengths), 5)
        torch.testing.assert_close(
            gradients(run, model, x), gradients(classify, model, x), rtol=1e-4, atol=1e-4
        )
