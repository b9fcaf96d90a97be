"""These tests need a GPU, or the mock of one: `make cuda` has the mock, and `make gpu` the real thing."""

import math
import os

import pytest
import torch

os.environ["WICK_CUDA"] = "1"
# So that a GPU's products and convolutions can be compared with the CPU's.
torch.backends.fp32_precision = "ieee"


def pytest_addoption(parser):
    parser.addoption(
        "--sweep-seconds", type=float, default=math.inf, help="skip the rest of the sweeps after that"
    )


@pytest.fixture
def is_mock(pytestconfig):
    return pytestconfig.pluginmanager.has_plugin("cuda.mock.plugin")


@pytest.fixture
def driver(is_mock):
    """For a test that looks inside the mock."""
    return pytest.importorskip("cuda.mock.driver") if is_mock else pytest.skip("needs the mock")


@pytest.fixture
def enable_cudnn():
    """Importing PyTorch's operator samples forbids assigning the flag, and `flags` resets the precision."""
    before = torch.backends.cudnn.enabled
    yield torch._C._set_cudnn_enabled
    torch._C._set_cudnn_enabled(before)
