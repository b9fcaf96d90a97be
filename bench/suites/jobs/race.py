"""Times one job's runners in turns, checks their results, and reports on all jobs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import geometric_mean, median
from typing import Any

import numpy

from bench.measure import TOLERANCES
from bench.process import WorkerError
from bench.report import duration, table
from bench.suites import Section
from bench.suites.jobs.programs import JOBS
from bench.suites.jobs.runners import RUNNERS, Start
from bench.targets import Judge

SECONDS_PER_TURN = 0.04
# Wick's runners, with the least speed-ups over eager: in the geometric mean, and on any job.
TARGETS = {"device": (1.25, 0.7), "replay": (3, 1.2)}
# An iteration is at full speed if it takes at most this many times the median.
FULL_SPEED = 1.5


@dataclass
class Outcome:
    first_seconds: list[float] = field(default_factory=list)
    samples: list[float] = field(default_factory=list)
    fallbacks: int = 0
    failure: str = ""

    @property
    def seconds(self) -> float:
        return median(self.samples)

    @property
    def warm_up(self) -> float:
        """The seconds before the first iteration at full speed."""
        fast = [seconds <= FULL_SPEED * self.seconds for seconds in self.first_seconds]
        return sum(self.first_seconds[: [*fast, True].index(True)])


def difference(actual: Start, expected: Start) -> str:
    """Empty if there is none to speak of."""
    names = [*(f"result {index}" for index in range(len(expected.values) - 1)), "the update"]
    tolerances = [*(expected.tolerance for _ in names[1:]), TOLERANCES["update"]]
    for name, ours, theirs, tolerance in zip(names, actual.values, expected.values, tolerances, strict=True):
        if ours.shape != theirs.shape:
            return f"{name} has {ours.size} elements, and eager's {theirs.size}"
        error, size = numpy.linalg.norm(ours - theirs), numpy.linalg.norm(theirs)
        if not error <= tolerance * size:  # A NaN fails too.
            return f"{name} differs from eager's by {error:.1e} in {size:.1e}"
    return ""


def race(name: str, sessions: Mapping[str, Callable[..., Any]], rounds: int) -> dict[str, Outcome]:
    """Each runner has a function that takes requests for its `Session`. The first is eager."""
    outcomes: dict[str, Outcome] = {}

    def ask(runner: str, *request: Any) -> Any:
        try:
            return sessions[runner](*request)
        except WorkerError as error:
            outcomes[runner] = Outcome(failure=str(error))
            return None

    starts = {}
    for runner in sessions:
        if start := ask(runner, "start", name, runner):
            starts[runner] = start
            failure = difference(start, starts["eager"]) if "eager" in starts else "eager gave no result"
            outcomes[runner] = Outcome(start.seconds, failure=failure)
    for number in range(rounds):
        order = list(outcomes)
        first = number % len(order)  # A slow spell of the machine is then shared.
        for runner in (*order[first:], *order[:first]):
            if not outcomes[runner].failure and (samples := ask(runner, "sample", SECONDS_PER_TURN)):
                outcomes[runner].samples += samples
    for runner in TARGETS.keys() & outcomes:
        if not outcomes[runner].failure and (count := ask(runner, "fallbacks")):
            outcomes[runner].fallbacks = count
    return outcomes


def speed_ups(jobs: Mapping[str, Mapping[str, Outcome]], runner: str, peer: str) -> dict[str, float]:
    """On the jobs that both got right."""
    return {
        name: outcomes[peer].seconds / outcomes[runner].seconds
        for name, outcomes in jobs.items()
        if all(each in outcomes and not outcomes[each].failure for each in (runner, peer))
    }


def judge_jobs(judge: Judge, jobs: Mapping[str, Mapping[str, Outcome]]) -> None:
    """A job that Wick fails meets no target."""
    for runner, (least_mean, least) in TARGETS.items():
        if not any(runner in outcomes for outcomes in jobs.values()):
            continue
        ratios = dict.fromkeys(jobs, 0.0) | speed_ups(jobs, runner, "eager")
        worst = min(ratios, key=ratios.__getitem__)
        mean = geometric_mean(ratios.values()) if ratios[worst] else 0
        judge.at_least(least_mean, f"{runner}: geometric mean of {len(ratios)} speed-ups over eager", mean)
        judge.at_least(least, f"{runner}: the least, on {worst}", ratios[worst])
        for name in ratios:
            if runner == "device" and name.startswith("lstm"):
                judge.at_least(1.5, f"device: speed-up of {name} over eager", ratios[name])
    for peer in ("inductor", "jax"):
        if ratios := speed_ups(jobs, "replay", peer):
            quantity = f"replay: geometric mean of {len(ratios)} speed-ups over {peer}"
            judge.at_least(1, quantity, geometric_mean(ratios.values()))
    if waits := {name: jobs[name]["replay"].warm_up for name in speed_ups(jobs, "replay", "eager")}:
        slowest = max(waits, key=waits.__getitem__)
        judge.at_most(0.3, f"replay: longest time to full speed, on {slowest}, s", waits[slowest])


def report(jobs: Mapping[str, Mapping[str, Outcome]], replayed_call: float | None) -> Section:
    judge = Judge("jobs", [])
    section = Section("Whole jobs (`jobs`)", verdicts=judge.verdicts)
    others = [runner for runner in RUNNERS[1:] if any(runner in outcomes for outcomes in jobs.values())]
    ratios = {runner: speed_ups(jobs, runner, "eager") for runner in others}
    rows, waits, notes = [], [], []
    for name, outcomes in jobs.items():
        working = {runner: outcome for runner, outcome in outcomes.items() if not outcome.failure}
        cells = dict.fromkeys(outcomes, "failed") | {
            runner: f"{ratios[runner][name]:.2f}×" if runner in ratios else duration(outcome.seconds)
            for runner, outcome in working.items()
        }
        fallbacks = str(working["device"].fallbacks) if "device" in working else ""
        title = f"{JOBS[name].__doc__} (`{name}`)"
        rows.append([title, *(cells.get(runner, "") for runner in ("eager", *others)), fallbacks])
        waits.append(
            [f"`{name}`", *(duration(working[each].warm_up) if each in working else "" for each in others)]
        )
        for runner in (runner for runner in outcomes if runner not in working):
            notes.append(f"{runner} failed on `{name}`: {outcomes[runner].failure}")
            if runner in ("eager", *TARGETS):
                section.failure = notes[-1]
    means = [f"**{geometric_mean(found.values()):.2f}×**" if found else "" for found in ratios.values()]
    rows.append(["**Geometric mean**", "", *means, ""])
    section.blocks += [
        table(["An iteration: eager's time, and speed-ups", "eager", *others, "Device's fallbacks"], rows),
        table(["Time to full speed", *others], waits),
        *notes,
    ]
    judge_jobs(judge, jobs)
    if replayed_call is not None:
        judge.at_most(10, "replay: a call that adds 16 floats, µs", 1e6 * replayed_call)
    return section
