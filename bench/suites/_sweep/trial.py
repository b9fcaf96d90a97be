"""One model on the device: its results against eager's, and each kernel's time."""

import copy
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import wick
from bench.suites._sweep.architectures import Architecture
from bench.suites._sweep.models import Model, build, draw_inputs, norms_learning
from wick import _native
from wick._debug.profiler import Profile

Step = Callable[[Model, Sequence[Tensor]], list[Tensor]]
# In the relative L2 norm. One ReLU that rounding flips moves a gradient by up to a percent, in eager too.
TOLERANCES = {"inference": 1e-4, "training": 2e-2}
RUNS = 3  # The first compiles, and the second packs the weights.


def distance(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    pairs = list(zip(ours, theirs, strict=True))
    errors = sum(float(torch.dist(a.cpu().to(b.dtype), b)) ** 2 for a, b in pairs)
    return float((errors / sum(float(b.norm()) ** 2 for b in theirs)) ** 0.5)


def infer(model: Model, inputs: Sequence[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        return [model(*inputs)]


def differentiate(model: Model, inputs: Sequence[Tensor]) -> list[Tensor]:
    with norms_learning(model):
        result = model(*inputs)
    # A sum or a norm would have no gradient through a final normalisation.
    signs = torch.arange(result.numel(), device=result.device).view(result.shape) % 7 / 3 - 0.7
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad((result * signs).sum(), weights, allow_unused=True)
    return [gradient for gradient in gradients if gradient is not None]


def _timed(step: Step, model: Model, inputs: Sequence[Tensor]) -> tuple[list[Tensor], float]:
    start = time.perf_counter()
    results = step(model, inputs)
    wick.sync()
    return results, time.perf_counter() - start


def _profiled(step: Step, model: Model, inputs: Sequence[Tensor]) -> tuple[list[Tensor], dict[str, Any]]:
    """Unlike `wick.profile`, this does not look for source lines, which would slow the step."""
    wick.metrics.reset()
    profile = Profile()
    _native.start_profile()
    results, seconds = _timed(step, model, inputs)
    profile._collect(_native.end_profile())
    kernels: dict[str, list[float]] = {}
    for kernel in profile.kernels:
        more = kernel.seconds, kernel.flops * kernel.calls, kernel.bytes * kernel.calls, kernel.calls
        kernels[kernel.name] = [a + b for a, b in zip(kernels.get(kernel.name, [0] * 4), more, strict=True)]
    return results, {"seconds": seconds, "kernels": kernels, "fallbacks": wick.metrics.fallbacks()}


def _measure(mode: str, model: Model, moved: Model, batch: int = 1) -> dict[str, Any]:
    step, inputs = infer if mode == "inference" else differentiate, draw_inputs(model.architecture, batch)
    other, first = _timed(step, model, draw_inputs(model.architecture, batch))
    expected, eager = _timed(step, model, inputs)
    change = distance(other, expected)
    if mode == "training" and batch == 1 and change < 0.01:  # The mean of one normalised image is constant.
        return _measure(mode, model, moved, 2)
    on_device = [x.to(wick.device()) for x in inputs]
    runs = []
    results: list[Tensor] = []
    for _ in range(RUNS):
        results.clear()  # Their memory serves again, as fresh pages would cost a fault each.
        results, found = _profiled(step, moved, on_device)
        runs.append(found)
        if mode == "training":  # As after an optimizer's step, no weight is worth packing.
            with torch.no_grad():
                torch._foreach_add_(list(moved.parameters()), 0.0)
            wick.sync()
    found["seconds"] = min(run["seconds"] for run in runs)
    for name, figures in found["kernels"].items():
        found["kernels"][name] = min(run["kernels"].get(name, figures) for run in runs)
    error, bound = distance(results, expected), TOLERANCES[mode]
    if not error <= bound:  # A random network can magnify rounding errors, eager's too.
        exact = step(
            copy.deepcopy(model).double(), [x.double() if x.is_floating_point() else x for x in inputs]
        )
        error, bound = distance(results, exact), max(bound, 8 * distance(expected, exact))
    failure = "" if error <= bound else f"differs from eager by {error:.1e}, where {bound:.1e} is allowed"
    if not change > 10 * error:
        failure = failure or f"another input moves the result by only {change:.1e}"
    return {**found, "eager": min(first, eager), "error": error, "change": change, "failure": failure}


def trial(architecture: Architecture, modes: Sequence[str]) -> dict[str, dict[str, Any]]:
    model = build(architecture)
    moved = copy.deepcopy(model).to(wick.device())
    return {
        mode: _measure(mode, model, moved) for mode in modes if architecture.trains or mode == "inference"
    }
