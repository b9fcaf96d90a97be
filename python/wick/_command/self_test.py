"""A training step on each front end, against eager."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from wick import _device, metrics


def _step(model: nn.Module, call: Callable[[Tensor], Tensor], images: Tensor) -> list[Tensor]:
    """The output, and every gradient."""
    output = call(images)
    gradients = torch.autograd.grad(output.square().sum(), [*model.parameters()])
    return [tensor.detach().cpu() for tensor in (output, *gradients)]


def passes() -> bool:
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
    expected, moved = _step(model, model, images), copy.deepcopy(model).to(_device.device())
    ways: dict[str, tuple[nn.Module, Callable[[Tensor], Tensor], Tensor]] = {
        "wick.device()": (moved, moved, images.to(_device.device())),
        "torch.compile": (model, torch.compile(model, backend="wick"), images),
    }
    passed = True
    for name, way in ways.items():
        metrics.reset()
        error = torch.stack(
            [(a - b).norm() / b.norm() for a, b in zip(_step(*way), expected, strict=True)]
        ).max()
        is_right = bool(error < 1e-4) and metrics.counters()["executions"] > 0 and not metrics.fallbacks()
        print(f"{'Self-test':10}{name}: {'passed' if is_right else 'FAILED'}, {error:.0e} from eager")
        passed &= is_right
    return passed
