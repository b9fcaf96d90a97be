"""Where the device meets autograd's engine and `torch.optim`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from wick import _native
from wick._device.identity import is_device
from wick._patches import Patch
from wick._torch_private import hide_from_dynamo, wrap_backward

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
            with torch.autograd.set_multithreading_enabled(False):
                return run_backward(*args, **kwargs)

        hide_from_dynamo(run_here, callees_too=False)
        return run_here

    wrap_backward(wrap)


def end_steps_with_a_barrier() -> None:
    """That makes a training step one program, which is the same whether or not the loop reads its loss."""
    hide_from_dynamo(_end_step, callees_too=True)
    Patch.OPTIMIZERS.call(register_optimizer_step_post_hook, _end_step)


@contextlib.contextmanager
def steps_left_pending() -> Iterator[None]:
    """For a caller that looks at a whole step, and then ends it itself."""
    token = _ends_steps.set(False)
    try:
        yield
    finally:
        _ends_steps.reset(token)


def _end_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or not _native.device_pending() or not _ends_steps.get():
        return
    if not any(is_device(p.device) for group in optimizer.param_groups for p in group["params"]):
        return
    try:
        _native.device_sync()
    except Exception:
        # State that a failed step created has no earlier value to return to. The next step makes it anew.
        if not _native.device_pending():  # else it was no check that failed, and nothing is lost
            for parameter in [p for p, state in optimizer.state.items() if not _is_sound(state)]:
                del optimizer.state[parameter]
        raise


def _is_sound(state: dict[str, Any]) -> bool:
    try:
        _native.device_compute(tuple(state.values()), False)
    except Exception:
        return False
    return True
