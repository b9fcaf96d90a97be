"""A failure is an exception that names its cause, and the next call works."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import wick
from compile_checks import compiled


def test_a_bad_shape():
    function = compiled(lambda x, y: x @ y)
    with pytest.raises(RuntimeError, match="reduction dim|cannot be multiplied"):
        function(torch.ones(2, 3), torch.ones(4, 5))
    assert function(torch.ones(2, 3), torch.ones(3, 1)).tolist() == [[3], [3]]


def test_a_bad_index_leaves_the_inputs_unchanged():
    def function(total, table, index):
        total.add_(1)
        return F.embedding(index, table)

    steady, total, table = compiled(function), torch.zeros(()), torch.randn(4, 3)
    with pytest.raises(IndexError, match="17"):
        steady(total, table, torch.tensor([1, 17]))
    assert total == 0
    assert_close(steady(total, table, torch.tensor([1, 2])), table[1:3])


def test_a_label_out_of_range_is_named():
    logits = torch.randn(2, 5, requires_grad=True)
    with pytest.raises(IndexError, match="Target 9 is out of bounds"):
        compiled(lambda x, labels: F.cross_entropy(x, labels))(logits, torch.tensor([1, 9]))


def test_a_tensor_whose_memory_was_freed():
    function, x = compiled(lambda x: x + 1), torch.ones(3)
    function(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory|not allocated"):
        function(x)
    assert function(torch.ones(3)).tolist() == [2, 2, 2]


def test_a_result_too_large_for_the_machine():
    function = compiled(lambda x: x[:, None] + x, dynamic=True)
    with pytest.raises(RuntimeError, match="allocate"):
        function(torch.ones(1 << 23))
    assert function(torch.ones(2)).tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize("freeze", [False, True])
def test_each_allocation_may_fail(freeze):
    net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 4)).eval()
    function = compiled(net.requires_grad_(False), dynamic=True, options={"freeze": freeze})
    function(torch.randn(3, 8))
    failures = 0
    for count in itertools.count():
        x = torch.randn(20 + count, 8)
        wick._native.fail_allocation_after(count)
        try:
            assert_close(function(x), net(x))
        except MemoryError:
            failures += 1
        finally:
            unspent = wick._native.fail_allocation_after(-1)
        assert_close(function(x), net(x))
        if unspent:
            break
    assert failures > 3
    assert wick.metrics.fallbacks() == {}
