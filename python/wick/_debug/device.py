"""Following the device: the programs that its barriers run, and each op before it is recorded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from wick import _native
from wick._device import instrumentation
from wick._ops import TORCH_DTYPES
from wick._reports import events
from wick._torch_private import hide_from_dynamo

Watcher = Callable[[str, Sequence[Any], Mapping[str, Any]], None]

_watchers: list[Watcher] = []


@contextmanager
def listening(listener: Callable[[events.Event], None]) -> Iterator[None]:
    """To both front ends."""
    events.listeners.append(listener)
    if _tell_program not in instrumentation.listeners:
        instrumentation.listen(_tell_program)
    try:
        yield
    finally:
        events.listeners.remove(listener)
        if not events.listeners:
            instrumentation.stop_listening(_tell_program)


def _tell_program(program: instrumentation.Program) -> None:
    if program.is_first:
        events.tell_barrier()
    if program.compiled:
        events.tell("compile", _why_compiled(program))


def _why_compiled(program: instrumentation.Program) -> str:
    if program.change is None:
        return "these ops have not run together before"
    if not program.change:
        return (
            "the same inputs as before, but an op, an option, a stride, a position or a kept result differs"
        )
    index, old_dtype, old, new_dtype, new = program.change
    return events.change(index, (TORCH_DTYPES[old_dtype], old), (TORCH_DTYPES[new_dtype], new))


@contextmanager
def watching_ops(watcher: Watcher) -> Iterator[None]:
    """`watcher` gets the name and arguments of each call that is about to be recorded."""
    hide_from_dynamo(_tell_watchers, callees_too=True)
    _watchers.append(watcher)
    _native.device_before_each_op(_tell_watchers)
    try:
        yield
    finally:
        _watchers.remove(watcher)
        _native.device_before_each_op(_tell_watchers if _watchers else None)


def _tell_watchers(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    with events.watching():
        for watcher in tuple(_watchers):
            watcher(name, args, kwargs)
