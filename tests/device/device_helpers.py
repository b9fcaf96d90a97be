"""What the device's tests share."""

import subprocess
import sys
import textwrap

import torch

import wick


def count(name):
    return wick.metrics.counters()[name]


def pending():
    return wick._native.device_pending()


def computed(indices, device):
    """Indices whose values, and even their range, only a program can tell."""
    return torch.tensor(indices, dtype=torch.float32).to(device).long()


def assert_same(actual, expected, **tolerances):
    """`actual` is on the device, and has the dtype, shape and values of `expected`."""
    assert actual.device == wick.device()
    torch.testing.assert_close(actual.detach().cpu(), expected.detach(), equal_nan=True, **tolerances)


def assert_equal(actual, expected):
    assert_same(actual, expected, rtol=0, atol=0)


def run_script(source, *arguments, timeout=300):
    """Runs Python source in a fresh process, which must end well, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout
