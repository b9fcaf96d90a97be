"""Inequalities, ranges, symmetries and exact values that functions keep in spite of rounding, as in eager."""

import math

import pytest
import torch
from torch import special
from torch.nn import functional as F

import wick

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
INF = math.inf


def gelu_tanh(x):
    return F.gelu(x, approximate="tanh")


# A function, an open interval, and the least and the most that it gives there.
BOUNDS = [
    (torch.tanh, (0, INF), lambda x: (0, x.clamp_max(1))),
    (torch.sin, (0, INF), lambda x: (-1, x.clamp_max(1))),
    (torch.cos, (0, INF), lambda x: (-1, 1)),
    (torch.tan, (0, 1.5), lambda x: (x, INF)),
    (torch.asin, (0, 1), lambda x: (x, math.pi / 2)),
    (torch.acos, (-1, 1), lambda x: (0, math.pi)),
    (torch.atan, (0, 1), lambda x: (0, x.clamp_max(math.pi / 4))),
    (torch.atan, (1, INF), lambda x: (math.pi / 4, math.pi / 2)),
    (torch.sinh, (0, INF), lambda x: (x, INF)),
    (torch.cosh, (-INF, INF), lambda x: (1, INF)),
    (torch.asinh, (0, INF), lambda x: (0, x)),
    (torch.acosh, (1, INF), lambda x: (0, x)),
    (torch.atanh, (0, 1), lambda x: (x, INF)),
    (torch.exp, (0, INF), lambda x: (1, INF)),
    (torch.exp, (-INF, 0), lambda x: (0, 1)),
    (torch.exp2, (-INF, 0), lambda x: (0, 1)),
    (torch.expm1, (-INF, INF), lambda x: (x.clamp_min(-1), INF)),
    (torch.log, (0, INF), lambda x: (-INF, x - 1)),
    (torch.log1p, (-1, INF), lambda x: (-INF, x)),
    (torch.erf, (0, INF), lambda x: (0, 1)),
    (torch.erfc, (0, INF), lambda x: (0, 1)),
    (torch.erfc, (-INF, 0), lambda x: (1, 2)),
    (special.erfcx, (0, INF), lambda x: (0, 1)),
    (special.erfcx, (-INF, 0), lambda x: (1, INF)),
    (torch.sigmoid, (0, INF), lambda x: (0.5, 1)),
    (torch.sigmoid, (-INF, 0), lambda x: (0, 0.5)),
    (F.silu, (0, INF), lambda x: (0, x)),
    (F.gelu, (0, 1e30), lambda x: (0, x)),
    (gelu_tanh, (-1e9, 0), lambda x: (x, 0)),
    (F.softplus, (-INF, INF), lambda x: (0, INF)),
    (F.logsigmoid, (-INF, INF), lambda x: (-INF, x.clamp_max(0))),
    (F.tanhshrink, (0, INF), lambda x: (0, x)),
]
# These are odd, and give a tiny argument back.
ODD = [torch.sin, torch.tan, torch.asin, torch.atan, torch.sinh, torch.tanh, torch.asinh, torch.atanh]
VALUES = {
    torch.exp: {0: 1, -INF: 0},
    torch.log: {1: 0},
    torch.cos: {0: 1, math.pi: -1},
    torch.sin: {math.pi / 2: 1},
    torch.cosh: {0: 1},
    torch.tanh: {30: 1, -INF: -1},
    torch.asin: {1: math.pi / 2},
    torch.acos: {1: 0, 0: math.pi / 2, -1: math.pi},
    torch.atan: {1: math.pi / 4, INF: math.pi / 2},
    torch.erf: {7: 1},
    torch.erfc: {0: 1, -7: 2},
    special.erfcx: {0: 1},
    special.i1: {-0.0: 0.0},
    torch.sigmoid: {0: 0.5, 50: 1},
}


def sizes(dtype):
    """Of every magnitude, with most where a function's second term is about one rounding; and near 1."""
    info, generator = torch.finfo(dtype), torch.Generator().manual_seed(0)
    uniform = torch.rand(3, 4000, dtype=torch.float64, generator=generator)
    anywhere = torch.lerp(
        *torch.tensor([info.tiny * info.eps, info.max], dtype=torch.float64).log(), uniform[0]
    )
    small = 4 + uniform.flatten() * (math.log(info.eps) - 6)
    steps = torch.arange(-100, 100) * info.eps
    return torch.cat([anywhere.exp(), small.exp(), 1 + steps.double()]).to(dtype)


def broken_bounds(x, results):
    broken = []
    for (function, (start, end), bounds), y in zip(BOUNDS, results, strict=True):
        inside = (x > start) & (x < end)
        low, high = bounds(x)
        if (outside := inside & ~((y >= low) & (y <= high))).any():
            broken.append(f"{function.__name__}({x[outside][0].item()}) is {y[outside][0].item()}")
    return broken


def all_functions(x):
    return [function(x) for function, _, _ in BOUNDS]


@both_dtypes
def test_functions_stay_within_their_bounds(run, dtype):
    x = torch.cat([sizes(dtype), -sizes(dtype)])
    assert not broken_bounds(x, run(all_functions, x))
    assert not wick.metrics.fallbacks()


@both_dtypes
def test_the_interpreter_keeps_the_bounds(on_device, dtype, monkeypatch):
    monkeypatch.setenv("WICK_JIT", "0")
    x = torch.cat([sizes(dtype), -sizes(dtype)])[1:]  # Another length is another program.
    assert not broken_bounds(x, on_device(all_functions, x))


def test_an_epilogue_keeps_the_bound(on_device):
    x = sizes(torch.float32)[:, None]
    assert (on_device(lambda x, one: (x @ one).tanh(), x, torch.ones(1, 3)) <= x).all()


@both_dtypes
def test_odd_functions_start_as_their_argument(on_device, dtype):
    x = sizes(dtype)
    is_tiny = x < math.sqrt(torch.finfo(dtype).eps / 4)
    for function in ODD:
        y, mirrored = on_device(function, x), on_device(function, -x)
        assert y[is_tiny].equal(x[is_tiny]), function
        assert ((y == -mirrored) | y.isnan()).all(), function


@both_dtypes
def test_cosh_is_not_below_sinh(on_device, dtype):
    sinh, cosh = on_device(lambda x: (x.sinh(), x.cosh()), sizes(dtype))
    assert (sinh <= cosh).all()


@both_dtypes
def test_well_known_values_are_exact(on_device, dtype):
    for function, values in VALUES.items():
        x, expected = torch.tensor(list(values.items()), dtype=dtype).T
        y = on_device(function, x.contiguous())
        assert y.equal(expected) and y.signbit().equal(expected.signbit()), function


@both_dtypes
@pytest.mark.skipif(wick._native.current_isa() == "portable", reason="its float64 e is one rounding off")
def test_exp_of_one_is_e(on_device, dtype):
    assert on_device(torch.exp, torch.ones(3, dtype=dtype)).equal(torch.full((3,), math.e, dtype=dtype))


@both_dtypes
def test_powers_and_lengths_that_need_no_rounding_get_none(on_device, dtype):
    x, whole = sizes(dtype), torch.arange(1, 4096, dtype=dtype)
    for base, exponent, expected in ((x, 1, x), (whole, 2, whole * whole), (whole * whole, 0.5, whole)):
        assert on_device(torch.pow, base, torch.full_like(base, exponent)).equal(expected), exponent
    m, n = torch.combinations(whole[:40]).T
    for scale in (1, torch.finfo(dtype).tiny, 2.0**100 if dtype == torch.float32 else 2.0**1000):
        assert on_device(torch.hypot, (n * n - m * m) * scale, 2 * m * n * scale).equal(
            (m * m + n * n) * scale
        )
