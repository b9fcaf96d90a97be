"""Sizes and numbers that change between calls."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import wick
from compile_checks import check, compiled, counter, double


def test_each_size_gets_a_program_from_one_trace():
    def function(x, weight):
        y = torch.conv2d(x, weight, stride=2)
        return y.view(y.shape[0], -1, y.shape[2] * y.shape[3]).softmax(-1) / y.shape[3], y.shape[2]

    traces = CompileCounterWithBackend("wick")
    steady, weight = torch.compile(function, backend=traces, dynamic=True), torch.randn(4, 3, 2, 2)
    for shape in [(5, 3, 9, 11), (6, 3, 12, 7), (2, 3, 8, 8), (5, 3, 9, 11)]:
        check(function, torch.randn(shape), weight, through=steady)
        assert counter("executions") == 1
    assert counter("compiles") == 0
    assert traces.frame_count == 1


def test_strides_that_change():
    def function(x):
        return double(x * 2) + x

    steady = compiled(function, dynamic=True)
    for x in (torch.randn(4, 9)[:, :5], torch.randn(4, 11)[:, :5], torch.randn(5, 4).t()):
        assert_close(steady(x), function(x))


def test_the_programs_that_were_used_longest_ago_go_first(request):
    request.addfinalizer(lambda: wick._native.clear_program_cache(256 << 20))
    steady = compiled(lambda x: x + 1, dynamic=True)

    def compiles_for(size):
        wick.metrics.reset()
        assert steady(torch.zeros(size)).sum() == size
        return counter("compiles")

    wick._native.clear_program_cache()
    compiles_for(9)
    # Each size is there twice: by its graph, and by its arguments. This leaves room for two sizes.
    wick._native.clear_program_cache(wick._native.clear_program_cache() * 7 // 4)
    assert [compiles_for(size) for size in (2, 3, 2, 4, 5, 3, 5)] == [1, 1, 0, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("function", "numbers"),
    [
        (lambda x, rate: x * rate, [0.5, 0.25, -0.0, 0.0, 1e30]),
        (lambda x, rate: x.add(x.exp(), alpha=-rate / 2).clamp(max=rate), [0.5, 0.25, 0.1, 3.0]),
        (lambda x, step: x + step * 2, [3, 4, 5, 1 << 40]),
    ],
    ids=["factor", "alpha", "integer"],
)
def test_a_changing_number_stops_causing_compiles(function, numbers):
    traces = CompileCounterWithBackend("wick")
    steady, x = torch.compile(function, backend=traces), torch.randn(5)
    for index, number in enumerate(numbers):
        check(function, x, number, through=steady)
        assert index < 2 or counter("compiles") == 0
    assert traces.frame_count == 2


def test_a_moving_slice():
    def function(x, start):
        x.select(1, start).copy_(x[:, start + 1 : start + 4 : 2].sum(1))
        x[start - 1 : start + 1].mul_(2)
        return x.exp().select(0, start) + 1

    steady, x = compiled(function), torch.randn(12, 12)
    for start in (2, 3, 4, 7, 5, 8, -6):
        check(function, x, start, through=steady)
        assert start < 4 or counter("compiles") == 0
    with pytest.raises((IndexError, RuntimeError)):
        steady(x, 12)


def test_a_number_that_eager_refuses_is_refused():
    steady = compiled(lambda x, value: x.masked_fill(x > 0, value))
    x = torch.ones(3, dtype=torch.int32)
    for value in (2, 3, 4):
        assert steady(x, value).tolist() == [value] * 3
    with pytest.raises(RuntimeError, match="overflow"):
        steady(x, 1 << 40)
    assert steady(x, 5).tolist() == [5] * 3
