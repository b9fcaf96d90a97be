"""Plays a rehearsed call (src/base/team/rehearsal.h) on as many cores as it was planned for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# What one waiting core prefetches, and how much its cache holds for that: half of 512 KiB.
PREFETCHED_BYTES_PER_SECOND = 5e9
PREFETCHED_BYTES = 256 << 10
TICKS = 10_000  # of a call whose shares never wait


class Job(NamedTuple):
    serial: float  # the leader's seconds since the job before
    tasks: int
    place: int  # among stages that were handed over together, from 1; 0 if it was handed over alone
    seconds: np.ndarray  # by share, as are the next three
    streamed: np.ndarray  # bytes
    waits: np.ndarray  # how many stages back, the first share and the last
    has_tasks: np.ndarray
    weight_bytes: int = 0


class Costs(NamedTuple):
    """The first two are seconds between two threads, and grow with the logarithm of those that take part."""

    hand_over: float
    wait: float
    bytes_per_second: float


class _Machine:
    """Memory serves the jobs in order. If cores ask for more than it delivers, all slow down alike."""

    def __init__(self, jobs: Sequence[Job], costs: Costs) -> None:
        self.costs, threads = costs, len(jobs[0].seconds)
        self.hand_over = costs.hand_over * math.log2(threads)
        self.tick = sum(job.seconds.max() for job in jobs) / TICKS
        # Other weights would push what was prefetched out of the caches.
        self.prefetches = all(
            math.isclose(job.streamed.sum(), job.weight_bytes, rel_tol=0.05) for job in jobs if job.tasks > 1
        )
        self.free = np.zeros(threads)  # when each core has ended its work so far
        self.fetched = np.zeros(threads)  # the bytes of weights that it has and has not used
        self.ends: list[np.ndarray] = []  # `free` after each stage since the last hand-over
        self.handed_over = self.clock = 0.0  # the second is memory's

    def run(self, job: Job) -> None:
        if job.place <= 1:
            self.free[0] = self.free.max() + self.hand_over / 2 + job.serial
            self.ends, self.handed_over = [], self.free[0] + self.hand_over / 2
        starts = np.array([self._start(job, i) if has else math.inf for i, has in enumerate(job.has_tasks)])
        self.free = np.where(job.has_tasks, self._work(job, starts), self.free)
        self.ends.append(self.free.copy())

    def _start(self, job: Job, share: int) -> float:
        start, others = max(self.free[share], self.handed_over), 0
        for back, first, last in job.waits[share]:
            if 0 < back <= len(self.ends):
                start = max(start, self.ends[-back][first : last + 1].max())
                others += last + 1 - first - (first <= share <= last)
        return float(start + (self.costs.wait * math.log2(1 + max(others, 1)) if job.place else 0))

    def _work(self, job: Job, starts: np.ndarray) -> np.ndarray:
        """When the shares end. They take no less time for what they have prefetched."""
        parts = job.streamed if self.prefetches else job.has_tasks
        sizes = parts * job.weight_bytes / max(parts.sum(), 1)
        rates, ends = sizes / np.maximum(job.seconds, 1e-9), starts + job.seconds
        last_start = starts[job.has_tasks].max() if self.prefetches else 0
        self.clock = self.clock if self.prefetches else max(self.clock, starts.min())
        while (lacks := self.fetched < sizes).any() or self.clock < last_start:
            has_started = starts <= self.clock
            is_reading = lacks & has_started
            asked = is_reading * rates
            if self.prefetches:
                is_idle = np.where(has_started, ~lacks & (ends <= self.clock), self.free <= self.clock)
                has_room = self.fetched - has_started * sizes < PREFETCHED_BYTES
                asked += (is_idle & has_room) * PREFETCHED_BYTES_PER_SECOND
            self.fetched += asked * self.tick / max(asked.sum() / self.costs.bytes_per_second, 1)
            self.clock += self.tick
            ends = np.maximum(ends, is_reading * self.clock)
        self.fetched = (self.fetched - sizes) * self.prefetches
        return np.asarray(ends)


def play(jobs: Sequence[Job], rest: float, costs: Costs) -> float:
    """The seconds of a call that follows two like it, and ends with the leader's `rest`."""
    machine, ends = _Machine(jobs, costs), []
    jobs = [jobs[0]._replace(serial=rest + jobs[0].serial), *jobs[1:]]
    for _ in range(3):
        for job in jobs:
            machine.run(job)
        ends.append(float(machine.free.max()))
    return ends[-1] - ends[-2]
