"""Single operators at a million elements, under `torch.compile`, against eager.

Wick is timed three times: the whole call; the backend's function without Dynamo's frame and guards, which a
larger graph pays only once; and the kernel, which is the program's run with the gathering of its threads.
The first two allocate their results, with eager's strides, as eager does in its own time. PyTorch draws a
random op's numbers outside the program, so there the backend's time counts as the kernel's.

All run in one process, under tcmalloc where that is installed, which spares eager its results' page faults.
"""

import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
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
SECONDS_PER_CASE = 0.2
LEAST_SPEED_UP = 0.8

Clock = Callable[[], float]

# What is timed, by the field that holds its seconds.
SPANS = {"call": "with Dynamo", "backend": "without Dynamo", "kernel": "kernel alone"}


class Timing(NamedTuple):
    name: str
    layout: str
    is_native: bool
    eager: float
    call: float
    backend: float
    kernel: float

    def speed_up(self, span: str) -> float:
        seconds: float = getattr(self, span)
        return self.eager / seconds


def _turn(function: Callable[..., Any], inputs: Sequence[torch.Tensor], clock: Clock) -> list[float]:
    samples: list[float] = []
    end = time.perf_counter() + SECONDS_PER_TURN
    while not samples or time.perf_counter() < end:
        start = clock()
        function(*inputs)
        samples.append(clock() - start)
    return samples


class Session:
    summarise = staticmethod(statistics.median)

    def measure(self, name: str, layout: str, rounds: int) -> Timing:
        import wick
        from wick._compile import backend

        def noting_backend(module: torch.fx.GraphModule, examples: list[torch.Tensor]) -> Callable[..., Any]:
            function = backend(module, examples)
            in_programs = wall if case.is_random else lambda: wick.metrics.timers().get("execute", 0)
            ways.extend((function, list(examples), clock) for clock in (wall, in_programs))
            return function

        warnings.simplefilter("ignore")
        torch.compiler.reset()
        wick.metrics.reset()
        case = CASES[name]
        inputs = case.inputs(layout)
        compiled = torch.compile(
            lambda *operands: case.function(*operands), backend=noting_backend, fullgraph=True
        )
        wall: Clock = time.perf_counter
        ways = [(case.function, inputs, wall), (compiled, inputs, wall)]
        actual, expected = compiled(*inputs), case.function(*inputs)
        if not case.is_random:
            tolerance = 1e-2 if inputs[0].dtype in (torch.float16, torch.bfloat16) else 1e-3
            assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
        samples: list[list[float]] = [[] for _ in ways]
        for number in range(rounds):
            for own, way in zip(samples, ways, strict=True):
                own.extend(_turn(*way))
            if number and sum(map(sum, samples)) > SECONDS_PER_CASE:
                break
        return Timing(name, layout, not wick.metrics.fallbacks(), *map(self.summarise, samples))


def _mean(timings: Iterable[Timing], span: str) -> float:
    return statistics.geometric_mean(timing.speed_up(span) for timing in timings)


def _family_row(family: str, timings: Sequence[Timing]) -> list[str]:
    by_layout = [_mean((each for each in timings if each.layout == layout), "call") for layout in LAYOUTS]
    means = [*by_layout, *(_mean(timings, span) for span in SPANS)]
    return [family, str(len({timing.name for timing in timings})), *(f"{mean:.2f}" for mean in means)]


def _verdicts(timings: Sequence[Timing]) -> Iterator[Verdict]:
    for span, words in SPANS.items():
        slow, mean = sum(each.speed_up(span) < LEAST_SPEED_UP for each in timings), _mean(timings, span)
        yield Verdict(
            "ops", f"{words}: cases of {len(timings)} under {LEAST_SPEED_UP}× eager", slow, "≤", 0, not slow
        )
        yield Verdict("ops", f"{words}: geometric mean of the speed-ups", mean, ">", 1, mean > 1)


def _describe(section: Section, timings: Sequence[Timing]) -> None:
    from bench.report import duration, table

    native = [timing for timing in timings if timing.is_native]
    families = groupby(native, key=lambda timing: CASES[timing.name].family)
    section.blocks += [
        "Speed-ups over eager, as geometric means. Those by layout include Dynamo.",
        table(
            ["Family", "Ops", *map(str.capitalize, LAYOUTS), *(f"All, {words}" for words in SPANS.values())],
            [*(_family_row(family, list(each)) for family, each in families), _family_row("All", native)],
        ),
    ]
    if slow := [each for each in native if min(map(each.speed_up, ("backend", "kernel"))) < LEAST_SPEED_UP]:
        rows = ([t.name, t.layout, *map(duration, (t.eager, t.call, t.backend, t.kernel))] for t in slow)
        header = [
            f"Under {LEAST_SPEED_UP}× without Dynamo",
            "Layout",
            "Eager",
            *(f"Wick {each}" for each in SPANS.values()),
        ]
        section.blocks.append(table(header, rows))
    if others := sorted({timing.name for timing in timings if not timing.is_native}):
        section.blocks.append(f"Left out, as they fall back: {', '.join(others)}.")
    section.verdicts += _verdicts(native)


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
