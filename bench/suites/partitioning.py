"""How the time to partition grows with the number of devices.

One process stands for the first device of a mesh, as under torchrun. The batch grows with the mesh.
"""

import statistics

import torch

from bench.entry import Options
from bench.process import WorkerError
from bench.suites import Section
from bench.suites._blocks import COLUMN_LAYERS, ROW_LAYERS, blocks
from bench.suites._workers import worker
from bench.suites.projection import Silence
from bench.targets import Judge

FEW, MANY = 4, 1024
WIDTH, LAYERS, LENGTH = 1024, 3, 8
# How many devices each split gives to tensor parallelism, of few and of many; the others share the batch.
SPLITS = {"data-parallel": (1, 1), "fully sharded": (1, 1), "fully sharded and tensor-parallel": (2, 8)}


def spec_of(split: str, name: str, rank: int) -> tuple[str | None, ...]:
    layer, data = name.split(".")[-2], None if split == "data-parallel" else "data"
    if layer in COLUMN_LAYERS:
        return ("model", data) if rank == 2 else ("model",)
    return (data, "model" if layer in ROW_LAYERS else None)[:rank]


class FirstDevice:
    def prepare(self, split: str, devices: int) -> None:
        import wick
        from wick import spmd
        from wick.spmd import _devices

        _devices.configure(devices, 0, Silence())
        across = SPLITS[split][devices == MANY]
        mesh = spmd.Mesh(range(devices), (devices // across, across), ("data", "model"))
        with wick.device():
            self.model = blocks(WIDTH, LAYERS)
            self.batch = spmd.mark_sharding(torch.randn(devices, LENGTH, WIDTH), mesh, ("data", None, None))
        for name, weight in self.model.named_parameters():
            spmd.mark_sharding(weight, mesh, spec_of(split, name, weight.dim()))
        self.optimizer = torch.optim.SGD(self.model.parameters())
        wick.sync()
        self.sample()

    def sample(self) -> float:
        """The seconds that one training step takes to partition."""
        import wick
        from wick import _native
        from wick.spmd import _programs

        _native.clear_program_cache()
        compiles = wick.metrics.counters()["compiles"]
        self.model(self.batch).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        wick.sync()
        program = _programs.take_last()
        if program is None or wick.metrics.counters()["compiles"] != compiles + 1:
            raise RuntimeError(f"the step is not one partitioned program:\n{wick.metrics.report()}")
        return program.costs[0].partition_ns / 1e9


def measure(split: str, options: Options) -> tuple[float, float]:
    with (
        worker(FirstDevice, f"partitioning_{split}_{FEW}", options) as few,
        worker(FirstDevice, f"partitioning_{split}_{MANY}", options) as many,
    ):
        few.ask("prepare", split, FEW)
        many.ask("prepare", split, MANY)
        turns = [(few.ask("sample"), many.ask("sample")) for _ in range(options.rounds)]
    return statistics.median(turn[0] for turn in turns), statistics.median(turn[1] for turn in turns)


def run(options: Options) -> Section:
    from bench.report import duration, table

    judge, rows = Judge("partitioning", []), []
    section = Section("Partitioning (`partitioning`)", verdicts=judge.verdicts)
    try:
        for split in SPLITS:
            few, many = measure(split, options)
            rows.append([split, duration(few), duration(many)])
            judge.at_most(2, f"{split}: time for {MANY:,} devices over that for {FEW}", many / few)
    except WorkerError as error:
        section.failure = str(error)
    section.blocks += [
        f"An SGD step of {LAYERS} transformer blocks of width {WIDTH}: the time to make one process's "
        "program, less that of compiling its subprograms.",
        table(["Split", f"{FEW} devices", f"{MANY:,} devices"], rows),
    ]
    return section
