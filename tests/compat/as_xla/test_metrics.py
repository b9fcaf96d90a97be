"""Counters, metrics, profiles and the reports that explain barriers."""

import json
import time

import pytest
import torch

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.debug.profiler as xp
import wick
from torch_xla import _analysis
from wick._device import instrumentation


def test_metrics_are_wicks_own_events(device, samples):
    wick._native.clear_program_cache()
    x = torch.ones(2, 5).to(device)
    for _ in range(3):
        y = torch._foobar(x.softmax(0)).add_(1).cpu()
    counters, timers = wick.metrics.counters(), wick.metrics.timers()
    assert (
        (samples("CompileTime"), samples("ExecuteTime"))
        == (counters["compiles"], counters["executions"])
        == (2, 6)
    )
    count, total, latest = met.metric_data("ExecuteTime")
    assert total == sum(value for _, value in latest) == pytest.approx(timers["execute"] * 1e9)
    assert (count, samples("TransferToDeviceTime"), samples("TransferFromDeviceTime")) == (len(latest), 1, 3)
    assert met.metric_data("InboundData")[1] == 3 * y.nbytes
    assert {name: met.counter_value(name) for name in met.counter_names()} == {
        **dict.fromkeys(("xla::_softmax", "xla::add", "aten::_foobar"), 3),
        "UncachedCompile": 2,
        "CachedCompile": 4,
    }
    assert met.executed_fallback_ops() == ["aten::_foobar"]


def test_counters_and_metrics_are_cleared_apart(device):
    (torch.ones(2).to(device) * 2).cpu()
    met.clear_counters()
    assert (met.counter_names(), met.counter_value("xla::mul")) == ([], None)
    assert "ExecuteTime" in met.metric_names()
    met.clear_metrics()
    assert (met.metric_names(), met.metric_data("ExecuteTime"), met.metrics_report()) == ([], None, "")


def test_reports(device):
    torch.ones(2).to(device).sum().item()
    instrumentation.sample("LongTime", 61_002_003_500)
    full, short = met.metrics_report(), met.short_metrics_report()
    assert "Counter: xla::sum\n  Value: 1\n" in full and "xla::sum" not in short
    assert "Metric: LongTime\n  TotalSamples: 1\n  Accumulator: 01m01s002ms003.500us\n" in full
    assert "Metric: ExecuteTime" in short and "Counter: aten::_local_scalar_dense" in short


def test_a_seed_is_a_transfer_to_the_device_only(device):
    xm.set_rng_state(xm.get_rng_state())
    assert met.metric_names() == ["TransferToDeviceTime"]


def test_a_trace_holds_scopes_and_programs(device, tmp_path):
    xp.start_trace(tmp_path)
    with pytest.raises(RuntimeError, match="Only one profile"):
        xp.start_trace(tmp_path)
    with xp.StepTrace("step", step_num=4):
        result = xp.trace_me("double")(lambda x: x * 2)(torch.ones(2).to(device))
    xp.stop_trace()
    (path,) = tmp_path.iterdir()
    events = {event["name"]: event for event in json.loads(path.read_text())["traceEvents"]}
    assert events["step"]["ts"] <= events["double"]["ts"] <= events["Execute"]["ts"]
    assert events["step"]["args"] == {"step_num": 4} and "StepTrace" in events["Execute"]["args"]["cause"]
    assert result.tolist() == [2, 2]


def test_only_this_process_can_be_traced(tmp_path):
    with pytest.raises(RuntimeError, match="cannot trace another process"):
        xp.trace("localhost:9012", tmp_path)
    server = xp.start_server(9012)
    xp.trace("localhost:9012", tmp_path, duration_ms=1)
    assert server is not None and len(list(tmp_path.iterdir())) == 1


def test_pt_xla_debug_says_why_each_program_ran(device, tmp_path, monkeypatch):
    monkeypatch.setenv("PT_XLA_DEBUG", "1")
    monkeypatch.setenv("PT_XLA_DEBUG_FILE", str(tmp_path / "report"))
    monkeypatch.setattr(instrumentation, "listeners", [])
    _analysis.start()
    x = torch.ones(11, 13).to(device)
    x = x * 2
    torch_xla.sync()
    x = torch._foobar(x * 2)
    (x * 2).cpu()
    lines = (tmp_path / "report").read_text().splitlines()
    causes = [
        lines[number + 1].split(":   ")[1] for number, line in enumerate(lines) if "Execution Cause" in line
    ]
    assert [cause.split()[1] for cause in causes] == ["torch_xla.sync", "op", "likely"]
    assert "Compilation Cause" in lines[2] and "test_pt_xla_debug_says_why_each_program_ran (" in lines[9]


def test_a_rate_tracker_smooths_its_rates(monkeypatch):
    clock = iter([0.0, 1.0, 3.0, 4.0])
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: next(clock))
        tracker, rates = xm.RateTracker(smooth_factor=0.25), []
        for count in (8, 32):
            tracker.add(count)
            rates.append(tracker.rate())
        assert (rates, tracker.global_rate()) == ([8, 14], 10)
