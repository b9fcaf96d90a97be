"""Models of the sweep with fixed weights, beside ONNX Runtime and OpenVINO, which both read one ONNX file."""

import random
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch

import wick
from bench import exported
from bench.suites._sweep.architectures import ARCHITECTURES, HELD_OUT
from bench.suites._sweep.models import build, draw_inputs
from bench.suites._sweep.trial import distance

DRAWN = 30
SEED = 1317  # Once kernels are tuned on the models that it draws, it must change.
TOLERANCE = 1e-2  # Random networks magnify rounding errors; the trials hold Wick to a closer bound.
RUNNERS: dict[str, tuple[str, Callable[[Path], exported.Call]]] = {
    "wick": ("wick", exported.load_wick),
    "onnxruntime": ("onnx", exported.load_onnx),
    "openvino": ("onnx", exported.load_openvino),
}


def shuffled(seed: int) -> list[str]:
    return random.Random(seed).sample(sorted(ARCHITECTURES), len(ARCHITECTURES))


def is_exported(name: str, folder: Path) -> bool:
    return (folder / f"{name}.pt").exists()


@torch.no_grad()
def export(name: str, folder: Path) -> None:
    architecture = (ARCHITECTURES | HELD_OUT)[name]
    model, inputs = build(architecture), draw_inputs(architecture, 1)
    torch.onnx.export(model, inputs, folder / f"{name}.onnx", dynamo=False, opset_version=20)
    wick.export(model.eval(), inputs, folder / f"{name}.wick")
    torch.save((inputs, model(*inputs)), folder / f"{name}.pt")


def measure(name: str, folder: Path, rounds: int) -> dict[str, float]:
    """Each runner's median time. A peer that cannot load the model, or gives a wrong result, has none."""
    inputs, expected = torch.load(folder / f"{name}.pt")
    calls = {}
    for runner, (suffix, load) in RUNNERS.items():
        try:
            call = load(folder / f"{name}.{suffix}")
            if not distance([call(*inputs)], [expected]) <= TOLERANCE:
                raise ValueError(f"{runner} differs from eager on {name}")
            call(*inputs)  # A loaded model packs its weights in its second run.
            calls[runner] = call
        except Exception:
            if runner == "wick":
                raise
    samples: dict[str, list[float]] = {runner: [] for runner in calls}
    for _ in range(rounds):
        for runner, call in calls.items():
            _wait_for_idle_threads()
            samples[runner].append(_turn(call, inputs))
    return {runner: median(times) for runner, times in samples.items()}


def _turn(call: exported.Call, inputs: tuple[torch.Tensor, ...]) -> float:
    """The median of some calls, after one that wakes the threads and fills the caches."""
    call(*inputs)
    stamps = [time.perf_counter()]
    while len(stamps) < 2 or stamps[-1] - stamps[0] < 0.04:
        call(*inputs)
        stamps.append(time.perf_counter())
    return median(end - start for start, end in pairwise(stamps))


def _wait_for_idle_threads() -> None:
    """The last runner's threads spin for a while, and would take a core from the next."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.001:
            return
