"""Recurrent layers that Dynamo is allowed to trace."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from compile_checks import check, compiled
from wick._compile import builder

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(autouse=True)
def traced():
    with torch._dynamo.config.patch(allow_rnn=True), torch.no_grad():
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


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_dropout_between_layers_is_eagers(kind):
    check(kind(5, 12, 3, dropout=0.5, bidirectional=True, batch_first=True), torch.randn(4, 3, 5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes(dtype):
    tolerances = {"atol": 0.02, "rtol": 0} if dtype == torch.bfloat16 else {}
    check(nn.LSTM(5, 12, 2, dtype=dtype), torch.randn(2, 3, 5, dtype=dtype), **tolerances)


def test_an_lstm_whose_gradient_nothing_needs():
    model = nn.LSTM(5, 12, bidirectional=True)
    with torch.enable_grad():
        check(lambda x: model(x)[0].detach(), torch.randn(4, 3, 5))


def test_an_lstm_that_trains_has_eagers_gradients():
    model, x = nn.LSTM(5, 12), torch.randn(4, 3, 5, requires_grad=True)
    with torch.enable_grad():
        actual, expected = (
            torch.autograd.grad(call(x)[0].square().sum(), list(model.parameters()))
            for call in (torch.compile(model, backend="wick"), model)
        )
    torch.testing.assert_close(actual, expected)
