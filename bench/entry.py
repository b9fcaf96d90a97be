"""One runner on one workload: its process while that lives, and what was measured of it."""

import statistics
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from bench.process import Worker, WorkerError
from bench.runners import Variant

SECONDS_PER_TURN = 0.15
PARALLEL_STARTS = 2


@dataclass(frozen=True)
class Options:
    threads: int
    rounds: int
    directory: Path  # Holds the results, the logs, the best variants and the compilers' kept cache.
    warm: bool
    remembered: bool
    avx2: bool = False  # Every runner is held to AVX2.


@dataclass
class Result:
    workload: str
    runner: str
    variant: Variant
    failure: str = ""
    samples: list[float] = field(default_factory=list)  # seconds
    first_call: float = 0.0  # seconds
    process_peak: int = 0  # bytes
    working_memory: int = 0  # bytes
    errors: dict[str, float] = field(default_factory=dict)  # relative to eager, in the L2 norm
    metrics: dict[str, float] = field(default_factory=dict)
    flops: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range over the median."""
        if len(self.samples) < 2:
            return 0.0
        lower, median, upper = statistics.quantiles(self.samples, method="inclusive")
        return (upper - lower) / median


class Entry:
    """A runner that fails keeps its message in its result, and the others go on."""

    def __init__(self, result: Result, options: Options, warm: bool, owner: ExitStack) -> None:
        self.result = result
        self.threads = options.threads
        cache = options.directory / "cache"
        if not warm:
            cache = Path(owner.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        log = (
            options.directory / "logs" / "_".join([result.workload, result.runner, *result.variant.values()])
        )
        log.parent.mkdir(parents=True, exist_ok=True)
        self.worker = Worker(result.variant, options.threads, cache, log, avx2=options.avx2)
        owner.callback(self.worker.close)

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            self.result.failure = str(error)

    def start(self) -> None:
        result = self.result
        with self.noting_failure():
            result.first_call = self.worker.ask(
                "start", result.workload, result.runner, result.variant, self.threads
            )


def start_together(entries: Sequence[Entry], owner: ExitStack) -> None:
    pool = ThreadPoolExecutor(PARALLEL_STARTS)
    owner.callback(pool.shutdown, wait=False, cancel_futures=True)
    list(pool.map(Entry.start, entries))


def working(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if not entry.result.failure]


def run_round(entries: Sequence[Entry], number: int) -> None:
    """Gives each entry a turn. The order rotates, so that a slow spell of the machine is shared."""
    first = number % len(entries)
    for entry in working([*entries[first:], *entries[:first]]):
        with entry.noting_failure():
            entry.result.samples += entry.worker.ask("sample", SECONDS_PER_TURN)
