"""Meshes, specs, the tiles that they give, and their mistakes."""

import numpy
import pytest
import torch

import wick
from spmd_helpers import line, on_devices, sharded, square
from wick import spmd
from wick.spmd import _devices

pytestmark = pytest.mark.usefixtures("devices")


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        ((None, None), "{replicated}"),
        (("x", "y"), "{devices=[2,2]0,1,2,3}"),
        ((1, 0), "{devices=[2,2]0,2,1,3}"),
        (("x", None), "{devices=[2,1,2]0,1,2,3 last_tile_dim_replicate}"),
        ((None, "y"), "{devices=[1,2,2]0,2,1,3 last_tile_dim_replicate}"),
        ((("y", "x"), None), "{devices=[4,1]0,2,1,3}"),
        (((), ["x", 1]), "{devices=[1,4]0,1,2,3}"),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_spec_gives_its_tiles(spec, text, transposed):
    whole = torch.arange(35.0).view(7, 5).T if transposed else torch.arange(35.0).view(5, 7)
    tensor = sharded(whole, square(), *spec)
    assert str(spmd.sharding_of(tensor)) == text
    seen = torch.zeros(5, 7)
    for device, shard in enumerate(spmd.local_shards(tensor)):
        assert shard.device == device
        assert torch.equal(shard.data, whole[shard.indices])
        seen[shard.indices] += 1
    assert (seen == spmd.sharding_of(tensor).replicas).all()
    assert wick.metrics.counters()["compiles"] == 0


def test_an_uneven_split_ends_in_short_and_empty_shards():
    mesh = spmd.Mesh(numpy.array([3, 2, 1, 0]), [4])
    shards = spmd.local_shards(sharded(torch.arange(5), mesh, 0))
    assert [shard.data.tolist() for shard in shards] == [[], [4], [2, 3], [0, 1]]


@on_devices(1)
def test_on_one_device_every_sharding_is_replicated():
    tensor = sharded(torch.ones(3, 2), line(), "x", None)
    assert spmd.sharding_of(tensor).is_replicated
    assert spmd.sharding_of(spmd.clear_sharding(tensor)) is None
    assert wick.metrics.counters()["compiles"] == 0


def test_the_picture_names_the_devices_and_their_parts():
    assert spmd.draw_sharding(sharded(torch.ones(5, 3), square(), "y", None)).splitlines() == [
        "[5, 3] as {devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}",
        "┌──────────────┐",
        "│ devices 0, 2 │",
        "│   [0:3, :]   │",
        "├──────────────┤",
        "│ devices 1, 3 │",
        "│   [3:5, :]   │",
        "└──────────────┘",
    ]


@on_devices(8)
def test_a_third_split_dimension_repeats_the_grid():
    picture = spmd.draw_sharding(sharded(torch.ones(2, 2, 2), spmd.Mesh(range(8), (2, 2, 2)), 0, 1, 2))
    assert picture.count("┌") == 2
    assert picture.index("device 3") < picture.index("└") < picture.index("device 4")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((range(4), (2, 3)), ValueError, r"shape \(2, 3\) needs 6 devices, but got 4"),
        (([0, 1, 1, 3], (4,)), ValueError, "device 1 appears more than once"),
        (([0, 0, 1, 3], (4,)), ValueError, "device 0 appears more than once"),
        ((range(8), (8,)), ValueError, "names device 4, but there are 4 devices.*WICK_NUM_DEVICES"),
        (([-1, 0, 1, 2], (4,)), ValueError, "names device -1"),
        ((range(2), (2,)), ValueError, "must hold every device: this one has 2"),
        ((range(4), (-2, -2)), ValueError, "positive sizes"),
        (([], ()), ValueError, "positive sizes"),
        ((range(4), 4), TypeError, "shape must be a sequence of integers"),
        (([0.0, 1, 2, 3], (4,)), TypeError, "device_ids must be a sequence of integers"),
        ((range(4), (2, 2), ("x",)), ValueError, "needs 2 axis names, but got 1"),
        ((range(4), (2, 2), ("x", "x")), ValueError, "name 'x' is given more than once"),
        ((range(4), (4,), "data"), TypeError, r"such as \('data',\)"),
        ((range(4), (2, 2), (0, 1)), TypeError, "must be strings"),
    ],
)
def test_a_bad_mesh_names_the_mistake(arguments, error, message):
    with pytest.raises(error, match=message):
        spmd.Mesh(*arguments)


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        (("x",), ValueError, r"has length 1, but the tensor of shape \(4, 6\) has rank 2"),
        (("x", "z"), ValueError, r"no axis 'z'; its axes are \('x', 'y'\)"),
        ((0, 2), ValueError, "axis 2 is out of range"),
        ((-1, None), ValueError, "axis -1 is out of range"),
        (("x", 0), ValueError, "uses mesh axis 'x' more than once"),
        ((("y", "y"), None), ValueError, "uses mesh axis 'y' more than once"),
        ((1.0, None), TypeError, "not 1.0"),
        ((True, None), TypeError, "not True"),
        ("xy", TypeError, "a spec is a tuple"),
    ],
)
def test_a_bad_spec_names_the_mistake_and_changes_nothing(spec, error, message):
    tensor = sharded(torch.ones(4, 6), square(), "x", "y")
    with pytest.raises(error, match=message):
        spmd.mark_sharding(tensor, square(), spec)
    assert spmd.sharding_of(tensor).tiles == (2, 2)


def test_what_cannot_be_marked_is_named():
    with pytest.raises(TypeError, match=r"on cpu: move it to wick.device\(\)"):
        spmd.mark_sharding(torch.ones(4), line(), ("x",))
    with pytest.raises(TypeError, match="complex64"):
        sharded(torch.ones(4, dtype=torch.complex64), line(), "x")
    with pytest.raises(ValueError, match="at most 8 dimensions"):
        sharded(torch.ones([1] * 9), line(), "x", *[None] * 8)
    with pytest.raises(TypeError, match="expected a Mesh, not tuple"):
        sharded(torch.ones(4), (4,), 0)
    with pytest.raises(TypeError, match="expected a tensor, not Linear"):
        spmd.mark_sharding(torch.nn.Linear(1, 1), line(), ("x",))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, 1), ({"CPU_NUM_DEVICES": "3"}, 3), ({"CPU_NUM_DEVICES": "3", "WICK_NUM_DEVICES": "5"}, 5)],
)
def test_the_environment_gives_the_number_of_devices(variables, expected, monkeypatch):
    monkeypatch.setattr(_devices, "_setup", None)
    for name in ("CPU_NUM_DEVICES", "WICK_NUM_DEVICES"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert spmd.device_count() == expected
    monkeypatch.setenv("WICK_NUM_DEVICES", "many")
    with pytest.raises(ValueError, match="WICK_NUM_DEVICES must be a number"):
        spmd.device_count()
