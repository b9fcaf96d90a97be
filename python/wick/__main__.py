"""`python -m wick`: prints the versions, the machine and the settings, and runs a self-test."""

import argparse
import copy
import os
import platform
import sys
from collections.abc import Callable
from importlib.metadata import version

import torch
from torch import Tensor, nn

import wick
from wick import _native

# docs/settings.md says what each does.
_VARIABLES = tuple(
    f"WICK_{name}" for name in ("CHECK", "DEBUG", "DISABLE_PASSES", "ISA", "JIT", "NUM_DEVICES", "TIMEOUT")
)


def _describe() -> dict[str, str]:
    given = {name: value for name, value in sorted(os.environ.items()) if name.startswith("WICK_")}
    if unknown := given.keys() - _VARIABLES:
        raise ValueError(
            f"wick: there is no setting {min(unknown)}; the settings are {', '.join(_VARIABLES)}"
        )
    return {
        "Wick": version("torch-wick"),
        "PyTorch": torch.__version__,
        "Python": f"{platform.python_version()} on {platform.machine()}",
        "ISA": f"{_native.current_isa()} (this processor has {', '.join(_native.supported_isas())})",
        "Threads": str(torch.get_num_threads()),
        "Settings": " ".join(f"{name}={value}" for name, value in given.items()) or "the defaults",
    }


def _step(model: nn.Module, call: Callable[[Tensor], Tensor], images: Tensor) -> list[Tensor]:
    """The output, and every gradient."""
    output = call(images)
    gradients = torch.autograd.grad(output.square().sum(), [*model.parameters()])
    return [tensor.detach().cpu() for tensor in (output, *gradients)]


def _self_test() -> bool:
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, 16, 3),
        nn.GELU(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(784, 40),
        nn.LayerNorm(40),
    ]
    model, images = nn.Sequential(*layers, nn.Softmax(1)), torch.randn(8, 3, 16, 16)
    expected, moved = _step(model, model, images), copy.deepcopy(model).to(wick.device())
    ways: dict[str, tuple[nn.Module, Callable[[Tensor], Tensor], Tensor]] = {
        "wick.device()": (moved, moved, images.to(wick.device())),
        "torch.compile": (model, torch.compile(model, backend="wick"), images),
    }
    passed = True
    for name, way in ways.items():
        wick.metrics.reset()
        error = torch.stack(
            [(a - b).norm() / b.norm() for a, b in zip(_step(*way), expected, strict=True)]
        ).max()
        is_right = (
            bool(error < 1e-4) and wick.metrics.counters()["executions"] > 0 and not wick.metrics.fallbacks()
        )
        print(f"{'Self-test':10}{name}: {'passed' if is_right else 'FAILED'}, {error:.0e} from eager")
        passed &= is_right
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m wick", description=__doc__)
    parser.parse_args()
    try:
        for title, text in _describe().items():
            print(f"{title:10}{text}")
        return 0 if _self_test() else 1
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
