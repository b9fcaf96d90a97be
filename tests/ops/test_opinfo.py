"""Every op that PyTorch's own operator samples reach, forwards and backwards, against its CPU kernel."""

import contextlib
import itertools
import math
import re
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from op_checker import OpChecker

pytestmark = pytest.mark.slow

SAMPLES = 16
# Families without rules, whose samples are slow.
SKIPPED = re.compile(
    r"linalg\.(?!vector_norm|cross)|fft|svd|pca|^lu|cholesky|^qr|matrix_exp|stft|signal|sparse"
)
# Ops that get no special values. Some of eager's kernels crash on them; in the others, which results become
# NaN depends on the order of operations.
FINITE_ONLY = re.compile(
    "grid_sample|_norm$|_mean|conv|attention|hardswish|soft_margin|normal|bernoulli|multinomial"
)
# Where eager is the one that is off: it scrambles a strided input, and leaves noise in a row of one element.
EAGER_DEFECTS = re.compile(r"aten\.\w*batch_norm\w*\.out|aten\.native_layer_norm_backward.*\[1\], ")


def op_infos():
    pytest.importorskip("expecttest")
    from torch.testing._internal import common_methods_invocations as samples

    kinds = ("unary", "binary", "pointwise", "reduce", "other")
    infos = samples.op_db + [info for kind in kinds for info in getattr(samples, f"foreach_{kind}_op_db")]
    return [info for info in infos if not SKIPPED.search(info.name)]


def with_special_values(x):
    if not (isinstance(x, torch.Tensor) and x.is_floating_point() and x.layout == torch.strided):
        return x
    special = torch.tensor([0, 1, -1, 3, math.inf, -math.inf, math.nan], dtype=x.dtype)
    chosen = special[torch.randint(len(special), x.shape)]
    return torch.where(torch.rand(x.shape) < 0.15, chosen, x.detach()).requires_grad_(x.requires_grad)


def run_variants(info, sample, checker):
    """The op, its gradient, and its `out=` and in-place forms."""
    with checker:
        result = info(sample.input, *sample.args, **sample.kwargs)
    outputs = [y for y in tree_leaves(result) if isinstance(y, torch.Tensor) and y.requires_grad]
    grads, out = [torch.randn_like(y) for y in outputs], tree_map_only(torch.Tensor, torch.zeros_like, result)
    with checker:
        torch.autograd.backward(outputs, grads)
    with checker, torch.no_grad():
        if info.supports_out:
            info(sample.input, *sample.args, **sample.kwargs, out=out)
        if info.inplace_variant is not None:
            info.inplace_variant(sample.input, *sample.args, **sample.kwargs)


def run_samples(info, dtype, checker, limit=SAMPLES):
    differentiates = dtype.is_floating_point and info.supports_autograd
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=differentiates))
    for position, sample in enumerate(samples[:: len(samples) // limit + 1]):
        with contextlib.suppress(Exception):  # the checker has seen the error
            if position % 3 == 1 and not FINITE_ONLY.search(info.name):
                sample = sample.transform(with_special_values)
            run_variants(info, sample.noncontiguous() if position % 3 == 2 else sample, checker)


def run_error_inputs(info, checker):
    for error in itertools.islice(info.error_inputs("cpu") if info.error_inputs_func else (), SAMPLES):
        sample = error.sample_input
        with contextlib.suppress(Exception), checker:
            info(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool], ids=str
)
def test_samples(dtype):
    checker = OpChecker()
    with warnings.catch_warnings(action="ignore"):
        for info in op_infos():
            if info.supports_dtype(dtype, "cpu"):
                run_samples(info, dtype, checker)
    assert checker.checked.total() > 1000
    assert [fault for fault in checker.faults if not EAGER_DEFECTS.match(fault)] == []


def test_invalid_calls():
    checker = OpChecker()
    with warnings.catch_warnings(action="ignore"):
        for info in op_infos():
            run_error_inputs(info, checker)
    assert checker.faults == []
