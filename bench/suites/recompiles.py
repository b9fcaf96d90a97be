"""What sizes that keep changing cost, in time and in memory."""

import itertools
import random
import subprocess
from contextlib import ExitStack
from statistics import median
from typing import Any

import numpy

from bench import language, progress
from bench.entry import Options
from bench.measure import TOLERANCES
from bench.process import ROOT, Worker, WorkerError
from bench.report import duration, table
from bench.suites import Section
from bench.suites._sizes import Sizes
from bench.suites._workers import worker
from bench.targets import Judge

FRONT_ENDS = ("wick", "wick-device")
# The sum of the bounds in docs/limits.md.
CACHE_BOUND_MIB = 340
MOST_COLD_STARTS = 5


class Suite:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.judge = Judge("recompiles", [])
        self.section = Section("Changing sizes (`recompiles`)", verdicts=self.judge.verdicts)
        self.rows: list[list[str]] = []

    def start(self, owner: ExitStack, model: str | None, runner: str) -> Worker:
        variant = {"allocator": "tcmalloc" if runner == "eager" else "system"}
        process = owner.enter_context(worker(Sizes, f"recompiles_{runner}", self.options, variant))
        process.ask("load", model, runner)
        return process

    def check(self, what: str, actual: Any, expected: Any) -> None:
        tolerance = TOLERANCES["output"] if expected.dtype.kind == "f" else 0
        if not numpy.linalg.norm(actual - expected) <= tolerance * numpy.linalg.norm(expected):
            self.section.failure = f"{what} differs from eager's result"

    def add_row(self, what: str, runner: str, eager: float, seconds: float, compiling: float) -> None:
        self.rows.append([what, runner, *map(duration, (eager, seconds, compiling))])

    def new_lengths(self) -> None:
        with ExitStack() as owner:
            workers = {runner: self.start(owner, language.BERT, runner) for runner in ("eager", *FRONT_ENDS)}
            for process in workers.values():
                process.ask("encode", [(1, 24)])
            lengths = range(33, 33 + self.options.rounds)
            calls = [
                {name: w.ask("encode", [(1, length)]) for name, w in workers.items()} for length in lengths
            ]
        eager = median(call["eager"][0] for call in calls)
        for runner in FRONT_ENDS:
            for call in calls:
                self.check(f"BERT on {runner}", call[runner][2], call["eager"][2])
            seconds, compiling = (median(call[runner][part] for call in calls) for part in (0, 1))
            self.add_row(
                f"BERT-base, a new length of {lengths[0]} to {lengths[-1]}", runner, eager, seconds, compiling
            )
            self.judge.at_most(20, f"{runner}: own time for a new length of BERT, ms", 1e3 * compiling)
            self.judge.at_most(0.25, f"{runner}: that time over an eager call's", compiling / eager)

    def from_cold(self, what: str, model: str, *request: Any) -> tuple[float, float]:
        """The device's speed-up over eager, and the share of its time that it spent compiling."""
        runs: dict[str, list[Any]] = {"eager": [], "wick-device": []}
        for _, runner in itertools.product(range(min(self.options.rounds, MOST_COLD_STARTS)), runs):
            with ExitStack() as owner:
                runs[runner].append(self.start(owner, model, runner).ask(*request))
            self.check(what, runs[runner][-1][2], runs["eager"][0][2])
        eager = median(run[0] for run in runs["eager"])
        seconds, compiling = (median(run[part] for run in runs["wick-device"]) for part in (0, 1))
        self.add_row(f"{what}, from a cold start", "wick-device", eager, seconds, compiling)
        return eager / seconds, compiling / seconds

    def sentences(self) -> None:
        shapes = [(1, length) for length in random.Random(0).choices(range(5, 65), k=200)]
        speed_up, _ = self.from_cold(
            "MiniLM, 200 sentences of 5 to 64 tokens", language.MINILM, "encode", shapes
        )
        self.judge.at_least(1, "wick-device: speed-up on 200 sentences", speed_up)

    def generation(self) -> None:
        speed_up, share = self.from_cold("GPT-2, `generate()` of 128 tokens", language.GPT2, "generate", 128)
        self.judge.at_least(1.2, "wick-device: speed-up of generate()", speed_up)
        self.judge.at_most(0.1, "wick-device: share of generate() spent compiling", share)

    def long_graphs(self) -> None:
        program = ROOT / "build/release/long_graph"
        runs: dict[int, list[list[float]]] = {10_000: [], 100_000: []}
        for _, ops in itertools.product(range(self.options.rounds), runs):
            runs[ops].append(list(map(float, subprocess.check_output([program, str(ops)]).split())))
        short, long = (numpy.median(figures, axis=0) for figures in runs.values())
        rows = [
            [f"{ops:,}", duration(s), f"{b / 2**20:.0f}"]
            for ops, (s, b) in zip(runs, (short, long), strict=True)
        ]
        self.section.blocks.append(table(["Ops in one graph", "Compile time", "Peak MiB"], rows))
        for what, ratio in zip(("compile time", "memory"), long / short, strict=True):
            self.judge.at_most(12, f"{what} of 100,000 ops over 10,000's", float(ratio))

    def many_shapes(self) -> None:
        shapes = list(itertools.product(range(2, 27), range(2, 202)))
        random.Random(0).shuffle(shapes)
        marks = range(1000, len(shapes) + 1, 1000)
        rows = []
        for runner in FRONT_ENDS:
            with ExitStack() as owner:
                process = self.start(owner, None, runner)
                process.ask("encode", [(27, 202)])
                before = process.ask("resident_bytes")
                growth = []
                for mark in marks:
                    process.ask("encode", shapes[mark - marks.step : mark])
                    growth.append((process.ask("resident_bytes") - before) / 2**20)
            rows.append([runner, *(f"{mebibytes:.0f}" for mebibytes in growth)])
            self.judge.at_most(CACHE_BOUND_MIB, f"{runner}: MiB gained over 5,000 shapes", max(growth))
            self.judge.at_most(5, f"{runner}: MiB gained over the last 1,000", growth[-1] - growth[-2])
        self.section.blocks.append(
            table(["MiB gained after this many shapes", *(f"{m:,}" for m in marks)], rows)
        )


def run(options: Options) -> Section:
    suite = Suite(options)
    for part in (suite.new_lengths, suite.sentences, suite.generation, suite.long_graphs, suite.many_shapes):
        progress.say(f"  {part.__name__.replace('_', ' ')}")
        try:
            part()
        except (WorkerError, subprocess.CalledProcessError) as error:
            suite.section.failure = str(error)
    suite.section.blocks.insert(
        0, table(["Work", "Runner", "Eager", "Wick", "Of that, compiling"], suite.rows)
    )
    return suite.section
