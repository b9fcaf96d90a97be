"""Scans, sorting, order statistics and searches."""

import math

import pytest
import torch

from agreement import agree, agree_exactly, randn


def with_ties(*shape, dtype=torch.float32):
    """Few distinct values; among floats, both zeros, infinities and NaN."""
    pool = [
        0,
        1,
        2,
        3,
        5,
        -1,
        -4,
        *([-0.0, math.inf, -math.inf, math.nan] if dtype.is_floating_point else []),
    ]
    return torch.tensor(pool).to(dtype)[torch.randint(len(pool), shape)]


def statistics(x, dim):
    k = (x.shape[dim] + 2) // 3
    return [
        x.sort(dim),
        x.sort(dim=dim, descending=True, stable=True),
        x.topk(k, dim),
        x.topk(k, dim, largest=False, sorted=False),
        x.topk(min(k, 2), dim),
        x.kthvalue(k, dim),
        x.median(dim, keepdim=True),
        x.nanmedian(dim),
        x.nan_to_num().mode(dim),
        x.cummax(dim),
        x.cummin(dim),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_ties_pick_eagers_index(run, dtype):
    agree_exactly(
        run, [lambda x: statistics(x, 1), lambda x: statistics(x.T, 1)], with_ties(5, 300, dtype=dtype)
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int32, torch.uint8], ids=str)
@pytest.mark.parametrize("length", [1, 2, 17, 49, 1500])
def test_ties_in_other_dtypes_and_lengths(on_device, dtype, length):
    agree_exactly(on_device, [lambda x: statistics(x, 1)], with_ties(2, length, 3, dtype=dtype))


def test_lines_that_defeat_the_pivots(on_device):
    ramp = torch.arange(2000) // 2
    x = torch.stack([ramp, -ramp, torch.minimum(ramp, ramp.flip(0)), ramp % 250, ramp * 0])
    agree_exactly(on_device, [lambda x: statistics(x, 1)], x)


def test_numbers_and_empty_tensors(run):
    cases = [
        lambda x, _: (x.sort(), x.topk(1), x.kthvalue(1), x.median(), x.mode(), x.cumsum(0), x.cummax(-1)),
        lambda _, x: (x.sort(0), x.sort(1), x.topk(2), x.topk(0), x.median(), x.cumsum(0), x.cummin(1)),
    ]
    agree_exactly(run, cases, torch.tensor(2.5), torch.zeros(0, 3))


def test_k_out_of_range_is_refused(on_device):
    for function in (lambda x: x.topk(6), lambda x: x.kthvalue(6), lambda x: x.kthvalue(0)):
        with pytest.raises(RuntimeError, match="out of range"):
            on_device(function, torch.ones(5))


def test_running_extremes_into_given_tensors(on_device):
    agree_exactly(on_device, [lambda x: torch.cummin(x, 1, out=(x * 0, (x > 0).long()))], with_ties(3, 9))


def test_gradients(run):
    cases = [
        lambda x: (x.sort(0).values, x.topk(3).values, x.kthvalue(2).values, x.median(0).values),
        lambda x: (x.cumsum(1), x.cummax(0).values, x.logcumsumexp(1)),
    ]
    agree(run, cases, randn(6, 7).requires_grad_())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.bool], ids=str)
def test_running_totals_have_eagers_bits(on_device, dtype):
    cases = [
        lambda x: [(x.cumsum(dim), x.cumprod(dim)) for dim in range(3)],
        lambda x: (x.flatten().cumsum(0), x.permute(2, 0, 1).cumsum(1), x.cumsum(2, dtype=torch.int8)),
    ]
    agree_exactly(on_device, cases, (randn(7, 9, 270) * 2).to(dtype))


def test_log_cumsum_exp_of_special_values(run):
    agree(run, [lambda x: x.logcumsumexp(0), lambda x: x.logcumsumexp(1)], with_ties(40, 4))


def test_search(run):
    cases = [
        lambda a, x: (torch.searchsorted(a.sort().values, x), torch.searchsorted(a, x, sorter=a.argsort())),
        lambda a, x: torch.searchsorted(a[0].sort().values, x, side="right", out_int32=True),
        lambda a, x: (torch.bucketize(x.double(), a[1].sort().values), torch.bucketize(x, a[1, :0])),
        lambda a, _: torch.searchsorted(a[2].nan_to_num(0, 9, -9).long().sort().values, 1.5),
    ]
    agree_exactly(run, cases, with_ties(3, 21), with_ties(3, 13))
