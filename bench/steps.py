"""One step of a workload on one runner: the code that is timed."""

import time
from typing import Protocol

import torch
from torch import Tensor, nn

from bench.runners import Engine, Variant
from bench.workloads import RECORDED_OPS, Kind


class Step(Protocol):
    def seconds(self) -> float:
        """Runs the step once and returns its time."""

    def results(self) -> dict[str, Tensor]:
        """Runs the step once more and returns, on the CPU, what should equal eager's."""


class Forward:
    """A call, up to the moment when its result can be read on the CPU."""

    def __init__(self, engine: Engine, model: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.engine = engine
        self.call = engine.compile(model)
        self.inputs = inputs

    def run(self) -> Tensor:
        output: Tensor = self.call(*self.inputs)
        self.engine.sync()
        return output.cpu()

    def seconds(self) -> float:
        with self.engine.no_grad():
            start = time.perf_counter()
            self.run()
            return time.perf_counter() - start

    def results(self) -> dict[str, Tensor]:
        with self.engine.no_grad():
            return {"output": self.run()}


class Recording(Forward):
    """The calls alone, per op: the barrier that computes their result is not timed."""

    def seconds(self) -> float:
        with self.engine.no_grad():
            start = time.perf_counter()
            output = self.call(*self.inputs)
            elapsed = time.perf_counter() - start
            self.engine.sync()
            output.cpu()
        return elapsed / RECORDED_OPS


class Training:
    def __init__(self, engine: Engine, model: nn.Module, inputs: tuple[Tensor, ...], update: str) -> None:
        self.engine = engine
        self.model = model
        self.loss = engine.compile(model)
        self.inputs = inputs
        # An explicit False would also turn off the `foreach` form that a device gets by default.
        fused = update == "fused" or None
        self.optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, fused=fused)
        self.update = engine.compile(self.optimizer.step) if update == "compiled" else self.optimizer.step
        self.train = engine.wrap_step(self._train)

    def _train(self, *inputs: Tensor) -> Tensor:
        loss: Tensor = self.loss(*inputs)
        loss.backward()
        self.update()
        self.optimizer.zero_grad()
        return loss.detach()

    def run(self) -> Tensor:
        loss: Tensor = self.train(*self.inputs)
        self.engine.sync()
        return loss.cpu()

    def seconds(self) -> float:
        start = time.perf_counter()
        self.run()
        return time.perf_counter() - start

    def flat_parameters(self) -> Tensor:
        return torch.cat([parameter.detach().cpu().flatten() for parameter in self.model.parameters()])

    def restart(self, initial: nn.Module) -> None:
        """Goes back to the first step: runners take different numbers of steps, and drift apart.
        They draw different masks too, so dropout ends here."""
        for module in self.model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            elif isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.0
        self.model.load_state_dict(initial.state_dict())
        for state in self.optimizer.state.values():
            state["momentum_buffer"].zero_()
        self.engine.sync()

    def results(self) -> dict[str, Tensor]:
        before = self.flat_parameters()
        return {"loss": self.run(), "update": self.flat_parameters() - before}


def make_step(
    kind: Kind, engine: Engine, variant: Variant, model: nn.Module, inputs: tuple[Tensor, ...]
) -> Step:
    if variant.get("layout") == "channels-last":
        model = model.to(memory_format=torch.channels_last)
        inputs = tuple(x.to(memory_format=torch.channels_last) if x.dim() == 4 else x for x in inputs)
    model, inputs = model.to(engine.device), tuple(x.to(engine.device) for x in inputs)
    if kind is Kind.TRAINING:
        return Training(engine, model, inputs, variant.get("optimizer", "plain"))
    return (Recording if kind is Kind.RECORDING else Forward)(engine, model, inputs)
