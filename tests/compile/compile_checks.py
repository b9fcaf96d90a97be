"""Comparing a compiled function with eager."""

import copy

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import wick


def compiled(function, **keywords):
    return torch.compile(function, backend="wick", **{"fullgraph": True, **keywords})


def counter(name):
    return wick.metrics.counters()[name]


def significant_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_same_layout(actual, expected):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(wanted, torch.Tensor) and wanted.layout == torch.strided and wanted.numel():
            assert significant_strides(got) == significant_strides(wanted)


def check(function, *arguments, fallbacks=None, through=None, **tolerances):
    """Results, strides and the arguments' final values are eager's, with exactly those fallbacks."""
    copies = copy.deepcopy(arguments)
    torch.manual_seed(1)
    expected = function(*copies)
    wick.metrics.reset()
    torch.manual_seed(1)
    actual = (through or compiled(function))(*arguments)
    assert_close(actual, expected, equal_nan=True, **tolerances)
    assert_close(arguments, copies, equal_nan=True, **tolerances)
    assert_same_layout(actual, expected)
    assert wick.metrics.fallbacks() == (fallbacks or {})
    return actual


def relative_error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


@torch.library.custom_op("wick_test::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    """An op that Wick will never have. It notes the strides that it is given."""
    strides_seen.append(x.stride())
    return x * 2


strides_seen = []
double.register_fake(torch.empty_like)
double.register_autograd(lambda _, gradient: double(gradient))
