"""Who is measured: how each runner takes a model, and which of its settings are worth trying."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.workloads import Kind

# A choice for each setting, such as {"layout": "channels-last", "allocator": "tcmalloc"}.
Variant = dict[str, str]
# The choices for each setting, the likeliest best first.
Settings = dict[str, tuple[str, ...]]


def unchanged(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


@dataclass(frozen=True)
class Engine:
    """A runner, set up: where its tensors live, what wraps a model, and how to wait for pending work."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    compile: Callable[[Any], Callable[..., Any]] = unchanged
    sync: Callable[[], None] = lambda: None
    no_grad: Callable[[], Any] = torch.no_grad


def eager(_: Variant) -> Engine:
    return Engine(no_grad=torch.inference_mode)


def inductor(variant: Variant, frozen: bool) -> Engine:
    from torch._inductor import config

    config.freezing = frozen  # Dynamo reads this one too, so it cannot be an option of the call.
    return Engine(compile=partial(torch.compile, options={"cpp_wrapper": variant["wrapper"] == "c++"}))


class OnnxSession:
    """Exports the model at its first call, which is when the other compilers trace theirs."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.session: Any = None
        self.names: list[str] = []

    def load(self, inputs: tuple[Tensor, ...]) -> None:
        import onnxruntime

        program = torch.onnx.export(self.model, inputs, verbose=False)
        assert program is not None
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = torch.get_num_threads()
        with tempfile.NamedTemporaryFile(suffix=".onnx") as file:  # A session keeps a model given as bytes.
            program.save(file.name, external_data=False)
            self.session = onnxruntime.InferenceSession(file.name, options, ["CPUExecutionProvider"])
        self.names = [argument.name for argument in self.session.get_inputs()]

    def __call__(self, *inputs: Tensor) -> Tensor:
        if self.session is None:
            self.load(inputs)
        feed = {name: tensor.numpy() for name, tensor in zip(self.names, inputs, strict=True)}
        return torch.from_numpy(self.session.run(None, feed)[0])


def onnx_runtime(_: Variant) -> Engine:
    return Engine(compile=OnnxSession)


def lazy(_: Variant) -> Engine:
    from torch._lazy import mark_step, ts_backend

    ts_backend.init()
    return Engine(device=torch.device("lazy"), sync=mark_step)


def wick_backend(_: Variant, **options: bool) -> Engine:
    return Engine(compile=partial(torch.compile, backend="wick", options=options or None))


def wick_device(_: Variant) -> Engine:
    import wick

    return Engine(device=wick.device(), sync=wick.sync)


@dataclass(frozen=True)
class Runner:
    set_up: Callable[[Variant], Engine]
    # Imported before the clock starts and before memory is first read.
    modules: tuple[str, ...] = ()
    settings: Settings = field(default_factory=dict)

    def settings_for(self, kind: Kind) -> Settings:
        return {name: choices for name, choices in self.settings.items() if kind in APPLIES_TO[name]}


APPLIES_TO = {
    "layout": (Kind.INFERENCE, Kind.TRAINING),
    "allocator": tuple(kind for kind in Kind if kind is not Kind.RECORDING),
    "wrapper": tuple(kind for kind in Kind if kind is not Kind.RECORDING),
    "optimizer": (Kind.TRAINING,),
}

TORCH_SETTINGS: Settings = {
    "layout": ("channels-last", "contiguous"),
    "allocator": ("tcmalloc", "jemalloc", "system"),
}
OPTIMIZER_SETTING: Settings = {"optimizer": ("fused", "compiled")}
INDUCTOR_SETTINGS: Settings = {**TORCH_SETTINGS, "wrapper": ("c++", "python"), **OPTIMIZER_SETTING}

INDUCTOR_MODULES = ("torch._inductor.compile_fx",)
BACKEND_MODULES = ("torch._dynamo", "wick")

# Wick gets the model as it is written, with the system's allocator.
RUNNERS = {
    "eager": Runner(eager, (), {**TORCH_SETTINGS, "optimizer": ("fused", "plain")}),
    "inductor": Runner(partial(inductor, frozen=False), INDUCTOR_MODULES, INDUCTOR_SETTINGS),
    "inductor-frozen": Runner(partial(inductor, frozen=True), INDUCTOR_MODULES, INDUCTOR_SETTINGS),
    "onnxruntime": Runner(onnx_runtime, ("onnxruntime", "onnxscript", "torch._dynamo")),
    "lazy": Runner(lazy, ("torch._lazy.ts_backend",), TORCH_SETTINGS),
    "wick": Runner(wick_backend, BACKEND_MODULES, OPTIMIZER_SETTING),
    "wick-frozen": Runner(partial(wick_backend, freeze=True), BACKEND_MODULES),
    "wick-fused-random": Runner(partial(wick_backend, fused_random=True), BACKEND_MODULES, OPTIMIZER_SETTING),
    "wick-device": Runner(wick_device, ("wick",)),
}
