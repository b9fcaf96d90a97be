"""Making the device known to PyTorch, without changing what CPU programs do."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from wick import _native
from wick import _torch_private as private
from wick._device import autocast, generator, identity, kernels, module, pinning, recipes, storages, transfers

_lock = threading.Lock()
_libraries: list[torch.library.Library] = []  # kernels last as long as their library
_registered: torch.device | None = None


def register(name: str | None = None) -> torch.device:
    """The device, registered as `name` if this is the first call. A process has room for one name."""
    global _registered
    with _lock:
        if _registered is None:
            with private.plain_dispatch():
                _registered = _register(name or "wick")
    if name not in (None, _registered.type):
        raise RuntimeError(f"the device is already registered as {_registered.type!r}")
    return _registered


def _register(name: str) -> torch.device:
    if taken := private.private_device_name():
        raise RuntimeError(f"PyTorch has room for one custom device in a process, and {taken!r} has taken it")
    _keep_backward_on_the_calling_thread()
    _native.device_start(
        torch.get_num_threads,
        torch.get_default_dtype,
        recipes.describe_failure,
        generator.draw_seed,
        torch.Generator,
        (type(None), torch.dtype, torch.device, torch.layout, torch.memory_format, str),
    )
    private.claim_private_device(name, module)
    device = identity.adopt_name(name)
    module.manual_seed(torch.initial_seed())

    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend((aten, everything))
    kernels.install(aten, everything)
    autocast.install(aten, everything, name)
    pinning.install(aten)
    storages.install()
    private.prepare_printed_tensors(transfers.readable)
    register_optimizer_step_post_hook(_end_step)
    return device


def _keep_backward_on_the_calling_thread() -> None:
    """A thread of autograd's would bring a second OpenMP team, and forbid backward in forked children.

    The engine starts a thread for each device that exists at its first use, so it is used before ours does.
    """
    with torch.enable_grad(), contextlib.suppress(RuntimeError):  # it refuses to run after some forks
        torch.autograd.backward(torch.zeros((), device="cpu", requires_grad=True))

    def wrap(run_backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run_backward)
        def run_here(*args: Any, **kwargs: Any) -> Any:
            with torch.autograd.set_multithreading_enabled(False):
                return run_backward(*args, **kwargs)

        private.hide_from_dynamo(run_here, callees_too=False)
        return run_here

    private.wrap_backward(wrap)


def _end_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """The end of an optimizer's step is the barrier that makes a training step one program."""
    if torch.compiler.is_compiling() or not _native.device_pending():
        return
    if any(identity.is_device(p.device) for group in optimizer.param_groups for p in group["params"]):
        _native.device_sync()


private.hide_from_dynamo(_end_step, callees_too=True)
