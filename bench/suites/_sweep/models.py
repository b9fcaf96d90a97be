"""An architecture as a model with random weights, whose activations have realistic sizes."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from bench.suites._sweep.architectures import Architecture

LARGE = 10_000  # elements


class Model(nn.Module):
    """Takes tensors and gives one, as every runner can."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        with _without_large_draws():
            self.inner = architecture.build()
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        named = dict(zip(self.architecture.shapes, inputs, strict=True))
        result = self.architecture.call(self.inner, **named)
        while not isinstance(result, Tensor):
            result = next(iter(result.values() if isinstance(result, Mapping) else result))
        return result


@contextmanager
def _without_large_draws() -> Iterator[None]:
    """Drawing weights would take longer than running the model, and `_initialise` replaces them."""

    def skipping(method: Any) -> Any:
        return lambda x, *rest, **more: x.zero_() if x.numel() > LARGE else method(x, *rest, **more)

    with ExitStack() as patches:
        for name in ("uniform_", "normal_", "erfinv_"):
            patches.enter_context(mock.patch.object(Tensor, name, skipping(getattr(Tensor, name))))
        yield


@functools.cache
def _normal_numbers() -> Tensor:
    return torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))


def _fill(weight: Tensor, deviation: float) -> None:
    numbers = _normal_numbers()
    for part in weight.view(-1).split(len(numbers) // 2 - 7):
        start = int(torch.randint(len(numbers) - len(part), ()))
        torch.mul(numbers[start : start + len(part)], deviation, out=part)


def _initialise(model: nn.Module) -> None:
    """Layers keep the size of their inputs, and no branch starts switched off."""
    for name, weight in model.named_parameters():
        if sum(size > 1 for size in weight.shape) > 1 or weight.numel() > LARGE:
            if not name.endswith("A_log"):
                _fill(weight, (len(weight) / weight.numel()) ** 0.5)
        elif weight.abs().max() < 1e-3:
            _fill(weight, 0.05)
            weight.add_(0 if "bias" in name else 0.5)


def _drop_repeats(model: nn.Module) -> None:
    """Keeps two of each run of equal blocks, as shifted windows alternate."""
    for blocks in list(model.modules()):
        if type(blocks) is not nn.Sequential:
            continue
        kinds = [(type(block), [each.shape for each in block.parameters()]) for block in blocks.children()]
        for i, key in reversed(list(enumerate(blocks._modules))[2 : len(kinds)]):
            is_block = "Block" in kinds[i][0].__name__ or len(kinds[i][1]) >= 9
            if is_block and kinds[i - 2] == kinds[i - 1] == kinds[i]:
                del blocks._modules[key]


def draw_inputs(architecture: Architecture, batch: int) -> tuple[Tensor, ...]:
    return tuple(
        torch.randint(5, 1000, (batch, *shape)) if name.endswith("ids") else torch.randn(batch, *shape)
        for name, shape in architecture.shapes.items()
    )


@torch.no_grad()
def build(architecture: Architecture) -> Model:
    """Its batch norms have seen an input: under their first statistics, outputs may not depend on any."""
    torch.manual_seed(0)
    model = Model(architecture)
    _drop_repeats(model)
    _initialise(model)
    with norms_learning(model):
        if any(isinstance(module, _BatchNorm) for module in model.modules()):
            model(*draw_inputs(architecture, 1))
    return model


def _learn_if_many(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """A norm after a global pooling sees too few values for statistics."""
    norm.training = inputs[0].numel() >= 16 * inputs[0].shape[1]


def _steady_gradient(norm: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    """Eager misreads a single image's gradient that comes back through a transposition."""
    if output.requires_grad and output.is_cpu and len(output) == 1:
        output.register_hook(Tensor.contiguous)


@contextmanager
def norms_learning(model: nn.Module) -> Iterator[None]:
    """Training mode, but without dropout, for which the device draws other masks than eager."""
    norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    with ExitStack() as hooks:
        for norm in norms:
            norm.momentum = 1.0
            hooks.enter_context(norm.register_forward_pre_hook(_learn_if_many))
            hooks.enter_context(norm.register_forward_hook(_steady_gradient))
        yield
    model.eval()
