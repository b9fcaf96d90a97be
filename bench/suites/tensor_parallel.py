"""Tensor parallelism over one-core processes: Wick's marks against PyTorch's DTensor, eager and compiled."""

import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy
import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench.entry import Options
from bench.memory import allocator_environment
from bench.process import Worker, WorkerError
from bench.suites import Section
from bench.suites._blocks import COLUMN_LAYERS, ROW_LAYERS, blocks
from bench.suites._workers import worker
from bench.targets import Verdict

DEVICES, WIDTH, LAYERS = 2, 768, 2
WARM_UP_STEPS = 4
TOLERANCE = 1e-4


class Case(NamedTuple):
    batch: int
    length: int
    trains: bool
    steps_per_turn: int


CASES = {
    "inference, 16 tokens": Case(1, 16, False, 20),
    "inference, 256 tokens": Case(2, 128, False, 5),
    "SGD step, 256 tokens": Case(2, 128, True, 2),
}
PEERS = ("dtensor", "dtensor-inductor")
RUNNERS = ("wick", "wick-in-one-process", *PEERS)


def split_by_wick(model: nn.Module) -> torch.device:
    import wick
    from wick import spmd

    mesh = spmd.Mesh(range(DEVICES), (DEVICES,), ("model",))
    for name, weight in model.to(wick.device()).named_parameters():
        layer = name.split(".")[-2]
        if layer in COLUMN_LAYERS:
            spmd.mark_sharding(weight, mesh, ("model", None)[: weight.dim()])
        elif layer in ROW_LAYERS and weight.dim() == 2:
            spmd.mark_sharding(weight, mesh, (None, "model"))
    return wick.device()


def split_by_dtensor(model: nn.Module) -> torch.device:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {name: ColwiseParallel() for name in COLUMN_LAYERS} | {
        name: RowwiseParallel() for name in ROW_LAYERS
    }
    mesh = init_device_mesh("cpu", (DEVICES,))
    for block in model.children():
        parallelize_module(block, mesh, dict(plan))
    return torch.device("cpu")


def make_step(runner: str, case: Case) -> Callable[[], Tensor]:
    """A step returns, on the CPU, the model's output."""
    model, batch = blocks(WIDTH, LAYERS), torch.randn(case.batch, case.length, WIDTH)
    split = split_by_dtensor if runner in PEERS else split_by_wick
    device = torch.device("cpu") if runner == "eager" else split(model)
    forward = torch.compile(model, dynamic=False) if runner == "dtensor-inductor" else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step() -> Tensor:
        with torch.set_grad_enabled(case.trains):
            output: Tensor = forward(batch.to(device))
        if case.trains:
            output.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return output.detach().cpu()

    return step


class Rank:
    """Each public method is a request, which rank 0 passes on to the other processes."""

    def start(self, runner: str) -> None:
        self.runner, self.followers = runner, list[Connection]()
        if runner in ("eager", "wick-in-one-process"):
            os.environ["WICK_NUM_DEVICES"] = str(DEVICES)
            torch.set_num_threads(DEVICES)
            return
        store = os.path.join(tempfile.mkdtemp(), "store")
        for rank in range(1, DEVICES):
            ours, theirs = multiprocessing.Pipe()
            if os.fork() == 0:
                ours.close()
                self._follow(rank, store, theirs)
            self.followers.append(ours)
        self._join(0, store)

    def _join(self, rank: int, store: str) -> None:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[rank % len(cores)]})
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=DEVICES)

    def _follow(self, rank: int, store: str, leader: Connection) -> None:
        self.followers = []
        try:
            self._join(rank, store)
            while True:
                request, argument = leader.recv()
                getattr(self, request)(argument)
        finally:
            os._exit(1)

    def _pass_on(self, request: str, argument: object) -> None:
        for follower in self.followers:
            follower.send((request, argument))

    def prepare(self, case: str) -> Any:
        """Returns the output of the last step that warms up."""
        self._pass_on("prepare", case)
        self.step = make_step(self.runner, CASES[case])
        return [self.step() for _ in range(WARM_UP_STEPS)][-1].numpy()

    def sample(self, steps: int) -> list[float]:
        """The first step refills the caches and brings the processes into step."""
        self._pass_on("sample", steps)
        ends = []
        for _ in range(steps + 1):
            self.step()
            ends.append(time.perf_counter())
        return [end - start for start, end in itertools.pairwise(ends)]


def check(runner: str, case: str, process: Worker, expected: Any) -> None:
    error = numpy.linalg.norm(process.ask("prepare", case) - expected) / numpy.linalg.norm(expected)
    if not error <= TOLERANCE:
        raise WorkerError(f"it is {error:.0e} from eager in {case}")


def measure(options: Options, failures: dict[str, str]) -> dict[str, dict[str, float]]:
    """The median seconds, by case and runner. A runner that fails is noted, and the others go on."""
    variant = {"allocator": "tcmalloc" if allocator_environment("tcmalloc") else "system"}
    medians = {}
    with ExitStack() as stack:
        workers = {
            runner: stack.enter_context(worker(Rank, f"tensor_parallel_{runner}", options, variant))
            for runner in ("eager", *RUNNERS)
        }
        for runner, process in workers.items():
            process.ask("start", runner)
        for name, case in CASES.items():
            expected = workers["eager"].ask("prepare", name)
            for runner in [runner for runner in RUNNERS if runner not in failures]:
                try:
                    check(runner, name, workers[runner], expected)
                except WorkerError as error:
                    failures[runner] = str(error)
            samples: dict[str, list[float]] = {runner: [] for runner in RUNNERS if runner not in failures}
            for _ in range(options.rounds):
                for runner, times in samples.items():
                    times.extend(workers[runner].ask("sample", case.steps_per_turn))
            medians[name] = {runner: statistics.median(times) for runner, times in samples.items()}
    return medians


def run(options: Options) -> Section:
    from bench.report import duration, table

    section, failures = Section("Tensor parallelism (`tensor_parallel`)"), dict[str, str]()
    try:
        medians = measure(options, failures)
    except WorkerError as error:
        return Section(section.title, failure=str(error))
    section.failure = "; ".join(f"{runner}: {cause}" for runner, cause in failures.items())
    rows = (
        [name, *(duration(times[runner]) if runner in times else "" for runner in RUNNERS)]
        for name, times in medians.items()
    )
    section.blocks += [
        f"{LAYERS} transformer blocks of width {WIDTH}, split by columns and then rows over {DEVICES} "
        "one-core processes that talk through Gloo, or over as many devices in one process.",
        table(["Case", *RUNNERS], rows),
    ]
    for name, times in medians.items():
        for peer in PEERS:
            if peer in times and "wick" in times:
                ratio = times[peer] / times["wick"]
                quantity = f"{name}: speed-up over {peer}"
                section.verdicts.append(Verdict("tensor_parallel", quantity, ratio, ">", 1, ratio > 1))
    return section
