"""Making the device known to PyTorch, without changing what CPU programs do."""

import atexit
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from wick import _native
from wick import _torch_private as private
from wick._device import (
    autocast,
    byte_products,
    collectives,
    failures,
    generator,
    hub_kernels,
    identity,
    kernels,
    module,
    pinning,
    storages,
    training,
    transfers,
)
from wick._ops.probes import leaves
from wick._patches import Patch
from wick._reports import startup

_ORIGINS = {
    "wick": "wick.device() chose it; use that alone, or in place of it the other interface.",
    "lazy": 'wick.lazy chose it; use torch.device("lazy").',
    "xla": "Importing torch_xla chose it; use torch_xla.device(). Transformers and Accelerate import "
    "torch_xla wherever it is installed, unless USE_TORCH_XLA=0 is set.",
}

_lock = threading.Lock()
_libraries: list[torch.library.Library] = []  # kernels last as long as their library
_registered: torch.device | None = None


def register(name: str | None = None) -> torch.device:
    """The device, registered as `name` if this is the first call. A process has room for one name."""
    with _lock:
        if _registered is None:
            startup.start()
            _native.call_uninterrupted(_register, name or "wick")  # which could not be tried again
    assert _registered is not None
    if name not in (None, _registered.type):
        raise RuntimeError(
            f"the device is already registered as {_registered.type!r}, so it cannot be {name!r} too: "
            f"a process has room for one name. {_ORIGINS.get(_registered.type, '')}"
        )
    return _registered


def _register(name: str) -> None:
    global _registered
    with private.plain_dispatch():
        _registered = _install(name)


def _install(name: str) -> torch.device:
    if private.IS_BEFORE_2_13:
        raise RuntimeError(
            f"wick: the device needs PyTorch 2.13 or later; with {torch.__version__}, use torch.compile"
        )
    if taken := private.private_device_name():
        raise RuntimeError(f"PyTorch has room for one custom device in a process, and {taken!r} has taken it")
    training.keep_backward_on_the_calling_thread()
    _native.device_start(
        torch.get_num_threads,
        torch.get_default_dtype,
        failures.describe,
        failures.recover,
        generator.draw_seed,
        torch.Generator,
        (type(None), torch.dtype, torch.device, torch.layout, torch.memory_format, str),
    )
    private.claim_private_device(name, module)
    if guard := private.private_device_guard():
        Patch.GUARD.call(_native.replace_guard_methods, *guard)
    device = identity.adopt_name(name)
    module.manual_seed(torch.initial_seed())

    _libraries.extend(torch.library.Library(each, "IMPL") for each in ("aten", "_", "c10d", "torchvision"))
    aten, everything, distributed, vision = _libraries
    kernels.install(aten, everything, vision)
    autocast.install(aten, everything, name)
    collectives.install(distributed)
    pinning.install(aten)
    storages.install()
    generator.allow_generators()
    generator.replay_in_checkpoints(name)
    hub_kernels.install(name)
    byte_products.install()
    private.compile_loops_if(_has_device_tensors, "wick")
    private.prepare_printed_tensors(transfers.readable)
    Patch.DENORMALS.wrap(torch, "set_flush_denormal", _after_a_barrier)
    training.end_steps_with_a_barrier()
    training.keep_checkpoints_apart()
    failures.guard_checkpoints()
    atexit.register(private.keep_kernels_working_at_exit, _libraries)
    return device


def _has_device_tensors(arguments: Any) -> bool:
    return any(type(leaf) is torch.Tensor and identity.is_device(leaf.device) for leaf in leaves(arguments))


def _after_a_barrier(change_setting: Callable[..., Any]) -> Callable[..., Any]:
    """For a setting that programs read when they run, and not when their ops are recorded."""

    @functools.wraps(change_setting)
    def change(*args: Any, **kwargs: Any) -> Any:
        _native.device_sync()
        return change_setting(*args, **kwargs)

    return change
