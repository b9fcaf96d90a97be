"""What a failure on the device means for PyTorch's objects. src/trace/failures.c drops the pending work.

A bad value is blamed on the op that met it, and a lost process on the first op that uses sharded data. A lack
of memory is blamed on the first op whose result is at least half as large as the largest, on an earlier one
if those do not fit either, and on none if all results together are under 4 MiB. A failure inside
`optimizer.step()` is blamed on the update's first op, unless an earlier one is to blame.

`backward()` runs a program to check pending indices only if their operands' ranges leave a doubt. They leave
none for shifted, masked or gathered labels, `arange`, `argmax` or `topk`.
"""

import gc
import inspect
import os
import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from types import FrameType
from typing import Any

import torch

from wick import _native, _ops
from wick._device.identity import is_device
from wick._torch_private import before_saving, hide_from_dynamo, plain_dispatch, untyped


def describe(tag: int, value: float, was_reported: bool) -> Exception:
    error = _ops.describe_fault(tag, value)
    if was_reported:
        return type(error)(f"this tensor depends on an earlier call that failed: {error}")
    return error


class Update:
    """One call of an optimizer's `step`, and the part of its state that is not on the device."""

    def __init__(self, optimizer: torch.optim.Optimizer, frame: FrameType | None) -> None:
        self.frame = frame
        self.start = _native.device_now()
        tables: list[Any] = [optimizer.state, *optimizer.param_groups, *optimizer.state.values()]
        # Flat lists, since an object for each parameter would set off Python's collector at every step.
        self._tables = [table for table in tables if isinstance(table, dict)]
        self._sizes = [*map(len, self._tables)]
        self._keys = [*chain.from_iterable(map(dict.keys, self._tables))]
        self._values = [*chain.from_iterable(map(dict.values, self._tables))]
        self._counts = [
            value for value in self._values if type(value) is torch.Tensor and value.is_cpu and not value.ndim
        ]
        self._numbers = [*map(torch.Tensor.item, self._counts)]

    def undo(self) -> None:
        _native.device_drop_since(self.start)
        items = zip(self._keys, self._values, strict=True)
        for table, size in zip(self._tables, self._sizes, strict=True):
            table.clear()
            table.update(islice(items, size))
        for count, number in zip(self._counts, self._numbers, strict=True):
            if count.item() != number:
                count.detach().fill_(number)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.updates: list[Update] = []
        self.backward_end = 0.0  # on the clock of `device_now`


this_thread = _ThisThread()


def updates_under_way() -> list[Update]:
    """An exception skips the hook that ends a step, so only the stack tells which are left."""
    if this_thread.updates:
        frames, frame = set(), inspect.currentframe()
        while frame := frame and frame.f_back:
            frames.add(frame)
        this_thread.updates = [update for update in this_thread.updates if update.frame in frames]
    return this_thread.updates


def recover() -> None:
    """Called before an error that may have dropped work is raised."""
    with plain_dispatch():
        for update in reversed(updates_under_way()):
            update.undo()
        if 0 < _native.device_take_orphans() < this_thread.backward_end:
            _forget_orphaned_gradients()


def _forget_orphaned_gradients() -> None:
    """A gradient does not know its leaf, and noting each backward pass's leaves would slow every step."""
    for tensor in [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]:
        gradient = tensor.grad if tensor.is_leaf else None
        if type(gradient) is torch.Tensor and is_device(gradient.device) and gradient.numel():
            _, _, is_orphan = _native.device_describe(gradient.untyped_storage().data_ptr())
            if is_orphan:
                tensor.grad = None


@contextmanager
def all_or_nothing() -> Iterator[None]:
    """For one op that is recorded as several."""
    start = _native.device_now()
    try:
        yield
    except MemoryError:
        _native.device_drop_since(start)
        raise


def guard_checkpoints() -> None:
    for function in (recover, _prepare_to_save):
        hide_from_dynamo(function, callees_too=True)
    before_saving(_prepare_to_save)


def _prepare_to_save(saved: object, pickle_module: Any) -> None:
    """`torch.save` empties its file and only then reads the tensors, so their errors must come first."""
    _native.device_make_checks(True)
    if not _native.device_reads_may_fail():
        return
    storages: list[torch.UntypedStorage] = []

    class Finder(getattr(pickle_module, "Pickler", pickle.Pickler)):  # type: ignore[misc]
        def persistent_id(self, item: Any) -> int | None:
            if not torch.is_storage(item):
                return None
            storages.append(untyped(item))
            return 0

    with open(os.devnull, "wb") as nowhere:
        Finder(nowhere, pickle.HIGHEST_PROTOCOL).dump(saved)
    for storage in storages:
        if is_device(storage.device):
            storage.cpu()
