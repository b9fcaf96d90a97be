"""Fixtures for the tests of `wick.replay`."""

import pytest
import torch
from torch.utils._pytree import tree_map

import wick


@pytest.fixture
def ones():
    return lambda *shape: torch.ones(shape).to(wick.device())


def _snapshot(leaf):
    if not isinstance(leaf, torch.Tensor):
        return type(leaf), repr(leaf)
    if leaf.is_sparse:
        return leaf.is_coalesced(), _snapshot(leaf.to_dense())
    return leaf.device, leaf.dtype, leaf.shape, leaf.stride(), repr(leaf.tolist())


@pytest.fixture
def replays():
    """`replays(program)` runs a generator function with and without the decorator, which it takes.

    It checks that both yield the same bits, and gives the number of calls that were replayed.
    """

    def compare(program):
        histories = []
        for decorate in (lambda function: function, wick.replay):
            torch.manual_seed(0)
            wick.metrics.reset()
            histories.append([tree_map(_snapshot, each) for each in program(decorate)])
        for call, (expected, actual) in enumerate(zip(*histories, strict=True)):
            assert actual == expected, f"call {call}"
        return wick.metrics.counters()["replays"]

    return compare
