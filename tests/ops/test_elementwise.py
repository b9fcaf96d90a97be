import math

import pytest
import torch
import torch.nn.functional as F

from agreement import SPECIAL, agree, agree_exactly, randn


def test_functions_of_special_values(run):
    names = """abs neg sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh
        asinh acosh atanh erf sigmoid floor ceil trunc round frac sign isnan isinf logical_not nan_to_num"""
    agree(run, [getattr(torch, name) for name in names.split()], torch.tensor(SPECIAL))


def test_arithmetic_on_every_pair_of_special_values(run):
    x = torch.tensor(SPECIAL)
    names = "add sub mul div maximum minimum fmax fmin eq ne lt le gt ge logical_xor floor_divide"
    agree_exactly(run, [getattr(torch, name) for name in names.split()], x[:, None], x)
    agree(run, [torch.pow, torch.xlogy, torch.logaddexp], x[:, None], x)


def test_zero_keeps_its_sign(run):
    cases = [
        lambda x: 1 / (x * 1),
        lambda x: 1 / (x + 0),
        lambda x: 1 / (x + -0.0),
        lambda x: 1 / x.relu(),
        lambda x: 1 / (x // 2),
        lambda x: 1 / (x - 0.25).round(),
    ]
    agree_exactly(run, cases, torch.tensor([0.0, -0.0]))


def test_logarithms_are_exact_at_whole_powers(run):
    cases = [lambda x: (2**x).log2(), lambda x: (10**x).log10()]
    agree_exactly(run, cases, torch.arange(9))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integer_division_is_exact(run, dtype):
    x = torch.tensor([torch.iinfo(dtype).max, torch.iinfo(dtype).min + 1, -7, -6, 0, 5, 7], dtype=dtype)
    cases = [
        lambda x, y: (x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")),
        lambda x, y: (x // 3, x % -3, 9 % y, x * y, x << 2, x >> 1, x & y, ~x, x**2),
    ]
    agree_exactly(run, cases, x[:, None], torch.tensor([-3, -1, 2, 7], dtype=dtype))


def test_integer_division_by_zero_raises(run):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(lambda x, y: x // y, torch.tensor([4, 2]), torch.tensor([1, 0]))


def test_type_promotion(run):
    cases = [
        lambda flag, byte, half, double: (flag + flag, flag * 2, flag + byte, flag | flag),
        lambda flag, byte, half, double: (byte + 200, byte * 2.5, byte / 3, byte.sqrt(), byte > 2.5, -byte),
        lambda flag, byte, half, double: (half + double, half * 0.1, half == 0.1, half + byte, half / 3),
        lambda flag, byte, half, double: (torch.where(flag, byte, half), byte.clamp(0.5, 9), double + byte),
        lambda flag, byte, half, double: (
            half.to(torch.int16),
            byte.to(torch.int8),
            half.half(),
            half.bool(),
        ),
    ]
    flag, byte = torch.tensor([True, False, True]), torch.tensor([1, 100, 255], dtype=torch.uint8)
    half = torch.tensor([0.1, -3.7, 300], dtype=torch.bfloat16)
    agree(run, cases, flag, byte, half, torch.tensor(0.3, dtype=torch.float64))


def test_ops_with_numbers(run):
    cases = [
        lambda x: (x**2, x**3, x**0.5, x**-0.5, x**-1, x**0, x**1.7, 2**x),
        lambda x: (x.clamp(-1, 2), x.clamp(2, -1), x.clamp(min=math.nan), x.clamp(max=-math.inf)),
        lambda x: (x.add(x, alpha=0.3), x.sub(2, alpha=3), 1 - x, x.masked_fill(x > 0, -math.inf)),
        lambda x: (x.lerp(x * 2, 0.25), x.lerp(x + 1, 0.75), x.addcmul(x, x, value=2), x.addcdiv(x, x)),
    ]
    agree(run, cases, torch.tensor(SPECIAL))


def test_in_place_and_out_variants(run):
    cases = [
        lambda x, y: x.clone().mul_(y).add_(2).sigmoid_(),
        lambda x, y: x.clone().lt_(y),
        lambda x, y: torch.add(x, y, out=torch.empty_like(x)),
        lambda x, y: x.clone().copy_(y),
    ]
    agree(run, cases, randn(3, 5), randn(5, dtype=torch.float64))


def test_activations_and_their_gradients(run):
    cases = [F.relu6, F.leaky_relu, F.elu, F.selu, F.celu, F.gelu, F.silu, F.mish, F.hardswish, F.hardsigmoid]
    cases += [F.softplus, F.logsigmoid, F.glu, F.softshrink, F.hardshrink, torch.tanh, torch.sigmoid]
    cases += [
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: F.prelu(x, x[0]),
        lambda x: F.threshold(x, 1, 7),
    ]
    agree(run, cases, (randn(9, 6) * 4).requires_grad_())


def test_gradients_at_the_kinks(run):
    x = torch.tensor([-3.0, -1.0, -0.0, 0.0, 1.0, 3.0, 6.0, math.inf, -math.inf], requires_grad=True)
    agree_exactly(run, [F.relu, F.relu6, F.hardtanh, F.leaky_relu, torch.abs], x)


def test_relu_passes_nan_both_ways(run):
    agree_exactly(run, [F.relu], torch.tensor([math.nan, -1, 1], requires_grad=True))


def test_empty_tensors(run):
    cases = [
        lambda x: x.exp() + 1,
        lambda x: x > 0,
        lambda x: x.sum(0),
        lambda x: x.softmax(1),
        lambda x: x.T @ x,
    ]
    agree(run, [*cases, lambda x: (x.mean(), x.prod(), x.any(), x.all(0), x.amax(1))], torch.ones(0, 3))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16], ids=str)
def test_ops_on_small_integers_as_they_lie(on_device, dtype):
    x, y = (
        each.to(dtype) for each in torch.meshgrid(torch.arange(256) * 257, torch.arange(256), indexing="ij")
    )
    cases = [torch.mul, torch.maximum, torch.minimum, torch.eq, torch.ne, torch.lt, torch.ge]
    agree_exactly(on_device, cases, x.contiguous(), y.contiguous())
    agree_exactly(on_device, [torch.logical_not], x < y)


def test_the_gradient_of_gelu_is_accurate_with_one_exponential(run):
    def slope(x):
        return torch.ops.aten.gelu_backward(torch.ones_like(x), x)

    x = torch.cat([torch.linspace(-15, 15, 60001), torch.tensor([0.0, 1e-30, -1e-30, 1e30, -1e30])])
    torch.testing.assert_close(run(slope, x).double(), slope(x.double()), rtol=0, atol=2.5e-7)
    assert run(slope, torch.tensor([0.0, -0.0])).tolist() == [0.5, 0.5]
    assert run(slope, torch.tensor([torch.inf, -torch.inf, torch.nan])).isnan().all()
