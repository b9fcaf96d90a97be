"""Noticing writes to frozen weights.

Version counters miss many: fused optimizers, running statistics, collectives, `.data`, and anything under
inference mode. But every writer first asks the storage for a mutable pointer, and that ends a storage's
copy-on-write state. So a weight is *armed*: made copy-on-write with no second owner, which costs no memory
and no copy. Some readers ask for such a pointer too, so `_native.Weight` compares a digest after an alarm.

PyTorch cannot arm memory that it did not allocate, such as a mapped file's. There the cache relies on the
version counter, on samples of the bytes, and on the alarms that optimizers raise.

What a call with `freeze` checks depends on the memory. PyTorch's own must still be copy-on-write, which any
write ends; a digest then tells a write from a read. For other memory it checks the version counter, fused
optimizers' steps and 256 bytes spread over the tensor, or a digest of all bytes if the tensor is no larger or
was made under `inference_mode`.
"""

import functools
import threading
import weakref
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from wick import _native
from wick import _torch_private as private
from wick._patches import Patch


class Watch:
    """Of one storage, which several weights may share."""

    def __init__(self) -> None:
        self.alarms = [object()]
        self._can_arm = True

    def raise_alarm(self) -> None:
        self.alarms[0] = object()

    def arm(self, tensor: torch.Tensor) -> bool:
        with _arming:
            if self._can_arm and not private.is_copy_on_write(tensor):
                self.raise_alarm()  # first, or another thread could find neither sign of a write
                self._can_arm = private.make_copy_on_write(tensor)
            return self._can_arm

    def cache(self, tensor: torch.Tensor, importance: bytes) -> _native.Weight:
        return _native.Weight(tensor, (self.alarms, private.is_copy_on_write, self.arm), importance)


_arming = threading.RLock()
_watches: MutableMapping[torch.UntypedStorage, Watch] = weakref.WeakKeyDictionary()


def of(tensor: torch.Tensor) -> Watch:
    _install()
    return _watches.setdefault(tensor.untyped_storage(), Watch())


@functools.cache
def _install() -> None:
    _native.peek_through(private.read_only_export())
    private.hide_from_dynamo(_after_step, callees_too=True)
    Patch.FROZEN_STEPS.call(register_optimizer_step_post_hook, _after_step)
    Patch.FROZEN_RESIZING.wrap(torch.UntypedStorage, "resize_", _disarming)
    for method in ("resize_", "resize_as_"):
        Patch.FROZEN_RESIZING.wrap(torch.Tensor, method, _disarming)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():  # a compiled step counts its writes
        return
    for group in optimizer.param_groups:
        for parameter in group["params"] if _watches and group.get("fused") else ():
            if parameter.grad is not None and (watch := _watch_of(parameter)):
                watch.raise_alarm()


def _watch_of(owner: torch.Tensor | torch.UntypedStorage) -> Watch | None:
    with suppress(RuntimeError):  # a tensor without a storage
        return _watches.get(owner.untyped_storage() if isinstance(owner, torch.Tensor) else owner)
    return None


def _disarming(resize: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch leaves a copy-on-write storage unusable if it gives it new memory."""

    @functools.wraps(resize)
    def disarm_and_resize(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _watch_of(self):
            self.data_ptr()
        return resize(self, *args, **kwargs)

    private.hide_from_dynamo(disarm_and_resize, callees_too=True)
    return disarm_and_resize
