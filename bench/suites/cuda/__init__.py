"""The CUDA target beside eager and Inductor's `reduce-overhead` mode, on a machine with a GPU."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import geometric_mean, median
from typing import Any

import numpy

from bench import progress
from bench.entry import Options
from bench.process import WorkerError
from bench.report import duration, table
from bench.suites import Section
from bench.suites._workers import worker
from bench.suites.cuda.sessions import MODELS, STREAMS, Session
from bench.targets import Judge

RUNNERS = ("eager", "inductor", "wick")
# Against float32 eager, in the relative L2 norm; and as a multiple of what eager's own bfloat16 has.
_LEAST_TOLERANCE, _TIMES_EAGERS_ERROR = 1e-3, 2


def _error(actual: Any, exact: Any) -> float:
    return float(numpy.linalg.norm(actual - exact) / numpy.linalg.norm(exact))


def _models(options: Options, section: Section, judge: Judge) -> None:
    jobs = list(itertools.product(MODELS, (False, True)))
    with ExitStack() as owner:
        workers = {
            (job, runner): owner.enter_context(worker(Session, f"cuda_{job[0]}_{job[1]}_{runner}", options))
            for job, runner in itertools.product(jobs, RUNNERS)
        }
        first_calls: dict[Any, float] = {}
        for (
            runner
        ) in RUNNERS:  # One runner's jobs start side by side, or Inductor alone would take ten minutes.
            progress.say(f"  {runner}: starting")
            with ThreadPoolExecutor(len(jobs)) as pool:
                asked = {job: pool.submit(workers[job, runner].ask, "start", *job, runner) for job in jobs}
            first_calls |= {(job, runner): answer.result() for job, answer in asked.items()}
        samples: dict[Any, list[float]] = {key: [] for key in workers}
        for _, key in itertools.product(range(options.rounds), workers):
            samples[key] += workers[key].ask("sample")
        for job in jobs:
            exact = workers[job, "eager"].ask("result", False)
            errors = {runner: _error(workers[job, runner].ask("result", True), exact) for runner in RUNNERS}
            if not errors["wick"] <= max(_LEAST_TOLERANCE, _TIMES_EAGERS_ERROR * errors["eager"]):
                section.failure = (
                    f"{job[0]} is {errors['wick']:.1e} from float32, and eager {errors['eager']:.1e}"
                )
    times = {key: median(each) for key, each in samples.items()}
    rows = [
        [
            f"{job[0]}, {'training' if job[1] else 'inference'}",
            *(duration(times[job, runner]) for runner in RUNNERS),
            *(duration(first_calls[job, runner]) for runner in RUNNERS[1:]),
        ]
        for job in jobs
    ]
    section.blocks.append(
        table(["In bfloat16 autocast", "Eager", "Inductor", "Wick", "Inductor's first call", "Wick's"], rows)
    )
    for bound, what, figures in ((1, "a step", times), (5, "the first call", first_calls)):
        ratio = geometric_mean(figures[job, "inductor"] / figures[job, "wick"] for job in jobs)
        judge.at_least(bound, f"wick: mean speed-up of {what} over Inductor", ratio)


def _streams(options: Options, section: Section, judge: Judge) -> None:
    rows = []
    with worker(Session, "cuda_streams", options) as process:
        for name, dtype in itertools.product(STREAMS, ("float32", "bfloat16")):
            share, is_right = process.ask("share_of_copy", name, dtype, options.rounds)
            rows.append([f"{name}, {dtype}", f"{share:.0%}"])
            judge.at_least(0.85, f"wick: {name} in {dtype} over the copy's bandwidth", share)
            if not is_right:
                section.failure = f"{name} in {dtype} differs from eager's result"
    section.blocks.append(table(["One large tensor", "Of a copy's bandwidth"], rows))


def run(options: Options) -> Section:
    judge = Judge("cuda", [])
    section = Section("On a GPU (`cuda`)", verdicts=judge.verdicts)
    try:
        with worker(Session, "cuda", options) as process:
            name = process.ask("describe")
        section.blocks.append(name or "This machine has no GPU.")
        if name:
            _streams(options, section, judge)
            _models(options, section, judge)
    except WorkerError as error:
        section.failure = str(error)
    return section
