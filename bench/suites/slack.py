"""How far saved models would speed up on more cores than this machine has.

A model is loaded for that many threads and rehearsed on one (src/base/team/rehearsal.h). That counts what
splitting costs, and what stays serial or uneven. The shares are then played on a timeline, with a cost for
each hand-over and each wait, and a stated bandwidth. The same projection for the cores that there are stands
beside a real run. So does that of a profiled run, which has a barrier after each step.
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
from bench.suites._timeline import Costs, Job, play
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
MOST_NUMBERS = 1 << 23
# Of a rehearsal, for each job and for each share.
JOB_NUMBERS, SHARE_NUMBERS = 3, 15
# Of the time on many cores. Kernels with less are not listed.
LEAST_SHARE = 0.03

# Calls the model that many times, and gives the team's clock before each call and after the last.
Calls = Callable[[int], list[int]]


class Step(NamedTuple):
    name: str
    weight_bytes: int
    serial: float  # seconds outside rehearsed jobs
    shares: np.ndarray  # seconds, by rehearsed job and worker
    last_job: int = -1  # its number within the call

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


def _measure(calls: Calls, rehearsed_threads: int) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The clocks around some calls, and the numbers of the rehearsed jobs and of their shares."""
    from wick import _native

    def measure() -> list[int]:
        end = time.perf_counter() + WARM_UP_SECONDS
        calls(2)
        while not rehearsed_threads and time.perf_counter() < end:
            calls(2)
        return calls(CALLS)

    numbers, threads = np.ones(MOST_NUMBERS, np.int64), max(rehearsed_threads, 1)
    clocks, count = _native.rehearse(measure, numbers) if rehearsed_threads else (measure(), 0)
    assert count <= MOST_NUMBERS
    rows = numbers[:count].reshape(-1, JOB_NUMBERS + SHARE_NUMBERS * threads).copy()
    return clocks, rows[:, :JOB_NUMBERS], rows[:, JOB_NUMBERS:].reshape(len(rows), threads, SHARE_NUMBERS)


def time_calls(calls: Calls) -> list[float]:
    return [(last - first) / 1e9 for first, last in itertools.pairwise(_measure(calls, 0)[0])]


def time_jobs(calls: Calls, threads: int) -> list[tuple[list[Job], float]]:
    """The jobs of some rehearsed calls, and the leader's seconds after the last."""
    clocks, jobs, shares = _measure(calls, threads)
    found = []
    for first, last in itertools.pairwise(clocks):
        is_inside = (first <= jobs[:, 0]) & (jobs[:, 0] < last)
        gaps = np.diff([first, *jobs[is_inside, 0], last]) / 1e9
        made = [
            Job(
                gap,
                tasks,
                place,
                own[:, 1] / 1e9,
                own[:, 2],
                own[:, 3:].reshape(threads, -1, 3),
                own[:, 0] > 0,
            )
            for gap, (_, tasks, place), own in zip(gaps, jobs[is_inside], shares[is_inside], strict=False)
        ]
        found.append((made, gaps[-1]))
    return found


def time_steps(calls: Calls, threads: int) -> list[list[Step]]:
    """The steps of some profiled rehearsals. The last of each stands for all outside programs."""
    from wick import _native

    _native.start_profile()
    clocks, jobs, shares = _measure(calls, threads)
    runs, found = _native.end_profile(), []
    for first, last in itertools.pairwise(clocks):
        steps, is_outside = [], (first <= jobs[:, 0]) & (jobs[:, 0] < last)
        for name, size, start, end in (s for run in runs if first <= run[1][0] < last for s in _steps(*run)):
            is_inside = (start <= jobs[:, 0]) & (jobs[:, 0] < end)
            is_outside &= ~is_inside
            last_job = int(((first <= jobs[:, 0]) & (jobs[:, 0] < end)).sum()) - 1 if is_inside.any() else -1
            steps.append(Step(name, size, (end - start) / 1e9, shares[is_inside, :, 1] / 1e9, last_job))
        rest = (last - first) / 1e9 - sum(step.serial for step in steps)
        found.append([*steps, Step("outside", 0, rest, shares[is_outside, :, 1] / 1e9)])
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


def typical_jobs(calls: list[tuple[list[Job], float]], steps: list[Step]) -> tuple[list[Job], float]:
    """Medians likewise. The jobs with several tasks are the steps' jobs, and get their weights."""
    jobs = [
        same[0]._replace(
            serial=median(job.serial for job in same),
            seconds=np.median([job.seconds for job in same], axis=0),
        )
        for same in zip(*(jobs for jobs, _ in calls), strict=True)
    ]
    shared = [i for i, job in enumerate(jobs) if job.tasks > 1]
    assert len(shared) == sum(len(step.shares) for step in steps)
    for step in steps:
        if step.last_job >= 0:
            jobs[shared[step.last_job]] = jobs[shared[step.last_job]]._replace(weight_bytes=step.weight_bytes)
    return jobs, median(rest for _, rest in calls)


class Projection(NamedTuple):
    """In seconds."""

    alone: float
    real: float
    check: float  # the projection for the real run
    many: float
    serial: float  # of that, on the leader between jobs
    with_barriers: dict[str, float]  # by kind of kernel
    costs: Costs
    weight_bytes: int


def project(alone: Calls, some: Calls, many: Calls, threads: int) -> Projection:
    from wick import _native

    bandwidth = _native.measure_limits(threads)[1]
    on_one, real, hand_overs, waits = [], [], [], []
    steps: dict[int, list[list[Step]]] = defaultdict(list)
    jobs: dict[int, list[tuple[list[Job], float]]] = defaultdict(list)
    for _ in range(ROUNDS):
        on_one += time_calls(alone)
        real += time_calls(some)
        hand_overs.append(_native.measure_hand_over(threads, False) / 1e9 / math.log2(threads))
        waits.append(_native.measure_hand_over(threads, True) / 1e9 / math.log2(threads))
        for count, calls in {threads: some, CORES: many}.items():
            steps[count] += time_steps(calls, count)
            jobs[count] += time_jobs(calls, count)
    costs = Costs(median(hand_overs), median(waits), BYTES_PER_SECOND)
    profiled = typical(steps[CORES])
    kinds: dict[str, float] = defaultdict(float)
    for step in profiled:
        kinds[kind_of(step.name)] += step.seconds(costs.hand_over * math.log2(CORES), BYTES_PER_SECOND)
    on_many, rest = typical_jobs(jobs[CORES], profiled)
    return Projection(
        median(on_one),
        median(real),
        play(
            *typical_jobs(jobs[threads], typical(steps[threads])), costs._replace(bytes_per_second=bandwidth)
        ),
        play(on_many, rest, costs),
        rest + sum(job.serial for job in on_many if job.place <= 1),
        dict(sorted(kinds.items(), key=lambda item: -item[1])),
        costs,
        sum(step.weight_bytes for step in profiled),
    )


class Rehearsal:
    def project(self, name: str) -> Projection:
        threads = torch.get_num_threads()
        counts = (1, threads, CORES)
        if name == DECODING:
            path = exported.kept("slack-decoder.wick", _export_decoder)
            alone, some, many = (_decoding_calls(path, count) for count in counts)
        else:
            model, inputs = WORKLOADS[name].build()
            path = exported.wick_file(model, inputs)
            alone, some, many = (_forward_calls(path, inputs, count) for count in counts)
        return project(alone, some, many, threads)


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
        alone, many, with_barriers = found.alone, found.many, sum(found.with_barriers.values())
        streamed = found.weight_bytes / many / BYTES_PER_SECOND
        shares = [
            f"{kind} {part / with_barriers:.0%}"
            for kind, part in found.with_barriers.items()
            if part >= LEAST_SHARE * with_barriers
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
        speed_ups = (f"{alone / found.real:.2f}×", f"{alone / found.check:.2f}×", f"{alone / many:.1f}×")
        costs = (duration(cost * math.log2(CORES)) for cost in found.costs[:2])
        profiled = f"{alone / with_barriers:.1f}×, {streamed * many / with_barriers:.0%}"
        times = (duration(many), duration(found.serial), f"{streamed:.0%}")
        rows.append([f"`{name}`", *speed_ups, *times, *costs, profiled, ", ".join(shares)])
    header = [
        *("Workload", f"Real on {options.threads}", f"Projected on {options.threads}"),
        *(f"Projected on {CORES}", "Time", "Serial", "Of the bandwidth", "Hand-over", "Wait for all"),
        *("With barriers", "Shares of that time"),
    ]
    section.blocks += [
        "Speed-ups are of a whole call from Python, over one thread. In a projection, each share takes as "
        "long as it did on one core, and nothing is stolen. A hand-over and a wait cost what was measured "
        "here, scaled by the logarithm of the threads that take part. Weights come from memory at "
        f"{BYTES_PER_SECOND / 1e9:.0f} GB/s at most. With barriers, each step is a hand-over and nothing is "
        "prefetched. All shares pass through one core's caches, which slows them and the serial parts. Lower "
        "clock speeds and distant caches are not modelled.",
        table(header, rows),
    ]
    return section
