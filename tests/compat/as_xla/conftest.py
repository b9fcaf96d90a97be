import pytest

import torch_xla
import torch_xla.debug.metrics as met


@pytest.fixture
def device():
    """The device, with nothing pending and nothing counted."""
    torch_xla.sync()
    met.clear_all()
    return torch_xla.device()


@pytest.fixture
def samples():
    """`samples(name)` is how often a metric has ticked."""
    return lambda name: (met.metric_data(name) or [0])[0]
