"""Where the device meets autograd's engine and `torch.optim`."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from wick import _native
from wick._device import failures
from wick._device.identity import is_device
from wick._patches import Patch
from wick._torch_private import before_recomputing, hide_from_dynamo, wrap_backward

_ends_steps = ContextVar("ends_steps", default=True)


def keep_backward_on_the_calling_thread() -> None:
    """A thread of autograd's would bring a second OpenMP team, and forbid backward in forked children.

    The engine starts a thread for each device that exists at its first use, so call this before ours does.
    """
    with torch.enable_grad(), contextlib.suppress(RuntimeError):  # it refuses to run after some forks
        torch.autograd.backward(torch.zeros((), device="cpu", requires_grad=True))

    def wrap(run_backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run_backward)
        def run_here(*args: Any, **kwargs: Any) -> Any:
            _begin_backward()
            with torch.autograd.set_multithreading_enabled(False):
                gradients = run_backward(*args, **kwargs)
            _end_backward()
            return gradients

        hide_from_dynamo(run_here, callees_too=False)
        return run_here

    for hook in (_begin_backward, _end_backward):
        hide_from_dynamo(hook, callees_too=True)
    wrap_backward(wrap)


def _begin_backward() -> None:
    """A bad label must not reach the gradients, which may be shared with other batches."""
    if torch.compiler.is_compiling():
        return
    if _ends_steps.get():
        _native.device_make_checks(False)
    failures.this_thread.backward_end = math.inf


def _end_backward() -> None:
    """Where a step calls a closure, the update follows that."""
    if not torch.compiler.is_compiling():
        failures.this_thread.backward_end = now = _native.device_now()
        for update in failures.updates_under_way():
            update.start = now


def keep_checkpoints_apart() -> None:
    """Each recomputation starts a program. In one with the forward pass, it would be merged with its first
    copy, which would then be kept after all. Saved inputs are also freed as the gradients grow, and equal
    layers share one program."""

    def cut() -> None:
        if not torch.compiler.is_compiling() and _ends_steps.get():
            _native.device_start_piece()

    hide_from_dynamo(cut, callees_too=True)
    before_recomputing(cut)


def end_steps_with_a_barrier() -> None:
    """That makes a training step one program, which is the same whether or not the loop reads its loss."""
    for hook in (_begin_step, _end_step):
        hide_from_dynamo(hook, callees_too=True)
    Patch.OPTIMIZERS.call(register_optimizer_step_pre_hook, _begin_step)
    Patch.OPTIMIZERS.call(register_optimizer_step_post_hook, _end_step)


@contextlib.contextmanager
def steps_left_pending() -> Iterator[None]:
    """For a caller that looks at a whole step, and then ends it itself."""
    token = _ends_steps.set(False)
    try:
        yield
    finally:
        _ends_steps.reset(token)


def _is_on_device(optimizer: torch.optim.Optimizer) -> bool:
    return any(
        not p.is_cpu and is_device(p.device) for group in optimizer.param_groups for p in group["params"]
    )


def _begin_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling() and _is_on_device(optimizer):
        failures.updates_under_way().append(failures.Update(optimizer, sys._getframe(1)))


def _end_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or not _is_on_device(optimizer):
        return
    updates = failures.this_thread.updates
    try:
        if _ends_steps.get():
            _native.device_sync(updates[0].start if updates else 0)
    finally:
        # What has run cannot be undone, for an optimizer that wraps this one either.
        failures.this_thread.updates = []
