"""Accelerate and Transformers' Trainer: Wick's name among their backends, its device, and its generator."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import wick
from wick._device import identity, module
from wick._patches import Patch

_Function = Callable[..., Any]


def install() -> None:
    Patch.ACCELERATE.on_import("accelerate.utils.dataclasses", _add_backend)
    Patch.ACCELERATE.on_import("accelerate.accelerator", _extend_accelerator)
    Patch.TRAINER.on_import("transformers.training_args", _allow_bfloat16)
    Patch.TRAINER.on_import("transformers.trainer", _extend_trainer)


def _after(step: Callable[[dict[str, Any]], None]) -> Callable[[_Function], _Function]:
    """A wrapper that ends by giving `step` the call's arguments, by name."""

    def wrap(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            step(inspect.signature(function).bind(*args, **kwargs).arguments)
            return result

        return call

    return wrap


def _before(step: Callable[..., None]) -> Callable[[_Function], _Function]:
    """A wrapper that starts by giving `step` the call's arguments."""

    def wrap(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            step(*args, *kwargs.values())
            return function(*args, **kwargs)

        return call

    return wrap


def _add_backend(dataclasses: ModuleType) -> None:
    backends = dataclasses.DynamoBackend
    member: Any = str.__new__(backends, "WICK")
    member._name_ = member._value_ = "WICK"
    Patch.ACCELERATE.set(backends, "WICK", member)
    backends._member_map_["WICK"] = backends._value2member_map_["WICK"] = member
    backends._member_names_.append("WICK")


# The device


def _register_if_asked(*_: object) -> None:
    if os.environ.get("ACCELERATE_TORCH_DEVICE", "").partition(":")[0] == "wick":
        wick.device()


def _device_of(models: Iterable[object]) -> torch.device | None:
    """Wick's, if one of the models has been put there."""
    parameters = (
        each for model in models if isinstance(model, torch.nn.Module) for each in model.parameters()
    )
    return next((each.device for each in parameters if identity.is_device(each.device)), None)


def _follow_models(accelerator: Any, *objects: object) -> None:
    """Accelerate would move them back to the CPU, since it finds no accelerator."""
    from accelerate import PartialState

    if accelerator.device.type == "cpu" and not PartialState()._cpu and (device := _device_of(objects)):
        accelerator.state.device = PartialState().device = device


def _follow_model(trainer: Any) -> None:
    from accelerate import PartialState

    args = trainer.args
    if args.device.type == "cpu" and not args.use_cpu and (device := _device_of([trainer.model])):
        args._setup_devices = device
    # Accelerate's state is the process's, so it may be that of an earlier Trainer.
    if identity.is_device(args.device) != identity.is_device(PartialState().device):
        PartialState().device = args.device


def _allow_bfloat16(training_args: ModuleType) -> None:
    def or_on_device(has_gpu: Callable[[], bool]) -> Callable[[], bool]:
        def is_available() -> bool:
            _register_if_asked()
            return has_gpu() or identity.current() is not None

        return is_available

    Patch.TRAINER.wrap(training_args, "is_torch_bf16_gpu_available", or_on_device)


# The generator's state, in a file of its own, so that a checkpoint still loads without Wick


def _state_file(folder: str, process: int) -> Path:
    return Path(folder, f"wick_rng_state_{process}.pth")


def _save_generator(folder: str, process: int) -> None:
    if identity.current():
        torch.save(module.get_rng_state(), _state_file(folder, process))


def _load_generator(folder: str | None, process: int) -> None:
    if folder and identity.current() and (path := _state_file(folder, process)).exists():
        module.set_rng_state(torch.load(path, weights_only=True))


def _extend_accelerator(accelerate: ModuleType) -> None:
    wrap = Patch.ACCELERATE.wrap
    wrap(accelerate.PartialState, "__init__", _before(_register_if_asked))
    for method in ("prepare", "prepare_model"):
        wrap(accelerate.Accelerator, method, _before(_follow_models))
    save = _after(lambda call: _save_generator(call["output_dir"], call["process_index"]))
    load = _after(lambda call: _load_generator(call["input_dir"], call["process_index"]))
    wrap(accelerate, "save_accelerator_state", save)
    wrap(accelerate, "load_accelerator_state", load)


def _extend_trainer(trainer: ModuleType) -> None:
    wrap = Patch.TRAINER.wrap
    wrap(trainer.Trainer, "create_accelerator_and_postprocess", _before(_follow_model))
    save = _after(lambda call: _save_generator(call["output_dir"], call["self"].args.process_index))
    load = _after(lambda call: _load_generator(call["checkpoint"], call["self"].args.process_index))
    wrap(trainer.Trainer, "_save_rng_state", save)
    wrap(trainer.Trainer, "_load_rng_state", load)
