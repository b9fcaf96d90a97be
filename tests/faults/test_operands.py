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
