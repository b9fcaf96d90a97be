"""Runs the cases of compare.py on whichever Wick is imported, and prints a line of JSON for each.

Needs WICK_DEBUG=times, whose text gives the schedules. It uses no more of Wick than a user could, so that
old commits can run it.
"""

import argparse
import contextlib
import hashlib
import json
import logging
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import wick
from bench.runners import RUNNERS
from bench.steps import make_step
from bench.workloads import WORKLOADS
from fuzz import judging, programs
from wick.spmd import _devices

# A digest of what a case is given, and the call that runs it.
Prepared = tuple[str, Callable[[], dict[str, Tensor]]]

THREADS = 2
# A weight is packed when a second run asks for it.
CALLS = 2
SAMPLED_ELEMENTS = 16
# How many random programs each front end gets, in the full form and in the quick one.
PROGRAM_COUNTS = {
    "device": (1000, 120),
    "sharded": (200, 20),
    "compile": (120, 8),
    "dynamic": (30, 2),
    "frozen": (60, 5),
}
QUICK_MODELS = (
    ("resnet18", "wick-frozen"),
    ("mobilenet_v2", "wick-device"),
    ("regnet_y_400mf", "wick-device"),
    ("lstm", "wick-device"),
    ("dlrm", "wick-int8"),
    ("train-resnet18", "wick-device"),
    ("train-encoder", "wick"),
    ("gemm-1024", "wick-bf16"),
    ("gated-softmax", "wick"),
)


def digest(tensors: Iterable[Tensor], text: str = "") -> str:
    state = hashlib.sha1(text.encode())
    for tensor in tensors:
        state.update(f"{tensor.dtype}{tensor.shape}".encode())
        dense = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
        if dense.is_floating_point():
            dense.masked_fill_(dense.isnan(), torch.nan)  # A NaN's sign and payload are unspecified.
        state.update(dense.view(torch.uint8).numpy().data)
    return state.hexdigest()[:16]


def sample(tensor: Tensor) -> list[float]:
    return tensor.flatten()[:: max(1, tensor.numel() // SAMPLED_ELEMENTS)].double().tolist()


@torch.no_grad()
def unsettle(model: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """A new model's ones and zeros hide wrong arithmetic, and its batch norms let the input fade away."""
    for parameter in model.parameters():
        if (parameter == parameter.flatten()[0]).all():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    if norms and not model.training:
        for norm in norms:
            norm.train().momentum = 1.0
        model(*inputs)
        model.eval()
        for name, buffer in model.named_buffers():
            if "running_" in name:
                buffer.mul_(torch.empty_like(buffer).uniform_(0.9, 1.1))


def prepare_model(name: str, runner_name: str) -> Prepared:
    workload, runner = WORKLOADS[name], RUNNERS[runner_name]
    model, inputs = workload.build()
    unsettle(model, inputs)
    variant = {setting: choices[0] for setting, choices in runner.settings_for(workload.kind).items()}

    def run() -> dict[str, Tensor]:
        step = make_step(workload.kind, runner.set_up(variant), variant, model, inputs)
        return {f"{key} {call}": x for call in range(CALLS) for key, x in step.results().items()}

    return digest([*model.state_dict().values(), *inputs]), run


class WithWeights(nn.Module):
    """A random program whose inputs are parameters, but for the first and those that it writes to."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        self.function, tried = program.function(), program.arguments()
        versions = [x._version for x in tried]
        self.function(*tried)
        self.weights = nn.ParameterDict(
            {
                str(i): nn.Parameter(x, requires_grad=False)
                for i, x in enumerate(tried)
                if i and x._version == versions[i]
            }
        )

    def forward(self, inputs: list[Tensor]) -> Any:
        return self.function(*(self.weights.get(str(i), x) for i, x in enumerate(inputs)))


def prepare_program(front_end: str, seed: int) -> Prepared:
    program = programs.draw(seed, front_end)

    def run() -> dict[str, Tensor]:
        if front_end != "frozen":
            return {name: x for name, (_, x) in judging.outcome(program, front_end).items()}
        call = torch.compile(WithWeights(program), backend="wick", options={"freeze": True})
        results = [x for _ in range(CALLS) for x in call(program.arguments())]
        return {str(i): x for i, x in enumerate(results)}

    return digest([], str(program)), run


def cases(quick: bool) -> Iterator[tuple[str, Callable[[], Prepared]]]:
    models = [
        (name, runner) for name, each in WORKLOADS.items() for runner in each.runners if "wick" in runner
    ]
    for name, runner in dict.fromkeys([*QUICK_MODELS, *([] if quick else models)]):
        yield f"{name}/{runner}", partial(prepare_model, name, runner)
    for front_end, counts in PROGRAM_COUNTS.items():
        for seed in range(counts[quick]):
            yield f"random/{front_end}/{seed}", partial(prepare_program, front_end, seed)


@contextlib.contextmanager
def standard_error() -> Iterator[list[str]]:
    """The list receives the lines that the block writes, from C too."""
    lines: list[str] = []
    original = os.dup(2)
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(original, 2)
            os.close(original)
            file.seek(0)
            lines += file.read().splitlines()


def schedules(lines: list[str]) -> list[str]:
    """The steps of each distinct program, without attributes and the numbers of values."""
    runs: list[list[str]] = []
    for line in lines:
        if line.startswith("wick: ran"):
            runs.append([line.removeprefix("wick: ran ")])
        elif runs and (step := re.fullmatch(r" *[\d.]+ us  (.*)", line)):
            runs[-1].append(re.sub(r"%\d+: |\(%\d+\)|(?<=\()%\d+ | %\d+[^;]*", "", step[1]))
    return [line for run in sorted(set(map(tuple, runs))) for line in run]


def fingerprint(name: str, prepare: Callable[[], Prepared]) -> dict[str, Any]:
    devices = programs.DEVICES if "/sharded/" in name else 1
    if wick.spmd.device_count() != devices:
        _devices.configure(devices)
    torch.compiler.reset()
    torch.manual_seed(0)
    given, run = prepare()
    with standard_error() as lines:
        try:
            results = {key: {"bits": digest([x]), "sample": sample(x)} for key, x in run().items()}
        except Exception as error:
            results = {"error": {"bits": type(error).__name__, "text": str(error)[:200]}}
        with contextlib.suppress(*programs.ERRORS):
            wick.sync()
    # The devices of a sharded run print at once.
    return {"name": name, "given": given, "results": results, "schedule": schedules(lines) * (devices == 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    logging.disable()
    warnings.simplefilter("ignore")
    wick.device()
    torch.set_num_threads(THREADS)
    report = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        for name, prepare in cases(options.quick):
            if re.search(options.only, name):
                print(json.dumps(fingerprint(name, prepare)), file=report, flush=True)


if __name__ == "__main__":
    main()
