import subprocess
import sys
import time

import torch

import wick
from wick import _stats


def test_work_is_counted_until_a_reset(run):
    run(lambda x: torch._foobar(x + 1) * 2, torch.ones(3))
    assert wick.metrics.fallbacks() == {"aten::_foobar": 1}
    assert wick.metrics.counters()["executions"] >= 2
    assert wick.metrics.timers()["execute"] > 0
    assert "aten::_foobar  1" in wick.metrics.report()
    wick.metrics.reset()
    assert wick.metrics.fallbacks() == {}
    assert set(wick.metrics.counters().values()) == set(wick.metrics.timers().values()) == {0}


def test_nested_compile_time_counts_once():
    start = time.perf_counter()
    with _stats.compiling(), _stats.compiling():
        time.sleep(0.01)
    assert 0.01 <= wick.metrics.timers()["compile"] <= time.perf_counter() - start


def test_importing_wick_changes_nothing_in_pytorch():
    script = """
import sys, torch, wick
assert torch._C._get_privateuse1_backend_name() == "privateuseone"
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
