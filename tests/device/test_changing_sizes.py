"""Models whose sizes change from call to call."""

import copy

import pytest
import torch
from torch import nn

import wick
from device_helpers import computed


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        query, key, value = self.up(self.norm(x)).chunk(3, -1)
        mixed = (query @ key.T).softmax(-1) @ value
        return x + self.down(mixed).tanh() * x.sigmoid().add(1).log() - x.mean(0).sin()


def stack(depth):
    """Each depth is a model that the device has not met."""
    model = nn.Sequential(*(Block() for _ in range(depth))).requires_grad_(False)
    return model, copy.deepcopy(model).to(wick.device())


def counted(function, *arguments):
    wick.metrics.reset()
    result = function(*arguments).cpu()
    return result, wick.metrics.counters()


def test_repeated_layers_compile_once_and_keep_their_bits():
    model, moved = stack(12)
    inputs = [torch.randn(rows, 8) for rows in (3, 4, 5, 6)]
    runs = [counted(moved, x.to(wick.device())) for x in inputs + inputs]
    assert [counters["executions"] for _, counters in runs[:2]] == [1, 1]
    assert all(c["executions"] >= 12 and c["compiles"] <= 3 for _, c in runs[2:4])
    assert all(counters["compiles"] == 0 for _, counters in runs[4:])
    for x, (result, _) in zip(inputs + inputs, runs, strict=True):
        torch.testing.assert_close(result, model(x), rtol=1e-4, atol=1e-4)

    whole, counters = counted(lambda x: moved(x).neg(), inputs[3].to(wick.device()))
    assert counters["executions"] == 1
    assert torch.equal(-whole, runs[3][0])


def test_a_bad_index_after_the_layers_spares_their_results():
    model, moved = stack(9)
    for rows, index in ((3, 0), (4, 0), (5, 0), (6, 6), (7, 6)):
        x = torch.randn(rows, 8)
        hidden = moved(x.to(wick.device()))
        picked = hidden[computed([index], wick.device())]
        if index < rows:
            torch.testing.assert_close(picked.cpu(), model(x)[[index]], rtol=1e-4, atol=1e-4)
        else:
            with pytest.raises(IndexError):
                picked.cpu()
        torch.testing.assert_close(hidden.cpu(), model(x), rtol=1e-4, atol=1e-4)


def test_a_training_step_stays_one_program():
    _, moved = stack(10)
    moved.requires_grad_(True)
    for rows in range(3, 8):
        moved.zero_grad()
        moved(torch.randn(rows, 8).to(wick.device())).sum().backward()
        wick.metrics.reset()
        wick.sync()
        assert wick.metrics.counters()["executions"] == 1


def test_the_last_column_of_a_growing_row_keeps_eagers_strides():
    for length in range(2, 7):
        row = torch.arange(length)[None]
        last, moved = row[:, -1:], row.to(wick.device())[:, -1:]
        for function in (torch.clone, torch.neg, torch.empty_like, lambda x: x + 1):
            assert function(moved).stride() == function(last).stride()
        assert torch.equal((moved + 1).cpu(), last + 1)
