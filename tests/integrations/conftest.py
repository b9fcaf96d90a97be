import pytest
from accelerate.state import AcceleratorState

import wick
import wick.integrations


@pytest.fixture
def device():
    return wick.device()


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    """Its state is the process's, and Trainer passes some of it through the environment."""
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
