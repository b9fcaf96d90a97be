"""DistributedDataParallel on two one-core processes, against one such process and against eager's."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from statistics import median
from typing import Any

import numpy

from bench import progress
from bench.entry import Options
from bench.measure import TOLERANCES
from bench.process import WorkerError
from bench.report import duration, table
from bench.runners import Variant
from bench.suites import Section
from bench.suites._replicas import Replica
from bench.suites._workers import worker
from bench.targets import Judge

BATCH = 16  # in each process
MOST_ROUNDS = 5
VARIANTS: dict[str, Variant] = {
    "eager": {"layout": "channels-last", "allocator": "tcmalloc", "optimizer": "fused"},
    "wick": {"optimizer": "fused"},
    "wick-device": {},
}


class Job:
    """One or two replicas, which are asked together."""

    def __init__(self, owner: ExitStack, runner: str, count: int, options: Options) -> None:
        variant, cores = VARIANTS[runner], sorted(os.sched_getaffinity(0))
        store = f"{owner.enter_context(tempfile.TemporaryDirectory())}/store" if count > 1 else None
        self.workers = [
            owner.enter_context(worker(Replica, f"data_parallel_{runner}_{count}_{rank}", options, variant))
            for rank in range(count)
        ]
        self.updates = self.ask([("start", runner, variant, BATCH, cores[r], r, store) for r in range(count)])
        self.samples: list[float] = []

    def ask(self, requests: list[tuple[Any, ...]]) -> list[Any]:
        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(lambda process, request: process.ask(*request), self.workers, requests))

    def sample(self) -> None:
        self.samples.append(max(self.ask([("seconds",)] * len(self.workers))))


def wrong_result(job: Job, eager: Job) -> str:
    if not numpy.array_equal(*job.updates):
        return "the replicas' updates differ"
    error = numpy.linalg.norm(job.updates[0] - eager.updates[0]) / numpy.linalg.norm(eager.updates[0])
    return "" if error <= TOLERANCES["update"] else f"the update differs from eager's by {error:.1e}"


def run(options: Options) -> Section:
    judge = Judge("data_parallel", [])
    section = Section("Data parallelism (`data_parallel`)", verdicts=judge.verdicts)
    if len(os.sched_getaffinity(0)) < 2:
        section.blocks.append("Not measured: it needs two cores.")
        return section
    rows = []
    try:
        with ExitStack() as owner:
            eager = Job(owner, "eager", 2, replace(options, threads=1))
            for runner in ("wick", "wick-device"):
                progress.say(f"data_parallel: {runner}")
                rows.append(compare(runner, eager, replace(options, threads=1), judge, section))
    except WorkerError as error:
        section.failure = str(error)
    header = [
        "Front end",
        "One process",
        "Two processes",
        "Of twice one's throughput",
        "Eager, two processes",
    ]
    section.blocks += [
        f"A training step of ResNet-18 on {BATCH} images in each process, which has one core and one thread. "
        "Two processes exchange gradients through `DistributedDataParallel` and Gloo, on loopback.",
        table(header, rows),
    ]
    return section


def compare(runner: str, eager: Job, options: Options, judge: Judge, section: Section) -> list[str]:
    eager.samples.clear()
    with ExitStack() as owner:
        jobs = Job(owner, runner, 1, options), Job(owner, runner, 2, options), eager
        if wrong := wrong_result(jobs[1], eager):
            section.failure = f"{runner}: {wrong}"
        for _ in range(min(options.rounds, MOST_ROUNDS)):
            for job in jobs:
                job.sample()
    one, two, peer = (median(job.samples) for job in jobs)
    judge.at_least(0.85, f"{runner}: two processes' throughput over twice one's", one / two)
    judge.at_least(1, f"{runner}: speed-up over eager DistributedDataParallel", peer / two)
    return [runner, duration(one), duration(two), f"{one / two:.0%}", duration(peer)]
