"""Random programs with random shardings give the unsharded values and gradients."""

import pytest
import torch

import wick
from random_programs import check_program
from spmd_helpers import last_costs, line, on_devices, sharded
from wick import spmd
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


@on_devices(96)
def test_small_values_on_many_devices(devices):
    check_all(devices, range(12), "device")


@on_devices(512)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_a_small_value_is_gathered_exactly_and_without_padding(devices, dtype):
    x = torch.tensor([[-0.0, 0.0, 3.0], [-7.0, -0.0, 1.0]]).to(dtype)
    marked = sharded(x, line(), "x", None)
    whole = spmd.mark_sharding(marked.flip(1), line(), (None, None)).cpu()
    assert whole.view(torch.uint8).equal(x.flip(1).view(torch.uint8))
    assert max(cost.temporary_bytes for cost in last_costs()) < 2 * devices
