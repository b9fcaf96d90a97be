"""Fixtures for the device's tests."""

import gc

import pytest

import wick


@pytest.fixture
def device():
    """The device, with nothing pending from earlier tests and no program compiled."""
    lazy = wick.device()
    if wick._native.device_pending():
        gc.collect()
        wick.sync()
    wick._native.clear_program_cache()
    wick.metrics.reset()
    return lazy
