"""A seeded slice of the sweep, and the sweep's own machinery."""

import os
import random
import signal

import pytest
import torch

import wick
from opinfo import checks, front_ends, report, sweep
from opinfo.entries import ENTRIES, Limits

SEED = 0
FEW = Limits(samples=2, variants=1)


def some_jobs(count, dtypes):
    pairs = [
        (e.name, dtype) for e in ENTRIES.values() for dtype in dtypes if e.supports(getattr(torch, dtype))
    ]
    return random.Random(SEED).sample(pairs, count)


@pytest.mark.parametrize(
    ("front_end", "count", "dtypes"),
    [("device", 120, ["float32"]), ("device", 80, report.DTYPES[1:]), ("compile", 6, report.DTYPES[:5])],
)
def test_some_entries(front_end, count, dtypes):
    records = {
        sweep.Job(name, dtype, front_end): checks.check(
            ENTRIES[name], getattr(torch, dtype), front_end, FEW, SEED
        )
        for name, dtype in some_jobs(count, dtypes)
    }
    assert [report.line(job, record) for job, record in records.items() if record["failed"]] == []
    native = [record for record in records.values() if not record["fallbacks"]["samples"]]
    assert len(native) >= count / 2


@pytest.mark.parametrize(
    ("part", "change", "aspect"),
    [
        ("results", lambda y: y * 1.001, "values"),
        ("results", lambda y: y.double(), "shape"),
        ("gradients", lambda y: -y, "gradients"),
        ("inputs", torch.zeros_like, "values"),
        ("strides", lambda strides: tuple(2 * stride for stride in strides), "strides"),
        ("aliases", lambda alias: 0, "aliasing"),
    ],
)
def test_a_wrong_outcome_is_noticed(monkeypatch, part, change, aspect):
    def spoiled(calls):
        outcomes = front_ends.on_device(calls)
        for outcome in outcomes:
            setattr(outcome, part, [change(each) for each in getattr(outcome, part)])
        return outcomes

    monkeypatch.setitem(front_ends.ALL_FRONT_ENDS, "device", spoiled)
    record = checks.check(ENTRIES["tanh"], torch.float32, "device", Limits(), SEED)
    assert f": {aspect}: " in record["failures"][0]


def test_fallbacks_are_counted():
    record = checks.check(ENTRIES["linalg.qr"], torch.float32, "device", Limits(samples=1), SEED)
    assert record["fallbacks"]["samples"] == ["aten::linalg_qr"]
    assert wick.metrics.fallbacks() == {}


def test_the_page_counts_what_ran():
    jobs = [sweep.Job(name, "float32", "device") for name in ("tanh", "linalg.qr")]
    records = {job: checks.check(ENTRIES[job.entry], torch.float32, "device", FEW, SEED) for job in jobs}
    page = report.page({job: record | {"limits": FEW} for job, record in records.items()})
    assert "| `op_db` | device | 1 of 2 (50.0%) |" in page
    assert "| linalg | samples | not run | `linalg.qr` |" in page


def test_the_sweep_survives_a_crash():
    def work(job):
        if job.entry == "second":
            os.kill(os.getpid(), signal.SIGKILL)
        return {"failures": []}

    jobs = [sweep.Job(name, "float32", "device") for name in ("first", "second", "third")]
    records = dict(sweep.run(work, jobs, processes=1))
    assert [records[job]["failures"] for job in jobs] == [[], ["crash: SIGKILL"], []]


def test_the_journal_outlives_an_interrupted_write(tmp_path):
    path, jobs = tmp_path / "journal", [sweep.Job(name, "bool", "device") for name in "ab"]
    sweep.Journal(path).add(jobs[0], {"failed": 0})
    path.write_text(path.read_text() + '\n{"job": ["b", "bool", "device"], "calls": {}')
    assert list(sweep.Journal(path).records) == jobs[:1]
    sweep.Journal(path).add(jobs[1], {"failed": 0})
    assert list(sweep.Journal(path).records) == jobs
