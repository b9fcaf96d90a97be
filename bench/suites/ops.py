"""Single operators at a million elements, under `torch.compile`, against eager.

A call's time includes Dynamo's guards and the allocation of its results, which have eager's strides. Both
run in one process, under tcmalloc where that is installed, which spares eager its results' page faults.
"""

import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch.testing import assert_close

from bench import progress
from bench.entry import Options
from bench.memory import allocator_environment
from bench.process import WorkerError
from bench.suites import Section
from bench.suites._op_cases import CASES, LAYOUTS
from bench.suites._workers import worker
from bench.targets import Verdict

SECONDS_PER_TURN = 0.004
SECONDS_PER_CASE = 0.15
LEAST_SPEED_UP = 0.8


class Timing(NamedTuple):
    name: str
    layout: str
    eager: float  # seconds
    wick: float
    is_native: bool

    @property
    def speed_up(self) -> float:
        return self.eager / self.wick


def _turn(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> list[float]:
    samples: list[float] = []
    while sum(samples) < SECONDS_PER_TURN:
        start = time.perf_counter()
        function(*inputs)
        samples.append(time.perf_counter() - start)
    return samples


class Session:
    def measure(self, name: str, layout: str, rounds: int) -> Timing:
        import wick

        warnings.simplefilter("ignore")
        case = CASES[name]
        inputs = case.inputs(layout)
        torch.compiler.reset()
        wick.metrics.reset()
        compiled = torch.compile(lambda *operands: case.function(*operands), backend="wick", fullgraph=True)
        actual, expected = compiled(*inputs), case.function(*inputs)
        if not case.is_random:
            tolerance = 1e-2 if inputs[0].dtype in (torch.float16, torch.bfloat16) else 1e-3
            assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
        eager: list[float] = []
        ours: list[float] = []
        for number in range(rounds):
            eager += _turn(case.function, inputs)
            ours += _turn(compiled, inputs)
            if number and sum(eager) + sum(ours) > SECONDS_PER_CASE:
                break
        return Timing(name, layout, *map(statistics.median, (eager, ours)), not wick.metrics.fallbacks())


def _mean(timings: Sequence[Timing]) -> float:
    return statistics.geometric_mean(timing.speed_up for timing in timings)


def _family_row(family: str, timings: Sequence[Timing]) -> list[str]:
    slowest = min(timings, key=lambda timing: timing.speed_up)
    means = [f"{_mean([each for each in timings if each.layout == layout]):.2f}" for layout in LAYOUTS]
    count = len({timing.name for timing in timings})
    return [family, str(count), *means, f"{slowest.speed_up:.2f}: {slowest.name}, {slowest.layout}"]


def _describe(section: Section, timings: Sequence[Timing]) -> None:
    from bench.report import duration, table

    native = [timing for timing in timings if timing.is_native]
    families = groupby(native, key=lambda timing: CASES[timing.name].family)
    section.blocks += [
        "Speed-ups over eager under `torch.compile`, as geometric means.",
        table(
            ["Family", "Ops", *map(str.capitalize, LAYOUTS), "Slowest"],
            [*(_family_row(family, list(each)) for family, each in families), _family_row("All", native)],
        ),
    ]
    if slow := [each for each in native if each.speed_up < LEAST_SPEED_UP]:
        rows = ([t.name, t.layout, duration(t.eager), duration(t.wick), f"{t.speed_up:.2f}"] for t in slow)
        section.blocks.append(table([f"Under {LEAST_SPEED_UP}×", "Layout", "Eager", "Wick", "× eager"], rows))
    if others := sorted({timing.name for timing in timings if not timing.is_native}):
        section.blocks.append(f"Left out, as they fall back: {', '.join(others)}.")
    least, mean = min(timing.speed_up for timing in native), _mean(native)
    section.verdicts += [
        Verdict(
            "ops", "the slowest op's speed-up over eager", least, "≥", LEAST_SPEED_UP, least >= LEAST_SPEED_UP
        ),
        Verdict("ops", "geometric mean of the speed-ups", mean, ">", 1, mean > 1),
    ]


def run(options: Options) -> Section:
    section, timings = Section("Single operators at 2^20 elements (`ops`)"), []
    variant = {"allocator": "tcmalloc" if allocator_environment("tcmalloc") else "system"}
    with worker(Session, "ops", options, variant) as process:
        for family, names in groupby(CASES, key=lambda name: CASES[name].family):
            progress.say(f"  {family}")
            for name in names:
                try:
                    timings += [process.ask("measure", name, layout, options.rounds) for layout in LAYOUTS]
                except WorkerError as error:
                    section.failure += f"{name}: {error}. "
    if timings:
        _describe(section, timings)
    return section
