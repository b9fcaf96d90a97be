"""A seeded slice of the random programs; and that the judge finds a planted fault, which then shrinks."""

import contextlib

import pytest
import torch

import wick
from fuzz import judging, programs, shrinking, training
from wick.spmd import _devices

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("front_end", "count"), [("device", 40), ("sharded", 20), ("compile", 4), ("dynamic", 1)]
)
def test_random_programs(front_end, count):
    wick.device()
    _devices.configure(programs.DEVICES if front_end == "sharded" else 1)
    try:
        for seed in range(count):
            program = programs.draw(seed, front_end)
            with contextlib.suppress(judging.InvalidProgram):
                assert judging.fault(program) is None, str(program)
    finally:
        _devices.configure(1)
    assert wick.metrics.counters()["executions"] >= count


@pytest.mark.parametrize("seed", range(24))
def test_training_loops_that_fail_and_go_on(seed):
    loop = training.draw(seed)
    assert training.fault(loop, wick.device()) is None, loop


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    def off_a_little(x):
        return x if x.device.type == "cpu" else x + 0.001

    monkeypatch.setitem(programs.NAMES, "off_a_little", off_a_little)
    lines = [
        "t0 = i0.tanh()",
        "t1 = off_a_little(t0)",
        "i0.mul_(2)",
        "t3 = t1.softmax(0) + t1",
        "t4 = i0.sum()",
    ]
    program = programs.Program("device", True, {"i0": "1, [5, 3], torch.float32, gap=2"}, lines, ["t4", "t3"])
    small, found = shrinking.shrink(program, judging.fault(program), judging.fault)
    assert found.startswith("values: t1")
    assert (small.lines, small.differentiates) == (["t1 = off_a_little(i0)"], False)
    assert "gap" not in str(small)


def test_a_result_that_hangs_on_rounding_is_no_fault(monkeypatch):
    def one_ulp_up(x):
        return x if x.device.type == "cpu" else torch.nextafter(x, x + 1)

    monkeypatch.setitem(programs.NAMES, "one_ulp_up", one_ulp_up)
    lines = ["t0 = one_ulp_up(i0.exp()) > i0.exp()"]
    assert (
        judging.fault(programs.Program("device", False, {"i0": "1, [9], torch.float32"}, lines, ["t0"]))
        is None
    )
