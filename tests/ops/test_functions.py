"""Transcendental functions and exact division, over the whole range of each dtype."""

import math

import pytest
import torch
from torch.testing import assert_close

import wick
from agreement import SPECIAL, agree_exactly

# The most ulps by which each may differ from eager's float64 result.
ULPS = {
    **dict.fromkeys(
        ["exp", "exp2", "log", "log2", "log10", "log1p", "expm1", "sin", "cos", "erf", "tanh"], 4
    ),
    **dict.fromkeys(["tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "erfc"], 8),
    "erfinv": 32,
}


def arguments(dtype):
    """Of every magnitude, and near 1."""
    info = torch.finfo(dtype)
    any_size = (
        torch.empty(2000, dtype=torch.float64).uniform_(math.log(info.tiny) - 9, math.log(info.max)).exp()
    )
    near_one = 1 + torch.randn(500, dtype=torch.float64) * torch.logspace(-16, 0, 500)
    sizes = torch.cat([any_size, near_one, torch.logspace(-2, 2.9, 2000, dtype=torch.float64)]).to(dtype)
    return torch.cat([sizes, -sizes, torch.tensor(SPECIAL, dtype=dtype)])


def wide(function, *operands):
    return function(*(x.double() for x in operands)).to(operands[0].dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_errors_stay_within_a_few_ulps(on_device, dtype):
    x, info = arguments(dtype), torch.finfo(dtype)
    for name, ulps in ULPS.items():
        function = getattr(torch, name)
        # Eager's own float64 overflows early.
        kept = x[x.abs() < 709] if name in ("sinh", "cosh") else x[~x.isfinite() | (x.abs() < 1e150)]
        actual, expected = on_device(function, kept), wide(function, kept)
        tolerance = {"rtol": ulps * info.eps, "atol": ulps * info.eps * info.tiny}
        assert_close(actual, expected, **tolerance, equal_nan=True, msg=lambda text, name=name: name + text)
        assert actual[expected == 0].signbit().equal(expected[expected == 0].signbit()), name
    y = x[torch.randperm(len(x))]
    for pair in ((x, y), torch.cartesian_prod(x[-len(SPECIAL) :], x[-len(SPECIAL) :]).T):
        expected = wide(torch.atan2, *pair)
        assert_close(
            on_device(torch.atan2, *pair), expected, rtol=4 * info.eps, atol=info.tiny, equal_nan=True
        )
    assert not wick.metrics.fallbacks()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_gamma_functions(on_device, dtype):
    x, tolerance = arguments(dtype), 64 * torch.finfo(dtype).eps
    x = x[~(x.abs() < torch.finfo(dtype).tiny) | (x == 0)]
    for function in (torch.lgamma, torch.digamma):
        assert_close(
            on_device(function, x), wide(function, x), rtol=tolerance, atol=tolerance, equal_nan=True
        )
    assert not wick.metrics.fallbacks()


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 10), (torch.float64, 22)], ids=str)
def test_logarithms_of_powers_are_integers(on_device, dtype, most):
    powers = torch.arange(most + 1, dtype=dtype)
    tens = torch.tensor([10.0**k for k in range(most + 1)], dtype=dtype)
    assert on_device(torch.log10, tens).equal(powers)
    assert on_device(lambda n: (n * 11 - 120).exp2().log2(), powers).equal(powers * 11 - 120)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integer_division_is_exact_at_every_size(on_device, dtype):
    info = torch.iinfo(dtype)
    shifts = torch.arange(info.bits).repeat_interleave(32)
    x, y = (torch.randint(info.min, info.max, shifts.shape) >> shifts for _ in range(2))
    y = torch.where(y.abs() > 1, y >> torch.randint(info.bits, y.shape), y) | 1
    cases = [
        lambda x, y: [(a // y, a % y, a.fmod(y), a.div(y, rounding_mode="trunc")) for a in (x, x - x % y)]
    ]
    agree_exactly(on_device, cases, x.to(dtype), y.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_float_remainders_are_exact(on_device, dtype):
    y = torch.randn(4000, dtype=dtype)
    x = y * (torch.randn(4000, dtype=dtype) * torch.logspace(-1, 18, 4000, dtype=dtype)).round()
    agree_exactly(on_device, [lambda x, y: (x.fmod(y), x % y, y.fmod(x), x.nextafter(y).fmod(y))], x, y)
