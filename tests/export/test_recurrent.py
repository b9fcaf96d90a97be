"""Saved recurrent layers serve any batch size and length."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import wick
from export_checks import Of, agree, saved

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 20, 2, bidirectional=True, batch_first=True, dropout=0.5),
    "projected_lstm": lambda: nn.LSTM(5, 12, bias=False, proj_size=7),
    "gru": lambda: nn.GRU(5, 12, 2, bidirectional=True),
    "rnn": lambda: nn.RNN(5, 12, batch_first=True),
}


@pytest.mark.filterwarnings("error:The tensor attribute")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_at_other_batch_sizes_and_lengths(tmp_path, name):
    model = LAYERS[name]()
    loaded = saved(tmp_path, model, torch.randn(3, 4, 5), dynamic_shapes=({0: Dim("a"), 1: Dim("b")},))
    for sizes in ((3, 4), (1, 1), (1, 9), (7, 1), (12, 12), (2, 1100)):
        agree(loaded, model, torch.randn(*sizes, 5))


def test_a_stream_keeps_its_state_between_calls(tmp_path):
    def advance(self, x):
        output, (hidden, cell) = self.lstm(x, (self.hidden, self.cell))
        self.hidden.copy_(hidden)
        self.cell.copy_(cell)
        return output

    model = Of(advance, lstm=nn.LSTM(5, 12), hidden=torch.zeros(1, 2, 12), cell=torch.zeros(1, 2, 12))
    loaded = saved(tmp_path, model, torch.randn(3, 2, 5), dynamic_shapes=(({0: Dim("length")},),))
    for length in (6, 1, 2, 1):
        agree(loaded, model, torch.randn(length, 2, 5))


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_a_program_that_pytorch_exported_alone(tmp_path):
    model = nn.GRU(5, 12).eval()
    program = torch.export.export(model, (torch.randn(3, 4, 5),), dynamic_shapes=({1: Dim("batch")},))
    wick.export(program, tmp_path / "model.wick")
    agree(wick.load(tmp_path / "model.wick"), model, torch.randn(3, 6, 5))


def test_a_layer_in_float64_is_unrolled(tmp_path):
    model, x = nn.GRU(5, 12).double(), torch.randn(2, 2, 5).double()
    agree(saved(tmp_path, model, x), model, x)
