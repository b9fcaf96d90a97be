"""`wick.profile`: each kernel's time, against what the machine can do.

Programs compile once more inside the block, to carry their source lines. A fused loop counts for the line of
its last op, and a product with its epilogue for its own. On the device, a backward pass counts for the line
that calls `backward()`. Operations are those of the plain algorithm, so Winograd can exceed the peak. Bytes
count each operand once, and data in a cache can exceed the memory's bandwidth. The page is one file without
scripts.
"""

import functools
import json
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from wick import _device, _native
from wick._debug import advice, device
from wick._debug.advice import Advice, Product
from wick._debug.times import Times, measuring
from wick._reports import sources

_MOST_ROWS = 15
_FULL_PRECISION_PRODUCT = re.compile(r"(^|; )(matmul|conv)[ +]")


class Limits(NamedTuple):
    flops_per_second: float
    bytes_per_second: float


@dataclass(eq=False)
class Kernel:
    """One step of one program. `flops` and `bytes` are for a single call."""

    name: str
    source: sources.Source
    flops: float
    bytes: int
    is_packed: bool  # it reads a weight that was packed ahead
    calls: int = 0
    seconds: float = 0.0


@dataclass(eq=False)
class Program:
    kernels: list[Kernel]
    edges: list[tuple[int, int]]  # from a kernel to one that reads its result
    buffers: list[tuple[int, int, int, int]]  # offset, bytes, and the first and last kernel that need it
    runs: list[list[int]] = field(default_factory=list)  # when each kernel began, and the last ended, in ns


def _program(description: dict[str, Any]) -> Program:
    tasks, program = description["tasks"], Program([], [], [])
    producers: dict[int, int] = {}
    step_of = [0] * len(tasks)
    for step, (first, last, is_copy) in enumerate(description["steps"]):
        members = [] if is_copy else tasks[first : last + 1]
        step_of[first : first + len(members)] = [step] * len(members)
        reads, writes = (
            dict(pair for task in members for pair in task[side]) for side in ("reads", "writes")
        )
        program.edges += {(producers[value], step) for value in reads if value in producers}
        producers |= dict.fromkeys(writes, step)
        # What a step writes and reads back stays in the cache.
        moved = sum((reads | writes)[value] for value in reads.keys() ^ writes.keys())
        source = sources.numbered(next((task["source"] for task in reversed(members) if task["source"]), 0))
        name = "; ".join(task["name"] for task in members) or "copy, as a write cannot be in place"
        flops, is_packed = sum(task["flops"] for task in members), any(task["packed"] for task in members)
        program.kernels.append(Kernel(name, source, flops, moved, is_packed))
    step_of.append(len(program.kernels) - 1)
    program.buffers = [
        (at, size, step_of[first], step_of[last]) for at, size, first, last in description["buffers"]
    ]
    return program


@functools.cache
def _limits(threads: int) -> Limits:
    return Limits(*_native.measure_limits(threads))


class Profile:
    """What `profile` found, once its block has ended. Print it for the table."""

    def __init__(self) -> None:
        self.kernels: list[Kernel] = []  # the slowest first
        self.times = Times()
        self._programs: list[Program] = []
        self._threads = torch.get_num_threads()

    @property
    def advice(self) -> tuple[Advice, ...]:
        """The changes that would gain most, each with a `share` of the time and a `text`."""
        products = [
            Product(kernel.seconds, kernel.flops / max(kernel.bytes, 1), kernel.is_packed)
            for kernel in self.kernels
            if _FULL_PRECISION_PRODUCT.search(kernel.name)
        ]
        return advice.advise(self.times, products) if self.kernels else ()

    def _collect(self, runs: Iterable[tuple[str, Sequence[int]]]) -> None:
        programs: dict[str, Program] = {}
        for description, times in runs:
            program = programs.get(description) or programs.setdefault(
                description, _program(json.loads(description))
            )
            program.runs.append(list(times))
            for kernel, start, end in zip(program.kernels, times, times[1:], strict=False):
                kernel.calls += 1
                kernel.seconds += (end - start) / 1e9
        self._programs = [*programs.values()]
        every = (kernel for program in self._programs for kernel in program.kernels)
        self.kernels = sorted(every, key=lambda kernel: -kernel.seconds)

    def _headline(self) -> str:
        if not self.kernels:
            return "No kernel ran. Wick runs code on wick.device(), or compiled with backend='wick'."
        limits, runs = _limits(self._threads), sum(len(program.runs) for program in self._programs)
        return (
            f"{self.times}. {runs} program{'s' * (runs != 1)} ran. "
            f"On {self._threads} thread{'s' * (self._threads != 1)}, this machine does "
            f"{limits.flops_per_second / 1e9:.0f} GFLOP/s and reads {limits.bytes_per_second / 1e9:.0f} GB/s "
            "from memory; data in a cache moves faster."
        )

    def _tables(self) -> Iterator[list[list[str]]]:
        """Each has a header, and then its rows from the slowest."""
        groupings: dict[str, Callable[[Kernel], Hashable]] = {
            "Kernel": lambda kernel: f"{kernel.name}  @ {kernel.source}",
            "Line": lambda kernel: f"{kernel.source}  {kernel.source.code}",
            "Module": lambda kernel: kernel.source.module or "(outside modules)",
        }
        for title, key in groupings.items() if self.kernels else ():
            groups: dict[Hashable, list[Kernel]] = {}
            for kernel in self.kernels:
                groups.setdefault(key(kernel), []).append(kernel)
            ordered = sorted(groups.items(), key=lambda group: -sum(kernel.seconds for kernel in group[1]))
            total = sum(kernel.seconds for kernel in self.kernels)
            rows = [
                [*_figures(kernels, total, _limits(self._threads)), str(name)] for name, kernels in ordered
            ]
            yield [["ms", "Share", "Calls", "GFLOP/s", "of peak", "GB/s", "of peak", title], *rows]

    def __repr__(self) -> str:
        tables = "\n\n".join([self._headline(), *map(_as_text, self._tables())])
        return "\n".join([tables, *advice.as_text(self.advice)])


def _figures(kernels: Sequence[Kernel], total: float, limits: Limits) -> list[str]:
    seconds = max(sum(kernel.seconds for kernel in kernels), 1e-9)
    flops = sum(kernel.flops * kernel.calls for kernel in kernels) / seconds
    moved = sum(kernel.bytes * kernel.calls for kernel in kernels) / seconds
    return [
        *(
            f"{1e3 * seconds:.3f}",
            f"{seconds / max(total, 1e-9):.1%}",
            str(sum(kernel.calls for kernel in kernels)),
        ),
        *(f"{flops / 1e9:.1f}", f"{flops / limits.flops_per_second:.0%}"),
        *(f"{moved / 1e9:.1f}", f"{moved / limits.bytes_per_second:.0%}"),
    ]


def _as_text(table: list[list[str]]) -> str:
    shown, hidden = table[: _MOST_ROWS + 1], len(table) - _MOST_ROWS - 1
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in shown]
    return "\n".join([*lines, f"... and {hidden} more"] if hidden > 0 else lines)


@contextmanager
def profile(page: str | os.PathLike[str] | None = "wick-profile.html") -> Iterator[Profile]:
    """Times the block and its kernels. Then prints tables and advice, and writes `page` unless it is None."""
    if page is not None and not Path(page).resolve().parent.is_dir():
        raise FileNotFoundError(f"wick: there is no folder for the profile's page {os.fspath(page)!r}")
    _device.sync()
    result, modules = Profile(), sources.ModuleNames()

    def note_source(*_: object) -> None:
        _native.device_set_source(sources.number(sources.running(), modules.running()))

    _native.start_profile()
    try:
        with device.watching_ops(note_source), measuring() as times:
            yield result
            _device.sync()
        # Every program compiles anew in a profile, to carry its source lines.
        result.times = replace(times, total=times.total - times.compiling, compiling=0.0)
    finally:
        _native.device_set_source(0)
        result._collect(_native.end_profile())
    print(result)
    if page is not None:
        from wick._debug.page import render

        text = render(result._headline(), result.advice, result._tables(), result._programs)
        Path(page).write_text(text, encoding="utf-8")
        print(f"\nThe graph, the timeline and the memory plan are in {os.fspath(page)}")
