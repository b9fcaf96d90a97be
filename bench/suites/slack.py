"""How far saved models would speed up on more cores than this machine has.

A model is loaded for that many threads and rehearsed on one (src/base/team/rehearsal.h). That counts what
splitting costs, and what stays serial or uneven. Each job of the team is then charged a hand-over, and no
step may read its weights faster than a stated bandwidth. The same projection for the cores that there are
stands beside a real run.
"""

import itertools
import json
import math
import subprocess
import sys
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from bench import exported, language
from bench.entry import Options
from bench.process import WorkerError
from bench.report import duration, table
from bench.suites import Section
from bench.suites._kernels import kind_of
from bench.suites._workers import worker
from bench.targets import Verdict
from bench.workloads import WORKLOADS

CORES = 64
BYTES_PER_SECOND = 200e9  # eight channels of DDR4-3200
DECODING = "decoding"
LEAST_SPEED_UPS = {"resnet18": 0, "resnet50": 35, "mobilenet_v2": 22, "bert": 35, DECODING: 0}
LEAST_BANDWIDTH_SHARE = 0.85
PROMPT_TOKENS = 128
ROUNDS, CALLS = 3, 5
# A thread that has slept may wake on the leader's core, and takes a while to move.
WARM_UP_SECONDS = 0.3
MOST_TIMES = 1 << 20
# Of the time on many cores. Kernels with less are not listed.
LEAST_SHARE = 0.03

# Calls the model that many times, and gives the team's clock before each call and after the last.
Calls = Callable[[int], list[int]]


class Step(NamedTuple):
    name: str
    weight_bytes: int
    serial: float  # seconds outside rehearsed jobs
    shares: np.ndarray  # seconds, by rehearsed job and worker

    def seconds(self, hand_over: float = 0, bytes_per_second: float = math.inf) -> float:
        if not len(self.shares):
            return self.serial
        working = max(self.shares.max(axis=1).sum(), self.weight_bytes / bytes_per_second)
        return float(self.serial + working + hand_over * len(self.shares))


def _forward_calls(path: Path, inputs: tuple[torch.Tensor, ...], threads: int) -> Calls:
    import wick
    from wick import _native

    model, arrays = wick.load(path, threads=threads), [x.numpy() for x in inputs]

    def call(count: int) -> list[int]:
        clocks = [_native.team_nanoseconds()]
        for _ in range(count):
            model(*arrays)
            clocks.append(_native.team_nanoseconds())
        return clocks

    return call


def _decoding_calls(path: Path, threads: int) -> Calls:
    """One call is one greedy token."""
    from wick import _native
    from wick._command.generating import Settings

    model = _native.Model(bytes(path), threads)
    session, prompt = _native.Session(model), array("q", range(100, 100 + PROMPT_TOKENS)).tobytes()
    generation = _native.generation_of(model)
    assert generation is not None

    def call(count: int) -> list[int]:
        settings = Settings(*generation[0])._replace(
            max_new_tokens=count + 1, temperature=0, stop_tokens=b"", suppressed_tokens=b""
        )
        clocks: list[int] = []
        session.generate(prompt, settings, lambda _: clocks.append(_native.team_nanoseconds()))
        return clocks

    return call


def _export_decoder(path: Path) -> None:
    subprocess.run([sys.executable, "-m", "wick", "export", language.SMOLLM, path], check=True)


def _steps(description: str, clocks: Sequence[int]) -> Iterator[tuple[str, int, int, int]]:
    """Names, weights' bytes, starts and ends. A weight is a value that no step writes."""
    program = json.loads(description)
    written = {value for task in program["tasks"] for value, _ in task["writes"]}
    for (first, last, is_copy), start, end in zip(program["steps"], clocks, clocks[1:], strict=False):
        tasks = [] if is_copy else program["tasks"][first : last + 1]
        weights = {value: size for task in tasks for value, size in task["reads"] if value not in written}
        yield "; ".join(task["name"] for task in tasks) or "copy", sum(weights.values()), start, end


def time_steps(calls: Calls, rehearsed_threads: int = 0) -> list[list[Step]]:
    """The steps of some calls. The last of each stands for all that happens outside programs."""
    from wick import _native

    def measure() -> list[int]:
        end = time.perf_counter() + WARM_UP_SECONDS
        calls(2)
        while not rehearsed_threads and time.perf_counter() < end:
            calls(2)
        return calls(CALLS)

    times = np.ones(MOST_TIMES, np.int64)
    _native.start_profile()
    clocks, count = _native.rehearse(measure, times) if rehearsed_threads else (measure(), 0)
    runs, found = _native.end_profile(), []
    assert count <= MOST_TIMES
    jobs = times[:count].reshape(-1, 1 + max(rehearsed_threads, 1))
    for first, last in itertools.pairwise(clocks):
        steps, is_outside = [], (first <= jobs[:, 0]) & (jobs[:, 0] < last)
        for name, size, start, end in (s for run in runs if first <= run[1][0] < last for s in _steps(*run)):
            is_inside = (start <= jobs[:, 0]) & (jobs[:, 0] < end)
            is_outside &= ~is_inside
            steps.append(Step(name, size, (end - start) / 1e9, jobs[is_inside, 1:] / 1e9))
        rest = (last - first) / 1e9 - sum(step.serial for step in steps)
        found.append([*steps, Step("outside", 0, rest, jobs[is_outside, 1:] / 1e9)])
    return found


def typical(calls: list[list[Step]]) -> list[Step]:
    """Medians for each share, since one thread meets the interrupts that would hit all cores at once."""
    return [
        same[0]._replace(
            serial=median(step.serial for step in same),
            shares=np.median([step.shares for step in same], axis=0),
        )
        for same in zip(*calls, strict=True)
    ]


class Projection(NamedTuple):
    """In seconds."""

    alone: float
    real: float
    check: float  # the projection for the real run
    many: dict[str, float]  # by kind of kernel
    hand_over: float  # on CORES
    weight_bytes: int
    outside: float  # programs, on one thread


class Rehearsal:
    def project(self, name: str) -> Projection:
        from wick import _native

        threads = torch.get_num_threads()
        counts = (1, threads, CORES)
        if name == DECODING:
            path = exported.kept("slack-decoder.wick", _export_decoder)
            alone, some, many = (_decoding_calls(path, count) for count in counts)
        else:
            model, inputs = WORKLOADS[name].build()
            path = exported.wick_file(model, inputs)
            alone, some, many = (_forward_calls(path, inputs, count) for count in counts)
        bandwidth = _native.measure_limits(threads)[1]
        found: list[list[list[Step]]] = [[], [], [], []]
        hand_overs = []
        for _ in range(ROUNDS):
            found[0] += time_steps(alone)
            found[1] += time_steps(some)
            hand_overs.append(_native.measure_hand_over(threads) / 1e9)
            found[2] += time_steps(some, threads)
            found[3] += time_steps(many, CORES)
        measured = median(hand_overs)
        hand_over = measured * math.log2(CORES) / math.log2(threads)
        on_one, real, rehearsed, on_many = map(typical, found)
        kinds: dict[str, float] = defaultdict(float)
        for step in on_many:
            kinds[kind_of(step.name)] += step.seconds(hand_over, BYTES_PER_SECOND)
        return Projection(
            sum(step.seconds() for step in on_one),
            sum(step.seconds() for step in real),
            sum(step.seconds(measured, bandwidth) for step in rehearsed),
            dict(sorted(kinds.items(), key=lambda item: -item[1])),
            hand_over,
            sum(step.weight_bytes for step in on_many),
            on_one[-1].seconds(),
        )


def run(options: Options) -> Section:
    section, rows = Section(f"Projected on {CORES} cores (`slack`)"), []
    if options.threads < 2:
        section.blocks.append("It needs two threads, to measure a hand-over.")
        return section
    for name, least in LEAST_SPEED_UPS.items():
        try:
            with worker(Rehearsal, f"slack_{name}", options, warm=options.warm) as process:
                found: Projection = process.ask("project", name)
        except WorkerError as error:
            section.failure = str(error)
            continue
        alone, real, check, many = found.alone, found.real, found.check, sum(found.many.values())
        in_programs = (alone - found.outside) / (many - found.many["outside"])
        streamed = found.weight_bytes / many / BYTES_PER_SECOND
        shares = [
            f"{kind} {part / many:.0%}" for kind, part in found.many.items() if part >= LEAST_SHARE * many
        ]
        if least:
            section.verdicts.append(
                Verdict(name, "speed-up", alone / many, "≥", least, alone >= least * many)
            )
        if name == DECODING:
            met = streamed >= LEAST_BANDWIDTH_SHARE
            section.verdicts.append(
                Verdict(name, "of the bandwidth", streamed, "≥", LEAST_BANDWIDTH_SHARE, met)
            )
        speed_ups = (
            f"{alone / real:.2f}×",
            f"{alone / check:.2f}×",
            f"{alone / many:.1f}×",
            f"{in_programs:.1f}×",
        )
        costs = (duration(many), f"{streamed:.0%}", duration(found.hand_over), ", ".join(shares))
        rows.append([f"`{name}`", *speed_ups, *costs])
    header = [
        *("Workload", f"Real on {options.threads}", f"Projected on {options.threads}"),
        *(f"Projected on {CORES}", "Its programs alone", "Time", "Of the bandwidth", "Hand-over"),
        "Shares of the time",
    ]
    section.blocks += [
        "Speed-ups are of a whole call from Python, over one thread. In a projection, a job of the team "
        "takes as long as its longest share, without stealing, plus a hand-over: the one measured here, "
        "scaled by the logarithm of the threads. Weights come from memory at "
        f"{BYTES_PER_SECOND / 1e9:.0f} GB/s at most. All shares pass through one core's caches, which slows "
        "them and the serial parts. Lower clock speeds and distant caches are not modelled.",
        table(header, rows),
    ]
    return section
