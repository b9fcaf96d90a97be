"""Python and NumPy scalars: a value that changes compiles nothing new, unless it changes a shape."""

import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import wick
from compile_checks import check, compiled, counter

INTEGERS = [2, 3, 4, 6, 5]
FLOATS = [0.5, 0.25, 0.1, 1e-3, 0.7]


def write_at(x, i):
    y, count = x.clone(), x.shape[0] // 4
    y[i] = 1
    y[:, i : i + 2] = x[:, :2]
    y[i : i + count] += x[:count]
    return y


CHANGING = {
    "NumPy integer": (lambda x, i: (x + i, x / i), [*map(numpy.int64, INTEGERS)]),
    "NumPy float": (lambda x, f: x * f, [*map(numpy.float64, FLOATS)]),
    "max and min": (lambda x, i: (x * max(i, 4) + min(i - 4, 1), max(i, 3) + 1), INTEGERS),
    "float in and out": (lambda x, f: (F.leaky_relu(x, f) * max(f, 0.3), f * 2 + 1), FLOATS),
    "index": (lambda x, i: (x[i] * 2, x[-i] + 1), INTEGERS),
    "slice": (lambda x, i: (x[:, i : i + 6 : 2] * 2, x[i : i + x.shape[0] // 4] + 1), INTEGERS),
    "write": (write_at, INTEGERS),
    "range": (lambda x, i: x * torch.arange(i, i + x.shape[1]), INTEGERS),
    "roll and triangle": (lambda x, i: (x.roll((i, -2 * i), (0, -1)), x.triu(i) - x.tril(3 - i)), INTEGERS),
}


@pytest.mark.parametrize("dynamic", [pytest.param(None, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("name", CHANGING)
def test_a_changing_value_makes_no_new_program(name, dynamic):
    function, values = CHANGING[name]
    steady, x = compiled(function, dynamic=dynamic), torch.randn(12, 16)
    for index, value in enumerate(values):
        check(function, x, value, through=steady)
        assert index < 2 or wick.metrics.timers()["compile"] == 0


def test_a_moving_slice_follows_its_tensors_shape_and_ends():
    def function(x, i):
        return x[i : i + x.shape[1]] + x[i], x[-i] * 2

    steady = compiled(function, dynamic=True)
    for rows, columns, position in [(9, 3, 2), (9, 3, 6), (12, 5, 7), (12, 2, 10), (12, 5, 9), (9, 3, -4)]:
        check(function, torch.randn(columns, rows).t(), position, through=steady)
    with pytest.raises((IndexError, RuntimeError)):
        steady(torch.randn(9, 3), 9)


def test_values_from_random_are_eagers():
    def function(x):
        y = x * random.randint(30, 100) + random.uniform(1, 2)
        torch._dynamo.graph_break()
        return y + random.random(), torch.ones(random.randrange(2, 4))

    steady, x = compiled(function, fullgraph=False), torch.randn(3)
    for seed in range(4):
        random.seed(seed)
        expected = function(x)
        random.seed(seed)
        assert_close(steady(x), expected)


def test_values_from_random_make_no_new_program():
    steady, x = compiled(lambda x: x * random.uniform(0, 1) + random.randint(1, 99)), torch.zeros(3)
    steady(x)
    wick.metrics.reset()
    random.seed(0)
    assert len({steady(x)[0].item() for _ in range(5)}) > 1
    assert counter("compiles") == 0


def test_a_float_keeps_double_precision():
    steady, x = compiled(lambda x, f: (x * f, f / 3)), torch.ones(2, dtype=torch.float64)
    for value in (0.1, 1 + 2**-50, 1e-300, 1e300):
        product, third = steady(x, value)
        assert (product.tolist(), third) == ([value] * 2, value / 3)


def test_a_scale_factor_gives_eagers_size():
    def function(x, scale):
        return F.interpolate(x, scale_factor=scale, mode="bilinear", recompute_scale_factor=True)

    steady, x = compiled(function), torch.randn(1, 2, 10, 30)
    for scale in (1.9, 0.7 - 2**-52, 0.7 + 2**-52):
        check(function, x, scale, through=steady)


def test_a_number_that_is_a_size_and_an_index_into_a_list():
    def function(items, i):
        return torch.zeros(i) + items[i], items[i:]

    steady = compiled(function)
    for i in (3, 5):
        assert_close(steady(list(range(8)), i), function(list(range(8)), i))


def test_size_arithmetic_runs_once_for_each_shape(monkeypatch):
    calls = []
    monkeypatch.setattr(wick._function.Description, "call", lambda *arguments: calls.append(arguments))

    def function(x):
        rows, columns = x.shape
        return x.view(rows * 2, columns // 2).softmax(0) / (rows + columns)

    check(function, torch.randn(3, 8), through=compiled(function, dynamic=True))
    assert not calls
