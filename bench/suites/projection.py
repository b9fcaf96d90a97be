"""A projection of the step time on many machines, from one machine's program.

One process runs the first device's share of a training step, with collectives that move nothing. That gives
its time to compute, and the program says what it would send.
"""

import os
import time
from typing import NamedTuple

import torch

from bench.entry import Options
from bench.process import WorkerError
from bench.suites import Section
from bench.suites._blocks import blocks
from bench.suites._workers import worker

MACHINES = (8, 64, 1024)
SPLITS = ("data-parallel", "fully sharded")
WIDTH, LAYERS, BATCH, LENGTH = 1024, 2, 8, 128
WARM_UP_STEPS, TIMED_STEPS = 2, 2
GIGABITS, LATENCY_SECONDS = 25, 20e-6


class Silence:
    """Stands for the other processes. What a collective receives is a copy of what it sends."""

    def announce(self, program: int, values: int) -> None: ...
    def confirm(self) -> None: ...
    def conclude(self) -> None: ...
    def wait(self, exchange: None) -> None: ...

    def start(self, kind: str, devices: tuple[int, ...], send: torch.Tensor, receive: torch.Tensor) -> None:
        if kind != "all_reduce":
            receive.copy_(send[: len(receive)])


class Share(NamedTuple):
    compute_seconds: float
    collectives: dict[str, int]
    bytes_sent: int

    def network_seconds(self, machines: int) -> float:
        """Round a ring, a sum for all takes two rounds, and the other collectives one."""
        hops = sum(count * (2 if kind == "all_reduce" else 1) for kind, count in self.collectives.items())
        return self.bytes_sent * 8 / (GIGABITS * 1e9) + hops * (machines - 1) * LATENCY_SECONDS


class FirstMachine:
    def measure(self, split: str, machines: int) -> Share:
        import wick
        from wick import spmd
        from wick.spmd import _devices, _programs

        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        _devices.configure(machines, 0, Silence())
        mesh = spmd.Mesh(range(machines), (machines,))
        with wick.device():
            model = blocks(WIDTH, LAYERS)
            batch = spmd.mark_sharding(torch.randn(machines * BATCH, LENGTH, WIDTH), mesh, (0, None, None))
        for weight in model.parameters():
            spmd.mark_sharding(weight, mesh, (0 if split == "fully sharded" else None, None)[: weight.dim()])
        wick.sync()
        optimizer = torch.optim.AdamW(model.parameters())
        seconds = []
        for _ in range(WARM_UP_STEPS + TIMED_STEPS):
            start = time.perf_counter()
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds.append(time.perf_counter() - start)
        program = _programs.take_last()
        assert program is not None
        return Share(min(seconds[WARM_UP_STEPS:]), program.costs[0].counts, program.costs[0].bytes_sent)


def run(options: Options) -> Section:
    from bench.report import duration, table

    section, rows = Section("Many machines: a projection (`projection`)"), []
    try:
        for split in SPLITS:
            for machines in MACHINES:
                with worker(FirstMachine, f"projection_{split}_{machines}", options) as process:
                    share = process.ask("measure", split, machines)
                compute, network = share.compute_seconds, share.network_seconds(machines)
                sent = [str(sum(share.collectives.values())), f"{share.bytes_sent / 1e6:.0f}"]
                times = map(duration, (compute, network, max(compute, network), compute + network))
                rows.append([split, f"{machines:,}", *sent, *times])
    except WorkerError as error:
        section.failure = str(error)
    header = [
        "Split",
        "Machines",
        "Collectives",
        "MB sent",
        "Compute",
        "Network",
        "Step, overlapped",
        "Step, in turn",
    ]
    section.blocks += [
        "**This is a projection: no such cluster was run.** "
        f"An AdamW step of {LAYERS} transformer blocks of width {WIDTH}, with {BATCH * LENGTH:,} tokens on "
        "each machine. Compute is measured, on the first machine's program with collectives that move "
        "nothing. The counts and bytes are that program's. Network assumes rings, "
        f"{GIGABITS} Gbit/s and {LATENCY_SECONDS * 1e6:.0f} µs a hop. The last two columns are the step "
        "with all of the network's time hidden, and with none.",
        table(header, rows),
    ]
    return section
