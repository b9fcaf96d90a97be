"""Operands in forms that a rule's author may not expect: broadcast, reshaped, or plain Python numbers."""

import pytest
import torch
from torch.testing import assert_close

import wick
from wick._ops.lowering import lower_or_explain
from wick._ops.values import Unsupported

aten = torch.ops.aten


def test_istft_of_a_batch(run):
    window = torch.hann_window(16)
    spectrum = torch.stft(torch.randn(3, 64), 16, 4, window=window, return_complex=True)

    def restore(spectrum, window):
        return torch.istft(spectrum, 16, 4, window=window)

    assert_close(run(restore, spectrum, window), restore(spectrum, window))


@pytest.mark.parametrize("shape", [(1, 3, 4, 3), (2, 3, 1, 3), (1, 3, 1, 3)], ids=str)
def test_folding_windows_that_broadcast(run, shape):
    def fold(windows):
        return aten.unfold_backward(windows, [2, 7, 4], 1, 3, 2)

    windows = torch.randn(shape)
    assert_close(run(fold, windows), fold(windows))
    assert wick.metrics.fallbacks() == {}


@pytest.mark.parametrize("function", [torch.quantile, torch.nanquantile])
def test_the_device_checks_a_tensor_of_quantiles(function):
    x, q = torch.arange(5.0, requires_grad=True), torch.tensor([0.3, 1.0])
    moved = x.to(wick.device())
    with pytest.raises(RuntimeError, match="must be in the range"):
        function(moved, torch.tensor([0.5, -0.1], device=wick.device()))
    for each in (function, torch.compile(function, backend="wick")):
        results = each(moved, q.to(wick.device())).cpu(), function(x, q)
        assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in results))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_vmap_over_scalars_with_python_numbers(run, dtype):
    def mapped(x):
        return torch.vmap(lambda v: (2 * v, v + 1, v / 3.0, 1.5 - v, v // 2, v * True, v**2, v % 3))(x)

    x = torch.arange(-2, 3, dtype=dtype)
    assert_close(run(mapped, x), mapped(x))
    assert wick.metrics.fallbacks() == {}


def test_gradients_through_complex_python_numbers(run):
    def function(z):
        return (z * (1 + 3j)).abs() + (z / 2j).real + torch.exp(1j * z.real).imag + (2j - z).abs()

    z = torch.tensor([1 + 2j, -0.5 + 1j, 3j], requires_grad=True)
    assert_close(*(torch.autograd.grad(y.sum(), z) for y in (run(function, z), function(z))))


def test_a_rule_gets_a_number_for_a_tensor_only_if_it_says_so():
    with pytest.raises(Unsupported, match="a tensor as `self`"):
        lower_or_explain(aten.nonzero_static.default, (2.0,), {"size": 1}, False)
