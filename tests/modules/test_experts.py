"""`grouped_mm`, as a mixture of experts uses it."""

import pytest
import torch
from torch.nn.functional import grouped_mm
from torch.testing import assert_close

import wick
from agreement import agree, randn


def ends(*positions):
    return torch.tensor(positions, dtype=torch.int32)


# Groups without rows, with few, and with more than one piece of the kernel takes.
@pytest.mark.parametrize("offs", [(0, 1, 1, 8, 21, 30, 32), (5, 1100, 1104)])
def test_groups_of_rows_and_their_gradients(on_device, offs):
    rows, weights = randn(offs[-1], 24).requires_grad_(), randn(len(offs), 40, 24).requires_grad_()
    cases = [
        lambda x, w, e: grouped_mm(x, w.mT, offs=e),
        lambda x, w, e: grouped_mm(x, w.mT.contiguous(), offs=e),
        lambda x, w, e: grouped_mm(w, x.T, offs=e),
    ]
    agree(on_device, cases, rows, weights, ends(*offs), rtol=1e-4, atol=2e-4)


def test_each_form_in_bfloat16(run):
    a, b = randn(3, 16, 24, dtype=torch.bfloat16), randn(3, 24, 32, dtype=torch.bfloat16)
    cases = [
        lambda a, b, e: grouped_mm(a[0], b, offs=e),
        lambda a, b, e: grouped_mm(a[0], b[0], offs=e),
        lambda a, b, e: grouped_mm(a, b[0, :, :16], offs=e),
        lambda a, b, e: grouped_mm(a, b),
    ]
    agree(run, cases, a, b, ends(8, 8, 16))


def test_ends_count_as_the_bounds_of_slices(on_device):
    cases = [lambda x, w, e: grouped_mm(x, w, offs=e), lambda x, w, e: grouped_mm(x.T, x, offs=e)]
    agree(on_device, cases, randn(12, 8), randn(5, 8, 8), ends(9, 4, -3, -100, 2**31 - 1))


def test_rows_past_the_last_group_are_zero(on_device):
    x, weights = randn(12, 8), randn(2, 8, 8)
    actual = on_device(lambda x, w, e: grouped_mm(x, w, offs=e), x, weights, ends(3, 7))
    assert_close(actual, torch.cat([x[:3] @ weights[0], x[3:7] @ weights[1], torch.zeros(5, 8)]))


def test_new_group_sizes_compile_nothing(on_device):
    case = [lambda x, w, e: grouped_mm(x, w, offs=e)]
    for split in (3, 4, 7):
        agree(on_device, case, randn(12, 8), randn(2, 8, 8), ends(split, 12))
    assert wick.metrics.counters()["compiles"] == 0


@pytest.mark.parametrize(
    ("a", "b", "offs", "message"),
    [
        ((4, 6), (2, 6, 8), ends(2, 4), "multiple of 16 bytes"),
        ((4, 8), (3, 8, 8), ends(2, 4), "batch sizes"),
        ((4, 8), (2, 8, 8), ends(2, 4).long(), "int32"),
    ],
)
def test_eagers_errors(on_device, a, b, offs, message):
    with pytest.raises(RuntimeError, match=message):
        on_device(lambda x, w, e: grouped_mm(x, w, offs=e), randn(*a), randn(*b), offs)


def test_the_op_that_transformers_compiles():
    pytest.importorskip("transformers.integrations.moe")
    experts = torch.ops.transformers.grouped_mm_fallback
    cases = [lambda x, w, e: experts(x, w.mT, e), lambda x, w, e: experts(x[:, :5], w, e)]
    inputs = randn(9, 7).requires_grad_(), randn(3, 5, 7).requires_grad_(), ends(2, 2, 8)
    agree(lambda f, *xs: torch.compile(f, backend="wick", fullgraph=True)(*xs), cases, *inputs)
