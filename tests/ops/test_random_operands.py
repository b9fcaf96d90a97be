"""Seeded random layouts, dtypes and special values, op by op. Results need eager's strides too."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F

from agreement import SPECIAL
from op_checker import OpChecker
from wick._ops import TORCH_DTYPES

UNARY = """abs neg sign relu sqrt floor round exp sigmoid logical_not bitwise_not isnan clone sum mean amax
    argmin nan_to_num any zeros_like"""
BINARY = """add sub rsub mul div floor_divide remainder fmod pow eq lt ge maximum fmin bitwise_and bitwise_xor
    bitwise_right_shift logical_or clamp_min clamp_max"""
NUMBERS = (
    True,
    0,
    1,
    -1,
    2,
    3,
    300,
    -129,
    2**40,
    0.5,
    -0.0,
    2.0,
    0.1,
    -7.5,
    1e39,
    float("inf"),
    float("nan"),
)


def laid_out(generator, x):
    """x's values with the dimensions in a random order, and sometimes with gaps."""
    order = generator.sample(range(x.dim()), x.dim())
    if x.dim() == 4 and generator.random() < 0.5:
        order = [0, 2, 3, 1]
    step = generator.choice([1, 1, 1, 2])
    memory = torch.empty_permuted([size * step for size in x.shape], order, dtype=x.dtype)
    return memory[(slice(None, None, step),) * x.dim()].copy_(x)


def operand(generator, shape):
    dtype = generator.choice(TORCH_DTYPES)
    shape = [generator.choice([size, size, 1]) for size in shape[generator.randint(0, len(shape)) :]]
    choices = torch.tensor(SPECIAL[:9] + SPECIAL[11:] if dtype.is_floating_point else range(-9, 10))
    return laid_out(generator, choices[torch.randint(len(choices), shape)].to(dtype))


def elementwise_call(generator):
    shape = [generator.choice([1, 2, 3, 5, 9]) for _ in range(generator.randint(0, 4))]
    x = operand(generator, shape)
    if generator.random() < 0.3:
        return getattr(torch, generator.choice(UNARY.split())), x
    y = generator.choice(NUMBERS) if generator.random() < 0.4 else operand(generator, shape)
    name = generator.choice(BINARY.split())
    is_in_place = generator.random() < 0.2 and hasattr(x, f"{name}_")
    return getattr(torch.Tensor, f"{name}_") if is_in_place else getattr(torch, name), x, y


def layer_call(generator):
    def variable(*shape):
        return laid_out(generator, torch.randn(shape)).requires_grad_()

    batch, channels, height, width = (generator.choice([1, 2, 4, 7]) for _ in range(4))
    kernel = generator.choice([1, 3])
    weight = variable(channels, channels, kernel, kernel)
    layer = generator.choice(
        [
            lambda x: F.conv2d(x, weight, padding=1),
            lambda x: F.conv2d(x, variable(channels, 1, 3, 3), padding=1, groups=channels),
            lambda x: F.conv_transpose2d(x, weight, stride=2),
            lambda x: F.conv1d(x[:, :, 0], weight[:, :, 0], padding=1),
            lambda x: F.max_pool2d(x, 3, 2, 1),
            lambda x: F.avg_pool2d(x, 3, 1, 1),
            # For some layouts with a dimension of size 1, eager's gradient mixes up the elements.
            lambda x: -x if 1 in x.shape else F.batch_norm(x, torch.zeros(channels), torch.ones(channels)),
            lambda x: F.interpolate(x, scale_factor=2),
            lambda x: torch.cat([x, x.softmax(1)], 1),
            lambda x: x.mean((2, 3), keepdim=True) * x,
        ]
    )

    def differentiate(x):
        y = layer(x)
        y.backward(laid_out(generator, torch.randn(y.shape)))

    return differentiate, variable(batch, channels, height, width)


def check(make_call, seed, count):
    generator, checker = random.Random(seed), OpChecker()
    torch.manual_seed(seed)
    for _ in range(count):
        function, *arguments = make_call(generator)
        with contextlib.suppress(RuntimeError, TypeError, IndexError), checker:
            function(*arguments)
    assert checker.faults == []
    assert checker.checked.total() > count / 2


def test_elementwise_ops():
    check(elementwise_call, seed=0, count=1000)


def test_layers():
    check(layer_call, seed=0, count=100)


def test_the_order_among_strides_of_dimensions_of_size_one_counts():
    """With the first and third strides equal, eager would take this for channels-last."""
    x = torch.randn(50).as_strided((1, 7, 1, 2), (112, 2, 224, 28)).requires_grad_()
    with OpChecker() as checker:
        F.max_pool2d(x, 3, 2, 1).sum().backward()
    assert checker.faults == [] and checker.checked[torch.ops.aten.max_pool2d_with_indices_backward.default]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 6))
def test_many_more(seed):
    check(elementwise_call, seed, count=8000)
    check(layer_call, seed, count=1000)
