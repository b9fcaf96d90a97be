"""What other compilers get wrong about floats."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import wick
from agreement import SPECIAL, agree, agree_exactly, randn

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
HALVES = FLOATS[2:]


def with_signs(case):
    """Equality takes -0.0 for 0.0, but their reciprocals differ."""
    return lambda *tensors: [(y, 1 / y) for y in tree_leaves(case(*tensors)) if y.is_floating_point()]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_and_infinities_through_extremes(run, dtype):
    cases = [
        lambda x, y: (x.maximum(y), x.minimum(y), x.fmax(y), x.fmin(y), x.clamp(min=y), x.clamp(y, y + 1)),
        lambda x, y: (x.clamp(-1, 1), x.clamp(1, -1), x.clamp(max=math.nan), x.clamp(-math.inf), x.relu()),
        lambda x, y: ((x + y).max(0), (x + y).min(1), (x * y).argmax(1), (x * y).argmin(), x.aminmax()),
        lambda x, y: ((x + y).sort(stable=True), x.sort(descending=True, stable=True), x.topk(4).values),
        lambda x, y: ((x - y).cummax(1), (x - y).median(1).values, (x - y).nanmedian(1).values),
    ]
    x = torch.tensor(SPECIAL).to(dtype)
    agree_exactly(run, cases, x, x[:, None])


def test_no_identity_that_is_false_for_floats_is_used(run):
    cases = [
        lambda x: (x * 0, x + 0, x - 0, 0 - x, x * 1, x * -1, x / 1, x - x, x / x, -(-x), x + -0.0, 0 / x),  # noqa: B002
        lambda x: ((x + 1e30) - 1e30, x * 1e30 / 1e30, x / 3, x**0, (x * x).sqrt(), x + torch.zeros_like(x)),
        lambda x: (x == x, x != x, ~(x < 1), x * (x > 1), torch.where(x > 1, x, 0), x.log().isnan()),
    ]
    x = torch.tensor(SPECIAL)
    agree_exactly(run, [*map(with_signs, cases[:2]), cases[2]], x)


def test_zero_keeps_its_sign_through_selection_and_rounding(run):
    cases = [
        lambda x: (x.sort(stable=True), x.flip(0).sort(stable=True), x.clamp(-1, 1), x.abs(), x.neg()),
        lambda x: (x.round(), x.ceil(), x.trunc(), x.fmod(1), x.half(), x.double(), x.copysign(x.flip(0))),
        lambda x: (x[:2].max(0), x[:2].flip(0).max(0), x[:2].min(0), x[:2].flip(0).min(0), x[1:2].sum()),
    ]
    x = torch.tensor([0.0, -0.0, -0.25, 0.25, -1.0, -0.0, 0.0])
    agree_exactly(run, [*map(with_signs, cases), torch.signbit], x)


@pytest.mark.parametrize("length", [5, 70, 40_000])
def test_ties_pick_eagers_index(run, length):
    cases = [
        lambda x: (
            x.argmax(1),
            x.argmin(1),
            x.argmax(),
            x.T.argmax(),
            x.max(0),
            x.min(1),
            x.long().argmax(1),
        ),
        lambda x: (x.sort(stable=True), x.argsort(descending=True, stable=True), x.cummax(1), x.cummin(0)),
        lambda x: F.max_pool1d(x, 3, 2, return_indices=True),
    ]
    agree_exactly(run, cases, torch.randint(3, (3, length)).float())


def test_ties_share_a_gradient_as_in_eager(run):
    cases = [lambda x: (x.amax(1), x.max(1).values, x.max(), x.maximum(x.flip(0)), x.clamp(0, 2), x.abs())]
    agree(run, cases, torch.randint(3, (4, 9)).float().requires_grad_())


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_a_round_trip_through_half_precision_rounds(run, half):
    cases = [
        lambda x: (x.to(half).float(), x.to(half).float() - x, x.double().to(half).double()),
        lambda x: ((x.to(half) * x.to(half) + x.to(half)).float(), x.to(half).long(), x.to(half) == x),
    ]
    halfway = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 65519.0, 2**-25, 1.5 * 2**-24, 257.0]
    agree_exactly(run, cases, torch.cat([randn(40) * 100, torch.tensor(halfway)]))


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_a_scalar_does_not_widen_half_precision(run, half):
    cases = [
        lambda x, s: (
            x * 1.1,
            x + 1.1,
            x / 3,
            1.1 - x,
            x > 0.1,
            x.clamp(max=0.1),
            torch.where(x > 0, x, 0.1),
        ),
        lambda x, s: (
            x * s,
            x + s,
            x * s.float(),
            x.masked_fill(x > 0, s),
            x + s[None],
            (x * 1.1 * 1.1).float(),
        ),
    ]
    agree_exactly(run, cases, randn(64, dtype=half), torch.tensor(1.1, dtype=torch.float64))


def test_subnormal_numbers_are_not_flushed(run):
    cases = [lambda x: (x * 0.5, x + x, x > 0, x.sum(), x.double(), x.frexp(), x.nextafter(-x), x.bfloat16())]
    agree_exactly(run, cases, torch.tensor([1e-45, 3e-42, -1e-39, 1.2e-38]))


@pytest.mark.parametrize("count", [10**6, pytest.param(10**8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_long_sums_stay_accurate(run, count, dtype):
    def sums(x):
        return x.sum(), x.mean(), x.view(-1, 4).sum(0)[0], x.view(4, -1).sum(1)[0], x.norm(), x @ x

    x = torch.full((count,), 0.1, dtype=dtype)
    term = x[0].item()
    total = term * count
    exact = [total, term, total / 4, total / 4, math.sqrt(term * total), term * total]
    assert_close(
        torch.stack(run(sums, x)), torch.tensor(exact).to(dtype), rtol=torch.finfo(dtype).eps, atol=0
    )
    assert wick.metrics.fallbacks() == {}


def test_a_row_of_one_element_has_no_gradient_through_layer_norm(run):
    """Eager leaves rounding noise, magnified by 1 / sqrt(eps)."""
    x = (randn(9, 1) * 9).requires_grad_()
    run(lambda x, weight: F.layer_norm(x, [1], weight), x, torch.tensor([1.7])).backward(randn(9, 1))
    assert x.grad.count_nonzero() == 0


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_a_value_that_is_not_finite_spoils_its_own_group_alone(run, value):
    cases = [
        lambda x: (F.layer_norm(x, [6]), F.group_norm(x, 2), F.instance_norm(x), F.rms_norm(x, [6])),
        lambda x: (F.batch_norm(x, None, None, training=True), x.var(2), x.std((0, 1)), F.normalize(x)),
    ]
    x = randn(3, 4, 6)
    x[1, 2, 3] = value
    agree(run, cases, x, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_norm_of_one_element_is_its_size(run, dtype):
    def norms(x):
        return [torch.linalg.vector_norm(x, order, dim=1) for order in (-41, 41, 2, 0.01, 0)]

    info = torch.finfo(dtype)
    x = torch.tensor([[0.05], [-30], [0], [info.max], [-info.tiny]], dtype=dtype)
    assert_close(run(norms, x), norms(x), rtol=0, atol=0)


@pytest.mark.parametrize("value", [0.1, 1.1e20, 1.7e308])
def test_equal_doubles_have_no_spread(run, value):
    def statistics(x):
        return torch.var_mean(x, 1), x.std(), F.layer_norm(x, [7])

    x = torch.full((3, 7), value, dtype=torch.float64)
    zeros = torch.zeros_like(x)
    assert_close(run(statistics, x), ((zeros[:, 0], x[:, 0]), zeros[0, 0], zeros), rtol=0, atol=0)


def test_a_histogram_of_equal_large_numbers(run):
    agree_exactly(run, [lambda x: (x.histc(3), x.histc(10))], torch.full((5,), 1e8))
