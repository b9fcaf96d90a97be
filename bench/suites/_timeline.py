"""Plays a rehearsed call (src/base/team/rehearsal.h) on as many cores as it was planned for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# What one waiting core prefetches, and how much its cache holds for that: half of 512 KiB.
PREFETCHED_BYTES_PER_SECOND = 5e9
PREFETCHED_BYTES = 256 << 10
TICKS = 30_000  # of a call on an ideal machine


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


class _Memory:
    """How many bytes it can still deliver in each tick."""

    def __init__(self, bytes_per_second: float, tick: float) -> None:
        self.tick, self.full = tick, bytes_per_second * tick
        self.left = np.empty(0)

    def read(self, start: float, end: float, rate: float, most: float) -> tuple[float, float]:
        """The bytes that a reader gets in that time, and when it gets the last."""
        first, last = round(start / self.tick), round(end / self.tick)
        if last <= first or most <= 0:
            return 0, start
        if last > len(self.left):
            self.left = np.append(self.left, np.full(2 * last - len(self.left), self.full))
        total = np.minimum(np.minimum(self.left[first:last], rate * self.tick).cumsum(), most)
        self.left[first:last] -= np.diff(total, prepend=0)
        return total[-1], (first + int(total.argmax()) + 1) * self.tick

    def read_all(self, start: float, rate: float, size: float) -> float:
        span, finish = size / rate + 2 * self.tick, start
        while size > 1:
            got, finish = self.read(start, start + span, rate, size)
            start, size, span = start + span, size - got, 2 * span
        return finish


class _Machine:
    def __init__(self, jobs: Sequence[Job], costs: Costs) -> None:
        self.costs, threads = costs, len(jobs[0].seconds)
        self.hand_over = costs.hand_over * math.log2(threads)
        self.memory = _Memory(costs.bytes_per_second, sum(job.seconds.max() for job in jobs) / TICKS)
        # Other weights would push what was prefetched out of the caches.
        self.prefetches = all(job.streamed.sum() >= job.weight_bytes / 2 for job in jobs if job.tasks > 1)
        self.free, self.prefetched = np.zeros(threads), np.zeros(threads)
        self.ends: list[np.ndarray] = []  # of each share, after each stage since the last hand-over
        self.handed_over = 0.0

    def lead(self, seconds: float) -> float:
        """The leader waits for all, and then works alone."""
        self._idle(0, self.free.max() + self.hand_over / 2)
        self.free[0] += seconds
        return float(self.free[0])

    def run(self, job: Job) -> None:
        if job.place <= 1:
            self.ends, self.handed_over = [], self.lead(job.serial) + self.hand_over / 2
        for share in map(int, np.flatnonzero(job.has_tasks)):
            self._idle(share, self._start(job, share))
            self._work(job, share)
        self.ends.append(self.free.copy())

    def _start(self, job: Job, share: int) -> float:
        start, others = max(self.free[share], self.handed_over), 0
        for back, first, last in job.waits[share]:
            if 0 < back <= len(self.ends):
                start = max(start, self.ends[-back][first : last + 1].max())
                others += last + 1 - first - (first <= share <= last)
        return start + (self.costs.wait * math.log2(1 + max(others, 1)) if job.place else 0)

    def _idle(self, share: int, until: float) -> None:
        if self.prefetches:
            room = PREFETCHED_BYTES - self.prefetched[share]
            got, _ = self.memory.read(self.free[share], until, PREFETCHED_BYTES_PER_SECOND, room)
            self.prefetched[share] += got
        self.free[share] = until

    def _work(self, job: Job, share: int) -> None:
        """It takes no less time for what it has prefetched."""
        start, seconds, streamed = self.free[share], job.seconds[share], job.streamed[share]
        size = streamed + max(job.weight_bytes - job.streamed.sum(), 0) / job.has_tasks.sum()
        found = min(streamed, self.prefetched[share])
        self.prefetched[share] -= found
        arrival = self.memory.read_all(start, size / seconds, size - found) if size > found else start
        self.free[share] = max(start + seconds, arrival)


def play(jobs: Sequence[Job], rest: float, costs: Costs) -> float:
    """The seconds of a call that follows two like it, and ends with the leader's `rest`."""
    machine, ends = _Machine(jobs, costs), []
    jobs = [jobs[0]._replace(serial=rest + jobs[0].serial), *jobs[1:]]
    for _ in range(3):
        for job in jobs:
            machine.run(job)
        ends.append(float(machine.free.max()))
    return ends[-1] - ends[-2]
