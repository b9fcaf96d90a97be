"""What a call through `torch.compile` costs beside its arithmetic: the first, and each later one."""

import itertools
from contextlib import ExitStack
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
from bench.suites._callers import Caller
from bench.suites._workers import worker
from bench.targets import Judge
from bench.workloads import WORKLOADS

MOST_COLD_STARTS = 2
PEERS_ALLOCATOR = {"allocator": "tcmalloc"}


class Suite:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.judge = Judge("calls", [])
        self.section = Section("The cost of a call (`calls`)", verdicts=self.judge.verdicts)

    def check(self, what: str, actual: Any, expected: Any) -> None:
        if not numpy.linalg.norm(actual - expected) <= TOLERANCES["output"] * numpy.linalg.norm(expected):
            self.section.failure = f"{what} differs from eager's result"

    def first_calls(self) -> None:
        rows = []
        for workload in ("resnet18", "bert"):
            runs: dict[str, list[Any]] = {"aot_eager": [], "wick": []}
            for _, backend in itertools.product(range(min(self.options.rounds, MOST_COLD_STARTS)), runs):
                with worker(Caller, f"calls_{workload}_{backend}", self.options) as process:
                    runs[backend].append(process.ask("first_call", workload, backend))
                self.check(f"{workload} on {backend}", runs[backend][-1][1], runs["aot_eager"][0][1])
            theirs, ours = (median(seconds for seconds, _ in each) for each in runs.values())
            rows.append([WORKLOADS[workload].title, duration(theirs), duration(ours)])
            self.judge.at_most(1, f"wick: first call of {workload} over aot_eager's", ours / theirs)
        self.section.blocks.append(table(["First call, with cold caches", "aot_eager", "Wick"], rows))

    def race(self, title: str, entries: dict[str, tuple[Variant, tuple[Any, ...]]]) -> dict[str, float]:
        """The median seconds of each entry's call, which its request prepares. The first entry is eager."""
        samples: dict[str, list[float]] = {name: [] for name in entries}
        with ExitStack() as owner:
            workers, results = {}, []
            for number, (name, (variant, request)) in enumerate(entries.items()):
                log = f"calls_{request[0]}_{number}"
                workers[name] = owner.enter_context(worker(Caller, log, self.options, variant))
                results.append(workers[name].ask(*request))
                self.check(name, results[-1], results[0])
            for _, name in itertools.product(range(self.options.rounds), workers):
                samples[name] += workers[name].ask("sample")
        medians = {name: median(times) for name, times in samples.items()}
        rows = [[name, duration(seconds)] for name, seconds in medians.items()]
        self.section.blocks.append(table([title, "Median"], rows))
        return medians

    def small_network(self) -> None:
        variants = {
            "eager": ("eager", PEERS_ALLOCATOR),
            "inductor, C++ wrapper": ("inductor", {**PEERS_ALLOCATOR, "wrapper": "c++"}),
            "inductor, Python wrapper": ("inductor", {**PEERS_ALLOCATOR, "wrapper": "python"}),
            "wick": ("wick", {}),
        }
        medians = self.race(
            "Four blocks of Linear(64), LayerNorm and Tanh, at batch 1",
            {
                name: (variant, ("small_network", runner, variant))
                for name, (runner, variant) in variants.items()
            },
        )
        ours = medians.pop("wick")
        best = min(medians, key=medians.__getitem__)
        self.judge.at_least(1.5, f"wick: speed-up of the small network over {best}", medians[best] / ours)

    def few_tensors(self) -> None:
        share = "Wick's share of that, with the output and the arithmetic"
        parts = {"eager": "eager", "wick, with Dynamo's guards and wrappers": "whole", share: "share"}
        medians = self.race(
            "`a * b + c` on 16 floats", {name: ({}, ("few_tensors", part)) for name, part in parts.items()}
        )
        self.judge.at_most(3, "wick: share of a call with three tensors, µs", 1e6 * medians[share])


def run(options: Options) -> Section:
    suite = Suite(options)
    for part in (suite.few_tensors, suite.small_network, suite.first_calls):
        progress.say(f"  {part.__name__.replace('_', ' ')}")
        try:
            part()
        except WorkerError as error:
            suite.section.failure = str(error)
    return suite.section
