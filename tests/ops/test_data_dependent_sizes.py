"""Ops whose result's size depends on data."""

import math

import pytest
import torch
from torch.testing import assert_close

import wick
from agreement import agree_exactly


@pytest.mark.parametrize(
    "threshold", [pytest.param(-9, marks=pytest.mark.slow), 0.3, pytest.param(9, marks=pytest.mark.slow)]
)
def test_masks(run, threshold):
    def write(x, mask):
        y = x.clone()
        y[:, mask[0, :, 0], 1] = x[:, mask[0, :, 0], 2] * 2
        return y

    cases = [
        lambda x, mask: (x[mask], x[:, mask[1]], x[mask[:, 0, 0], :, 2:]),
        lambda x, mask: (x.masked_select(mask[0]), mask.nonzero(), torch.where(mask[0])),
        write,
    ]
    x = torch.randn(3, 5, 21)
    agree_exactly(run, cases, x.requires_grad_(), x > threshold)


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(torch.bool, marks=pytest.mark.slow),
        pytest.param(torch.int64, marks=pytest.mark.slow),
        torch.float32,
    ],
)
def test_unique(run, dtype):
    x = torch.randint(-3, 9, (7, 9)).to(dtype)
    if dtype.is_floating_point:
        x[2, 3:5] = math.nan
    cases = [
        lambda x: x.unique(),
        lambda x: x.T.unique(return_inverse=True, return_counts=True),
        lambda x: x.unique_consecutive(return_inverse=True, return_counts=True),
        lambda x: (x[0, 0].unique(return_inverse=True), x[x > 3].unique(return_counts=True)),
    ]
    agree_exactly(run, cases, x)


def test_the_device_has_eagers_strides_and_errors():
    x = torch.randn(4, 5)
    moved = x.to(wick.device())
    assert (moved > 0).nonzero().stride() == (x > 0).nonzero().stride()
    assert_close(moved[0, 0].nonzero().cpu(), x[0, 0].nonzero())
    assert_close(moved.repeat_interleave((moved[0] > 0).long(), 1).cpu(), x[:, x[0] > 0])
    assert wick.metrics.fallbacks() == {}
    with pytest.raises(IndexError, match="shape of the mask"):
        moved[moved[0] > 0]
