"""Fixtures for the tests of sharding."""

import gc

import pytest
import torch

import wick
from wick.spmd import _devices


def _start_over(count):
    torch.compiler.reset()
    if wick._native.device_pending():
        gc.collect()
        wick.sync()
    _devices.configure(count)
    wick.metrics.reset()


@pytest.fixture
def devices(request):
    """The number of devices in this process: four, unless the test is given another as this parameter."""
    wick.device()
    count = getattr(request, "param", 4)
    _start_over(count)
    yield count
    _start_over(1)
