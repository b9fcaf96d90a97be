"""Comparing many small functions with eager PyTorch in one compiled call."""

import inspect
import math

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import wick

SPECIAL = (0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, -3.0, 7.25, 1e-30, 1e30, math.inf, -math.inf, math.nan)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash(shape) % 1000)).to(dtype)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def _label(case):
    return inspect.getsource(case).strip() if inspect.isfunction(case) else repr(case)


def _compare(label, actual, expected, tolerance):
    assert_close(actual, expected, equal_nan=True, msg=lambda message: f"{label}\n{message}", **tolerance)


def _all_at_once(run, cases, inputs):
    """Each case gets its own copy of the inputs. Gives the copies and the results, by case."""
    copies = [[x.detach().clone().requires_grad_(x.requires_grad) for x in inputs] for _ in cases]
    width = len(inputs)

    def together(*flat):
        return [case(*flat[i * width : (i + 1) * width]) for i, case in enumerate(cases)]

    return copies, run(together, *(x for copy in copies for x in copy))


def _eagerly(function, *arguments):
    return function(*arguments)


def _backward(results):
    outputs = [y for y in tree_leaves(results) if y.requires_grad]
    torch.autograd.backward(outputs, [randn(*y.shape, dtype=y.dtype) for y in outputs])


def agree(run, cases, *inputs, **tolerance):
    """Each case gives eager's results, and gradients if an input requires them, with no fallback."""
    wick.metrics.reset()
    copies, results = _all_at_once(run, cases, inputs)
    eager_copies, eager_results = _all_at_once(_eagerly, cases, inputs)
    for case, actual, expected in zip(cases, results, eager_results, strict=True):
        _compare(_label(case), tree_leaves(actual), tree_leaves(expected), tolerance)
    if any(x.requires_grad for x in inputs):
        _backward(results)
        _backward(eager_results)
        for case, ours, eagers in zip(cases, copies, eager_copies, strict=True):
            _compare(
                f"gradients of {_label(case)}", [x.grad for x in ours], [x.grad for x in eagers], tolerance
            )
    assert not wick.metrics.fallbacks(), wick.metrics.fallbacks()


def agree_exactly(run, cases, *inputs):
    agree(run, cases, *inputs, rtol=0, atol=0)
