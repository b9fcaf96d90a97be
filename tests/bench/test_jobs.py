import math

import numpy
import pytest

from bench.entry import Options
from bench.suites import jobs
from bench.suites.jobs.race import Outcome, difference, race, report
from bench.suites.jobs.runners import Session, Start


def start(result, update):
    return Start([], [numpy.array(result), numpy.array(update)], 1e-4)


@pytest.mark.parametrize(
    ("result", "update"),
    [([1, 2.001], [1]), ([1, math.nan], [1]), ([1], [1]), ([1, 2], [0]), ([1, 2], [1.1])],
)
def test_a_result_or_an_update_unlike_eagers_is_a_failure(result, update):
    assert "eager's" in difference(start(result, update), start([1, 2], [1]))


def test_a_job_that_wick_fails_meets_no_target_and_a_peers_failure_is_only_noted():
    eager, fast, failed = Outcome(samples=[4]), Outcome([9, 5, 1.2, 7], [1]), Outcome(failure="wrong")
    outcomes = {
        "tabular": {"eager": eager, "inductor": failed, "device": failed, "replay": fast},
        "physics": {"eager": eager, "inductor": Outcome(samples=[2]), "device": fast, "replay": fast},
    }
    section = report(outcomes, None)
    assert section.failure == "device failed on `tabular`: wrong"
    assert [verdict.value for verdict in section.verdicts] == pytest.approx([0, 0, 4, 4, 2, 14])


def test_a_job_is_timed_and_checked_on_the_device():
    def asking(session):
        return lambda request, *arguments: getattr(session, request)(*arguments)

    outcomes = race("policy_action", {runner: asking(Session()) for runner in ("eager", "device")}, 1)
    assert (outcomes["device"].failure, outcomes["device"].fallbacks) == ("", 0)
    assert outcomes["device"].seconds > 0


@pytest.mark.slow
def test_every_runner_gets_a_job_right(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "JOBS", ["variational"])
    section = jobs.run(Options(threads=1, rounds=1, directory=tmp_path, warm=False, remembered=False))
    assert "failed" not in "".join(section.blocks)
