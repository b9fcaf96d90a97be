"""An LSTM that Dynamo is allowed to trace."""

import pytest
import torch
from torch import nn

from compile_checks import check


@pytest.fixture(autouse=True)
def traced():
    with torch._dynamo.config.patch(allow_rnn=True), torch.no_grad():
        yield


@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True}, {"bias": False}]
)
def test_an_lstm_is_compiled_whole(options):
    model = nn.LSTM(5, 12, **options).eval()
    sweeps = model.num_layers * (1 + model.bidirectional)
    check(model, torch.randn(3, 3, 5), (torch.randn(sweeps, 3, 12), torch.randn(sweeps, 3, 12)))
    check(model, torch.randn(7, 2, 5))


def test_an_lstm_that_trains_has_eagers_gradients():
    model, x = nn.LSTM(5, 12), torch.randn(4, 3, 5, requires_grad=True)
    with torch.enable_grad():
        actual, expected = (
            torch.autograd.grad(call(x)[0].square().sum(), list(model.parameters()))
            for call in (torch.compile(model, backend="wick"), model)
        )
    torch.testing.assert_close(actual, expected)
