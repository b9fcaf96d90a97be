import json
import math
from dataclasses import replace
from xml.etree import ElementTree

import numpy
import pytest

from bench import standings, tuning
from bench.chart import as_svg
from bench.entry import Options, Result
from bench.machine import Limits, Machine
from bench.measure import check, measure
from bench.report import as_json, as_markdown
from bench.runners import RUNNERS
from bench.suites import startup
from bench.targets import verdicts
from bench.workloads import WORKLOADS

MACHINE = Machine("a processor", 2, {}, [Limits("avx2", 2, 100e9, 10e9)])


def options(directory, remembered=False):
    return Options(threads=2, rounds=1, directory=directory, warm=False, remembered=remembered)


def timed(runner, seconds, **fields):
    metrics = {"fallbacks": 0, "compiles": 1, "ops_per_step": 0}
    return Result(
        "resnet50", runner, {}, samples=[seconds], process_peak=1, working_memory=1, metrics=metrics, **fields
    )


def speed_ups(*results):
    return {v.quantity: (v.value, v.met) for v in verdicts(results, MACHINE) if "speed-up" in v.quantity}


def test_wick_is_judged_against_the_faster_peer():
    results = timed("eager", 4.0), timed("inductor", 2.25), timed("wick", 2.0)
    assert speed_ups(*results) == {"wick: speed-up over inductor": (1.125, False)}


def test_no_target_is_met_because_a_peer_is_missing_or_wick_is_wrong():
    assert speed_ups(timed("eager", 4.0), timed("wick", 1.0)) == {}
    assert speed_ups(timed("eager", 4.0), timed("inductor", 4.0), timed("wick", 1.0, failure="wrong")) == {}


def test_standings_take_each_modes_fastest_peer_and_need_them_all():
    seconds = {"eager": 8, "inductor": 9, "inductor-frozen": 4, "onnxruntime": 3, "openvino": 2, "wick": 2}
    results = [timed(runner, time) for runner, time in (seconds | {"wick-frozen": 2.5}).items()]
    others = [replace(result, workload="unet") for result in results if result.runner != "openvino"]
    others[0].samples = [2]
    found = list(standings.standings(results + others))
    assert [(each.workload, each.mode, each.peer, each.ratio) for each in found] == [
        ("resnet50", "default", "eager", 4),
        ("resnet50", "frozen", "openvino", 0.8),
        ("unet", "default", "eager", 1),
    ]
    assert standings.means(found) == pytest.approx({"default": 2, "frozen": 0.8})
    assert [v.met for v in standings.verdicts(results + others)][:4] == [True, True, False, False]
    assert "0.80 openvino" in "".join(ElementTree.fromstring(as_svg(found)).itertext())


def test_training_is_judged_on_its_fastest_front_end():
    seconds = {"eager": 8, "inductor": 6, "wick": 5, "wick-device": 4}
    results = [replace(timed(runner, time), workload="train-lora") for runner, time in seconds.items()]
    assert [(each.peer, each.ratio) for each in standings.standings(results)] == [("inductor", 1.5)]
    assert [v.met for v in standings.verdicts(results)][:2] == [False, True]


def test_loaded_models_race_the_runtimes_where_a_workload_has_them():
    seconds = {"inductor-frozen": 1, "onnxruntime": 2.6, "openvino": 3, "wick-loaded": 2}
    results = [timed(runner, time) for runner, time in seconds.items()]
    results.append(replace(results[-1], workload="decode-gpt2"))
    assert [(v.value, v.bound, v.met) for v in standings.verdicts(results)] == [
        (pytest.approx(1.3), 1.35, False),
        (1.3, 1, True),
    ]


@pytest.mark.slow
def test_a_saved_models_start_is_measured_and_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "WORKLOADS", {"tiny": WORKLOADS["tiny"]})
    section = startup.run(options(tmp_path))
    assert section.failure == ""
    assert [v.value > 0 for v in section.verdicts] == [True, True]


@pytest.mark.parametrize("output", [[1.0, 2.01], [1.0, math.nan], [[1.0, 2.0]]])
def test_a_result_unlike_eagers_is_a_failure(output):
    result = timed("wick", 1.0)
    check(result, {"output": numpy.array(output)}, {"output": numpy.array([1.0, 2.0])})
    assert "eager's" in result.failure


@pytest.mark.parametrize("runner", RUNNERS)
def test_no_runners_tolerance_lets_zeros_or_half_the_result_pass(runner):
    for output in numpy.zeros(2), numpy.array([1.0, 0.0]):
        check(result := timed(runner, 1.0), {"output": output}, {"output": numpy.ones(2)})
        assert "eager's" in result.failure


def test_the_search_combines_settings_and_remembers_the_best(tmp_path, monkeypatch):
    def race(workload, runner, variants, _):
        def seconds(variant):
            return 1.0 + (variant["layout"] != "contiguous") + (variant["wrapper"] != "python")

        return sorted(variants, key=seconds)

    monkeypatch.setattr(tuning, "race", race)
    best = tuning.best_variant(WORKLOADS["resnet18"], "inductor", options(tmp_path))
    assert (best["layout"], best["wrapper"]) == ("contiguous", "python")
    monkeypatch.delattr(tuning, "race")
    assert tuning.best_variant(WORKLOADS["resnet18"], "inductor", options(tmp_path, remembered=True)) == best


def test_a_workload_is_measured_checked_and_reported(tmp_path):
    results = measure(WORKLOADS["record-op"], ["wick-device"], options(tmp_path))
    (result,) = json.loads(as_json(results, [], MACHINE, options(tmp_path)))["results"]
    assert result["failure"] == ""
    assert result["median"] > 0
    assert result["metrics"]["ops_per_step"] >= 100
    assert "wick-device: µs an op" in as_markdown(results, [], MACHINE, options(tmp_path))
