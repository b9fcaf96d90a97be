"""Random programs with random shardings give the unsharded values and gradients."""

import pytest

import wick
from random_programs import check_program
from spmd_helpers import on_devices
from wick.spmd import _programs


def check_all(devices, seeds, front_end):
    partitioned = 0
    for seed in seeds:
        check_program(1000 * devices + seed, front_end)
        partitioned += _programs.take_last() is not None
    assert wick.metrics.fallbacks() == {}
    assert partitioned == 0 if devices == 1 else partitioned > len(seeds) * 0.7


@on_devices(1, 2, 3, 4, 8)
def test_on_the_device(devices):
    check_all(devices, range(15), "device")


@pytest.mark.parametrize(
    ("devices", "front_end"), [(3, "compile"), (4, "cpu"), (8, "compile")], indirect=["devices"]
)
def test_compiled(devices, front_end):
    check_all(devices, range(2), front_end)


@pytest.mark.slow
@on_devices(1, 2, 3, 4, 8)
@pytest.mark.parametrize(("front_end", "count"), [("device", 400), ("compile", 20), ("cpu", 20)])
def test_many(devices, front_end, count):
    check_all(devices, range(100, 100 + count), front_end)
