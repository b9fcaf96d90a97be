"""Who is measured: how each runner takes a model, and which of its settings are worth trying."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from bench import exported, llama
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
    wrap_step: Callable[[Any], Callable[..., Any]] = unchanged  # a whole step of training


def eager(_: Variant) -> Engine:
    return Engine(no_grad=torch.inference_mode)


def configure_dynamo(variant: Variant) -> None:
    torch._dynamo.config.allow_rnn = variant.get("recurrence") == "traced"
    # Where the `kernels` package is installed, Transformers' layers set a context variable. Dynamo would
    # leave every checkpointed layer to eager for that.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


def inductor(variant: Variant, frozen: bool) -> Engine:
    from torch._inductor import config

    config.freezing = frozen  # Dynamo reads this one too, so it cannot be an option of the call.
    configure_dynamo(variant)
    return Engine(compile=partial(torch.compile, options={"cpp_wrapper": variant["wrapper"] == "c++"}))


def outside_pytorch(_: Variant, load: Callable[..., exported.Call], **settings: str) -> Engine:
    return Engine(compile=partial(exported.AtFirstCall, partial(load, **settings)))


def lazy(_: Variant) -> Engine:
    from torch._lazy import mark_step, ts_backend

    ts_backend.init()
    return Engine(device=torch.device("lazy"), sync=mark_step)


def wick_backend(variant: Variant, **options: bool | str) -> Engine:
    configure_dynamo(variant)
    return Engine(compile=partial(torch.compile, backend="wick", options=options or None))


def wick_device(_: Variant, replays: bool = False) -> Engine:
    import wick

    return Engine(device=wick.device(), sync=wick.sync, wrap_step=wick.replay if replays else unchanged)


@dataclass(frozen=True)
class Runner:
    set_up: Callable[[Variant], Engine]
    # Imported before the clock starts and before memory is first read.
    modules: tuple[str, ...] = ()
    settings: Settings = field(default_factory=dict)
    # How far an output may be from eager's, in the relative L2 norm.
    tolerance: float = 1e-4
    warm_up_steps: int = 3

    def settings_for(self, kind: Kind) -> Settings:
        return {name: choices for name, choices in self.settings.items() if kind in APPLIES_TO[name]}


APPLIES_TO = {
    "layout": (Kind.INFERENCE, Kind.TRAINING),
    "allocator": tuple(kind for kind in Kind if kind is not Kind.RECORDING),
    "wrapper": tuple(kind for kind in Kind if kind is not Kind.RECORDING),
    "optimizer": (Kind.TRAINING,),
    "recurrence": (Kind.RECURRENT,),
}

TORCH_SETTINGS: Settings = {
    "layout": ("channels-last", "contiguous"),
    "allocator": ("tcmalloc", "jemalloc", "system"),
}
OPTIMIZER_SETTING: Settings = {"optimizer": ("fused", "compiled")}
# Dynamo leaves a recurrent layer to eager, unless `allow_rnn` is set.
INDUCTOR_SETTINGS: Settings = {
    **TORCH_SETTINGS,
    "wrapper": ("c++", "python"),
    **OPTIMIZER_SETTING,
    "recurrence": ("eager", "traced"),
}
WICK_SETTINGS: Settings = {**OPTIMIZER_SETTING, "recurrence": ("traced", "eager")}

INDUCTOR_MODULES = ("torch._inductor.compile_fx",)
BACKEND_MODULES = ("torch._dynamo", "wick")
OPENVINO_MODULES = ("openvino", "torch._dynamo")

BF16_TOLERANCE, INT8_TOLERANCE, INT4_TOLERANCE = 5e-2, 1e-1, 0.25


def llama_cpp(weights: str, tolerance: float) -> Runner:
    return Runner(partial(outside_pytorch, load=llama.next_token, weights=weights), ("gguf",), {}, tolerance)


def openvino(precision: str, tolerance: float) -> Runner:
    set_up = partial(outside_pytorch, load=exported.openvino, precision=precision)
    return Runner(set_up, OPENVINO_MODULES, {}, tolerance)


def reduced(tolerance: float, **options: Any) -> Runner:
    return Runner(partial(wick_backend, freeze=True, **options), BACKEND_MODULES, {}, tolerance)


# Wick gets the model as it is written, with the system's allocator.
RUNNERS = {
    "eager": Runner(eager, (), {**TORCH_SETTINGS, "optimizer": ("fused", "plain")}),
    "inductor": Runner(partial(inductor, frozen=False), INDUCTOR_MODULES, INDUCTOR_SETTINGS),
    "inductor-frozen": Runner(partial(inductor, frozen=True), INDUCTOR_MODULES, INDUCTOR_SETTINGS),
    "onnxruntime": Runner(
        partial(outside_pytorch, load=exported.onnx_runtime), ("onnxruntime", "onnxscript", "torch._dynamo")
    ),
    "openvino": openvino("f32", 1e-4),
    "llama.cpp": llama_cpp("F32", 1e-2),  # Its cache is float16, and so is its table for GELU.
    "lazy": Runner(lazy, ("torch._lazy.ts_backend",), TORCH_SETTINGS),
    "wick": Runner(wick_backend, BACKEND_MODULES, WICK_SETTINGS),
    "wick-frozen": Runner(partial(wick_backend, freeze=True), BACKEND_MODULES, WICK_SETTINGS),
    "wick-loaded": Runner(partial(outside_pytorch, load=exported.wick_loaded), BACKEND_MODULES),
    "wick-fused-random": Runner(partial(wick_backend, fused_random=True), BACKEND_MODULES, OPTIMIZER_SETTING),
    "wick-device": Runner(wick_device, ("wick",)),
    "wick-replay": Runner(partial(wick_device, replays=True), ("wick",), warm_up_steps=6),
    "openvino-bf16": openvino("bf16", BF16_TOLERANCE),
    "wick-bf16": reduced(BF16_TOLERANCE, precision="bf16"),
    "llama.cpp-int8": llama_cpp("Q8_0", INT8_TOLERANCE),
    "wick-int8": reduced(INT8_TOLERANCE, weights="int8"),
    "llama.cpp-int4": llama_cpp("Q4_0", INT4_TOLERANCE),
    "wick-int4": reduced(INT4_TOLERANCE, weights="int4"),
}
