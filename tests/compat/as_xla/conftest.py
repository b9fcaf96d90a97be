import pytest
import torch

import torch_xla
import torch_xla.debug.metrics as met
from torch_xla._internal import pjrt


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


@pytest.fixture
def replicas(monkeypatch, device):
    """`replicas(count, function)` gives each one's result. Forking spares them importing PyTorch."""

    def run(count, function):
        monkeypatch.setenv("CPU_NUM_DEVICES", str(count))
        monkeypatch.setenv("WICK_TIMEOUT", "120")
        return list(pjrt.run_multiprocess(function, start_method="fork").values())

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # libgomp's threads don't survive a fork
    yield run
    torch.set_num_threads(threads)
