import math

import pytest
import torch

from agreement import agree, agree_exactly, randn


def test_reductions_and_their_gradients(run):
    cases = [
        lambda x: (x.sum(), x.sum((0, 2)), x.mean(-1, keepdim=True), x.sum(1, dtype=torch.float64)),
        lambda x: (x.amax(1), x.amin((0, 1)), x.max(2).values, x.logsumexp(0)),
        lambda x: (x.var(1), x.std((0, 2), correction=0), torch.var_mean(x, 2, keepdim=True)),
        lambda x: (x.norm(), x.norm(1, dim=0), x.norm(3, dim=2), x.norm(math.inf, dim=1)),
        lambda x: (x.softmax(1), x.mT.log_softmax(-1), x.cumsum(2)),
    ]
    agree(run, cases, randn(3, 5, 17).requires_grad_(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("width", [7, 33, 100, 257, 1100])  # around the vectors of totals
def test_rows_accumulate_in_float64(on_device, width):
    x, y = randn(5, width), 1 + randn(5, width).flip(0) / 8
    cases = [
        lambda x, y: (x.sum(1), y.prod(1), y.prod(0), (x * x).sum(1), x[:, 1:].sum(1)),
        lambda x, y: (x.sum(), x[1:, :-1].sum(1)),
    ]
    for case, operand in zip(cases, (x, x.bfloat16()), strict=True):
        for actual, exact in zip(
            on_device(case, operand, y), case(operand.double(), y.double()), strict=True
        ):
            torch.testing.assert_close(actual, exact.to(actual.dtype), rtol=2**-23, atol=0)


def test_a_sum_sees_rows_as_they_were_before_its_loop_overwrites_them(run):
    def replaced(x):
        totals = x.sum(1), x.float().square().sum(1)
        x.mul_(3)
        return totals, x.sum(1)

    for dtype in (torch.float32, torch.bfloat16):
        agree_exactly(run, [replaced], torch.randint(-1, 2, (4, 300)).to(dtype))


def test_membership(run):
    cases = [lambda x, y: (torch.isin(x.T, y), torch.isin(x, y[0, 0], invert=True), torch.isin(x[0, 0], y))]
    agree_exactly(run, cases, torch.randint(9, (5, 7)), torch.randint(9, (2, 2)))


def test_reductions_of_integers_and_flags(run):
    cases = [
        lambda x: (
            x.sum(),
            x.prod(1),
            x.max(),
            x.cumsum(1),
            x.cumprod(0),
            x.count_nonzero(0),
            x.aminmax(dim=1),
        ),
        lambda x: ((x > 0).sum(0), (x > 0).any(1), x.all(), (x > 0).amax(0)),
    ]
    agree_exactly(run, cases, torch.tensor([[127, 127, -3], [0, 5, -128]], dtype=torch.int8))


def test_the_first_nan_or_else_the_first_tie_is_the_extreme(run):
    x = torch.tensor([[1, 3, 3, 1], [2, math.nan, 9, math.nan], [-math.inf] * 4])
    agree_exactly(run, [lambda x: (x.argmax(1), x.argmin(1), x.argmax(), x.max(0), x.min(1, True))], x)


def test_a_tensor_without_dimensions(run):
    cases = [lambda x: (x.sum(0), x.amax(-1), x.argmax(0), x.softmax(0), x.cumsum(0), x.norm())]
    agree(run, cases, torch.tensor(-2.5))


def test_softmax_of_infinities(run):
    x = torch.tensor([[0, -math.inf, 1], [-math.inf] * 3, [math.inf, 0, 1], [1e4, -1e4, 1e4]])
    agree(run, [lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1))], x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_long_sums_lose_nothing(run, dtype):
    x = torch.full((1 << 18,), 0.1, dtype=dtype)
    assert run(torch.mean, x) == x[0]


def test_variance_about_a_large_mean(run):
    x = 1e6 + randn(500) / 10
    torch.testing.assert_close(run(torch.var, x), x.double().var().float())
