"""Special functions, far beyond the few points of PyTorch's own samples. SciPy is the judge."""

import math

import numpy
import pytest
import scipy.special
import torch
from torch import special
from torch.testing import assert_close

import wick

TOLERANCES = {torch.float32: 5e-6, torch.float64: 1e-12}


def computed(function, *inputs):
    result = function(*(x.to(wick.device()) for x in inputs)).cpu()
    assert wick.metrics.fallbacks() == {}
    return result


def judged(function, *inputs):
    with numpy.errstate(all="ignore"):
        return torch.from_numpy(function(*(x.double().numpy() for x in inputs))).to(inputs[0].dtype)


# Each with the size below which an error counts as absolute: that of the swings, for those with zeros.
UNARY = [
    *(
        (getattr(special, f"bessel_{name}"), getattr(scipy.special, name), 0.2)
        for name in ("j0", "j1", "y0", "y1")
    ),
    *(
        (getattr(special, name), getattr(scipy.special, name), 0)
        for name in ("i0", "i1", "i0e", "i1e", "erfcx")
    ),
    (special.modified_bessel_k0, scipy.special.k0, 0),
    (special.modified_bessel_k1, scipy.special.k1, 0),
    (special.scaled_modified_bessel_k0, scipy.special.k0e, 0),
    (special.scaled_modified_bessel_k1, scipy.special.k1e, 0),
    (special.airy_ai, lambda x: scipy.special.airy(x)[0], 1),
    (special.log_ndtr, scipy.special.log_ndtr, 0.01),
    (special.ndtri, scipy.special.ndtri, 0.1),
    (lambda x: torch.polygamma(1, x.abs()), lambda x: scipy.special.polygamma(1, abs(x)), 0),
    (lambda x: torch.polygamma(4, x), lambda x: scipy.special.polygamma(4, x), 100),
]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_functions_of_one_argument(dtype):
    x = torch.cat([torch.rand(500) * 40 - 20, torch.rand(100), torch.logspace(-6, 1.8, 100)]).to(dtype)
    edges = torch.tensor([0, -0.0, -1, 1, 1e-40, 1e30, math.inf, -math.inf, math.nan], dtype=dtype)
    for ours, exact, floor in UNARY:
        tolerance, message = TOLERANCES[dtype], lambda text, ours=ours: f"{ours}: {text}"
        actual, expected = computed(ours, x), judged(exact, x)
        assert_close(actual, expected, rtol=tolerance, atol=tolerance * floor, equal_nan=True, msg=message)
        assert_close(computed(ours, edges), ours(edges), rtol=1e-5, atol=1e-5, equal_nan=True, msg=message)


def test_the_normal_quantile_deep_in_its_tail():
    p = torch.logspace(-320, -1, 200, dtype=torch.float64)
    assert_close(computed(special.ndtri, p), judged(scipy.special.ndtri, p), rtol=1e-11, atol=0)


def test_incomplete_gamma_functions():
    a = torch.logspace(-3, 9, 40, dtype=torch.float64)[:, None]
    x = torch.cat([a * torch.logspace(-2, 2, 21), (a + a.sqrt() * torch.linspace(-4, 4, 21)).abs()], 1)
    for ours, exact in ((torch.igamma, scipy.special.gammainc), (torch.igammac, scipy.special.gammaincc)):
        assert_close(computed(ours, a, x), judged(exact, a, x), rtol=1e-8, atol=1e-9)


def test_the_upper_gamma_function_of_a_tiny_shape():
    a = torch.tensor([1e-300, 1e-20, 1e-10, 9e-4, 2e-3], dtype=torch.float64)[:, None]
    x = torch.tensor([1e-200, 1e-8, 0.3, 1, 1.5], dtype=torch.float64)
    assert_close(computed(torch.igammac, a, x), judged(scipy.special.gammaincc, a, x), rtol=1e-11, atol=0)


def test_zeta():
    s = torch.tensor([0.5, 1, 1.001, 1.5, 2, 3, 7.5, 40, 300], dtype=torch.float64)[:, None]
    q = torch.tensor([-30.3, -2, -0.25, 0, 1e-3, 0.5, 1, 11, 13, 60, 1e4, 1e9], dtype=torch.float64)
    assert_close(
        computed(special.zeta, s, q), judged(scipy.special.zeta, s, q), rtol=1e-11, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("name", [name for name in dir(special) if "polynomial" in name])
def test_polynomials_of_high_degrees(name):
    x = torch.linspace(-1.25, 1.25, 21, dtype=torch.float64)
    degree = torch.tensor([-1, -0.5, 0, 1, 2.9, 7, 32, 33, 40, 101], dtype=torch.float64)[:, None]
    function = getattr(special, name)
    assert_close(computed(function, x, degree), function(x, degree), rtol=1e-9, atol=1e-10)
