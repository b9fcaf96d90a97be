"""From the start of a C program to a saved model's first result, and that program's peak memory."""

import importlib.util
import itertools
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy
import torch

from bench import exported, progress
from bench.entry import Options
from bench.process import ROOT, WorkerError
from bench.report import duration, table
from bench.runners import RUNNERS
from bench.suites import Section
from bench.suites._workers import worker
from bench.targets import Judge, judge_saved_start
from bench.workloads import WORKLOADS, Workload

PROGRAM = ROOT / "build/release/first_result"
MOST_STARTS = 3
MIB = 2**20


class Prepared(NamedTuple):
    files: dict[str, Path]  # by runner
    inputs: list[str]  # as the program's arguments
    expected: Any


class Exporter:
    def prepare(self, name: str) -> Prepared:
        torch.manual_seed(0)
        model, inputs = WORKLOADS[name].build()
        words = []
        for number, x in enumerate(inputs):
            x.numpy().tofile(path := Path(tempfile.gettempdir(), f"{name}-input{number}"))
            words += [x.numpy().dtype.name, x.dim(), *x.shape, path]
        with torch.no_grad():
            files = {
                "wick-loaded": exported.wick_file(model, inputs),
                "onnxruntime": exported.onnx_file(model, inputs),
            }
            return Prepared(files, [*map(str, words)], model(*inputs).numpy())


def _runtime(runner: str) -> str:
    if runner == "wick-loaded":
        return "wick"
    package = importlib.util.find_spec("onnxruntime")
    assert package and package.origin
    return str(min(Path(package.origin).parent.glob("capi/libonnxruntime.so*")))


def _start(runner: str, prepared: Prepared, threads: int) -> dict[str, float]:
    expected = prepared.expected
    command = [PROGRAM, _runtime(runner), prepared.files[runner], threads, expected.nbytes, *prepared.inputs]
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
    start = time.monotonic_ns()
    done = subprocess.run([*map(str, command)], capture_output=True, env=environment, check=False)
    if done.returncode:
        raise WorkerError(f"{runner} ended with status {done.returncode}: {done.stderr.decode()[:200]}")
    line, _, data = done.stdout.partition(b"\n")
    error = numpy.linalg.norm(numpy.frombuffer(data, expected.dtype) - expected.ravel())
    if not error <= RUNNERS[runner].tolerance * numpy.linalg.norm(expected):
        raise WorkerError(f"{runner}'s result differs from eager's")
    figures = json.loads(line)
    return {**figures, "seconds": (figures["end_ns"] - start) / 1e9}


def _measure(workload: Workload, prepared: Prepared, options: Options, judge: Judge) -> list[str]:
    starts: dict[str, list[dict[str, float]]] = {runner: [] for runner in prepared.files}
    for _, runner in itertools.product(range(1 + min(options.rounds, MOST_STARTS)), starts):
        starts[runner].append(_start(runner, prepared, workload.threads or options.threads))
    # The first start brings the files into the page cache.
    ours, theirs = ({key: median(x[key] for x in each[1:]) for key in each[0]} for each in starts.values())
    judge_saved_start(judge, ours, theirs)
    sizes = ours["weights"], ours["arena"], ours["before"], ours["peak"], theirs["peak"]
    return [
        workload.title,
        duration(ours["seconds"]),
        duration(theirs["seconds"]),
        *(f"{size / MIB:.1f}" for size in sizes),
    ]


def run(options: Options) -> Section:
    section, rows = Section("A saved model's first result, from the start of a C program (`startup`)"), []
    if not PROGRAM.exists():
        section.failure = f"{PROGRAM} is missing; `make bench` builds it"
        return section
    with worker(Exporter, "startup", options, warm=options.warm) as exporter:
        for name, workload in WORKLOADS.items():
            if {"wick-loaded", "onnxruntime"}.issubset(workload.runners):
                progress.say(f"  {name}")
                judge = Judge(name, [])
                try:
                    rows.append(_measure(workload, exporter.ask("prepare", name), options, judge))
                except WorkerError as error:
                    section.failure = f"{name}: {error}"
                section.verdicts += judge.verdicts
    header = [
        "Model",
        "Wick",
        "ONNX Runtime",
        "Weights, MiB",
        "Arena",
        "Program and inputs",
        "Wick's peak",
        "ONNX Runtime's peak",
    ]
    section.blocks.append(table(header, rows))
    return section
