"""Seeded random graphs agree with eager, with the passes on and off, on every instruction set."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import wick
from compile_checks import compiled, double

SIZES = (1, 2, 3, 5, 7, 8, 9, 17, 33)


class Recipe:
    """Draws a list of steps by trying them on real tensors. No step amplifies rounding errors much."""

    def __init__(self, seed, length=14, writes=True):
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        self.inputs, self.steps, self.values = [], [], []
        self.add_input([self.random.choice(SIZES) for _ in range(self.random.choice((2, 3, 4, 4)))])
        kinds = [self.unary, self.binary, self.binary, self.view, self.view, self.reduce, self.product]
        kinds += [self.image, self.join, self.write if writes else self.binary, self.foreign]
        for _ in range(length):
            index = len(self.values) - 1 - min(int(self.random.expovariate(0.7)), len(self.values) - 1)
            self.random.choice(kinds)(index, self.values[index])
        self.outputs = {len(self.values) - 1, *self.random.sample(range(len(self.values)), 2)}

    def __call__(self, *inputs):
        values, inputs = [], iter(inputs)
        for function, operands in self.steps:
            values.append(function(*(values[i] for i in operands)) if function else next(inputs))
        return [values[index] for index in sorted(self.outputs)]

    def add(self, function, *operands):
        self.steps.append((function, operands))
        self.values.append(function(*(self.values[index] for index in operands)))

    def add_input(self, shape):
        """With its axes in any order, and perhaps with gaps."""
        order = self.random.sample(range(len(shape)), len(shape))
        gap = self.random.choice((1, 1, 2))
        memory = torch.randn([*(shape[axis] for axis in order), gap])[..., -1]
        self.inputs.append(memory.permute([order.index(axis) for axis in range(len(shape))]))
        self.steps.append((None, ()))
        self.values.append(copy.deepcopy(self.inputs[-1]))
        return len(self.values) - 1

    def unary(self, index, _):
        functions = [torch.relu, torch.tanh, torch.sigmoid, torch.abs, torch.cos, F.gelu, F.silu, torch.neg]
        self.add(
            self.random.choice(
                [*functions, lambda x: x.clamp(-0.5, 1) * 1.5, lambda x: x.double().to(x.dtype)]
            ),
            index,
        )

    def binary(self, index, x):
        alike = [
            other for other, value in enumerate(self.values) if value.shape == x.shape and other != index
        ]
        shape = [self.random.choice((1, size)) for size in x.shape[self.random.randrange(x.dim()) :]]
        other = self.random.choice(alike) if alike and self.random.random() < 0.6 else self.add_input(shape)
        functions = [
            torch.add,
            torch.sub,
            torch.maximum,
            lambda a, b: a * b.tanh(),
            lambda a, b: a / (b.abs() + 1),
        ]
        self.add(self.random.choice([*functions, lambda a, b: torch.where(a > b, b, a)]), index, other)

    def view(self, index, x):
        axis, start = self.random.randrange(x.dim()), self.random.randrange(min(x.shape))
        functions = [
            lambda x: x.transpose(axis, -1),
            lambda x: x.narrow(axis, start, x.shape[axis] - start)[..., ::2],
            lambda x: x.reshape(x.shape[::-1]),
            lambda x: x.flip(axis),
            lambda x: x.flatten(axis),
            lambda x: x.split(2, axis)[-1],
            lambda x: x.expand(2, *x.shape) + 0 if x.dim() < 4 else x.select(axis, start),
        ]
        self.add(self.random.choice(functions), index)

    def reduce(self, index, x):
        axis = self.random.randrange(x.dim())
        functions = [
            lambda x: x.mean(axis, keepdim=True),
            lambda x: x - x.amax(axis, keepdim=True),
            lambda x: x.softmax(axis),
            lambda x: F.layer_norm(x, x.shape[axis:], eps=0.1),
        ]
        self.add(self.random.choice(functions), index)

    def product(self, index, x):
        weight = self.add_input([x.shape[-1], self.random.choice(SIZES)])
        self.add(lambda x, weight: x @ weight / x.shape[-1] ** 0.5, index, weight)

    def image(self, index, x):
        if x.dim() != 4:
            return
        kernel, stride = self.random.choice((1, 3)), self.random.choice((1, 2))
        groups = self.random.choice((1, x.shape[1]))
        channels = self.random.choice(SIZES) if groups == 1 else groups
        weight = self.add_input([channels, x.shape[1] // groups, kernel, kernel])
        pool = self.random.choice([F.max_pool2d, F.avg_pool2d, lambda x, *_: x])

        def convolve(x, weight):
            y = F.conv2d(x, weight, None, stride, kernel // 2, 1, groups) / weight[0].numel() ** 0.5
            return pool(y, 3, 1, 1)

        self.add(convolve, index, weight)

    def join(self, index, x):
        axis = self.random.randrange(x.dim())
        self.add(self.random.choice([lambda x: torch.cat([x, -x], axis), lambda x: F.pad(x, (1, 2))]), index)

    def write(self, index, x):
        axis = self.random.randrange(x.dim())

        def halve_one_slice(x):
            x.select(axis, -1).mul_(0.5)
            return x + 1

        self.add(halve_one_slice, index)

    def foreign(self, index, _):
        self.add(lambda x: double(x) / 2, index)


@pytest.fixture
def settings():
    every_pass = ",".join(wick._native.PASSES)
    yield [(isa, disabled) for isa in wick._native.supported_isas() for disabled in ("", every_pass)] + [
        (None, disabled) for disabled in wick._native.PASSES
    ]
    wick._native.override_settings(None, None)


def seeds(quick, total):
    slow = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, total))
    return pytest.mark.parametrize("seed", [*range(quick), *slow])


@seeds(20, 600)
def test_a_random_graph(seed, settings):
    recipe = Recipe(seed)
    final_inputs = copy.deepcopy(recipe.inputs)
    expected = recipe(*final_inputs)
    function = compiled(make_fx(recipe.__call__)(*copy.deepcopy(recipe.inputs)))
    for isa, disabled_passes in settings:
        wick._native.override_settings(isa, disabled_passes)
        inputs = copy.deepcopy(recipe.inputs)
        actual = function(*inputs)
        assert_close((actual, inputs), (expected, final_inputs), rtol=1e-4, atol=1e-4)
    assert wick.metrics.fallbacks().keys() <= {"wick_test::double"}


@seeds(6, 300)
def test_a_random_graphs_gradients(seed):
    recipe = Recipe(seed, writes=False)
    function = compiled(make_fx(recipe.__call__)(*recipe.inputs))
    gradients = []
    for run, dtype in ((function, torch.float32), (recipe, torch.float64)):
        inputs = [x.detach().to(dtype).requires_grad_() for x in recipe.inputs]
        loss = sum(output.sin().sum() for output in run(*inputs))
        gradients.append(torch.autograd.grad(loss, inputs, materialize_grads=True))
    assert_close(*gradients, rtol=1e-3, atol=1e-3, check_dtype=False)
