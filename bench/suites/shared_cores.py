"""Two processes of two threads each on the same two cores, against one of them alone."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from statistics import mean, median

from bench import progress
from bench.entry import Entry, Options, Result
from bench.process import WorkerError
from bench.report import duration, table
from bench.suites import Section
from bench.targets import Judge
from bench.workloads import WORKLOADS

# Long kernels, and many short ones.
MODELS = ("resnet18", "mobilenet_v2")
RUNNERS = ("eager", "wick", "wick-device")
SECONDS_PER_TURN = 0.6
MOST_ROUNDS = 5


@contextmanager
def on_two_cores() -> Iterator[None]:
    """Processes that start meanwhile inherit the cores."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:2])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def slowest_mean(entries: Sequence[Entry]) -> float:
    """A mean, because a median would hide the steps during which a process has no core."""
    with ThreadPoolExecutor(len(entries)) as pool:
        turns: Iterator[list[float]] = pool.map(
            lambda entry: entry.worker.ask("sample", SECONDS_PER_TURN), entries
        )
        return max(map(mean, turns))


def alone_and_together(workload: str, runner: str, options: Options) -> tuple[float, float]:
    with ExitStack() as owner:
        with on_two_cores():
            pair = [Entry(Result(workload, runner, {}), options, True, owner) for _ in range(2)]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda entry: entry.worker.ask("start", workload, runner, {}, 2), pair))
        rounds = [
            (slowest_mean(pair[:1]), slowest_mean(pair)) for _ in range(min(options.rounds, MOST_ROUNDS))
        ]
    return median(alone for alone, _ in rounds), median(together for _, together in rounds)


def run(options: Options) -> Section:
    judge, rows = Judge("shared_cores", []), []
    section = Section("Two processes on the same two cores (`shared_cores`)", verdicts=judge.verdicts)
    for workload in MODELS:
        for runner in RUNNERS:
            progress.say(f"  {workload} on {runner}")
            try:
                alone, together = alone_and_together(workload, runner, replace(options, threads=2))
            except WorkerError as error:
                section.failure = str(error)
                continue
            ratio = together / alone
            rows.append(
                [WORKLOADS[workload].title, runner, duration(alone), duration(together), f"{ratio:.2f}"]
            )
            if runner != "eager":
                judge.at_most(2.5, f"{runner}: {workload} beside another process, over its time alone", ratio)
    section.blocks.append(table(["Model", "Runner", "Alone", "The slower of two", "Ratio"], rows))
    return section
