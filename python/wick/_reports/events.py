"""Barriers, compiles and fallbacks, for whoever listens. With no listener, nothing here is called."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch

from wick._ops.lowering import lower_or_explain
from wick._ops.probes import map_tree, meta_of
from wick._ops.registry import has_rule
from wick._ops.values import Unsupported
from wick._reports import sources
from wick._torch_private import OpOverload

Kind = Literal["barrier", "compile", "fallback", "unreplayed call"]
Described = tuple[torch.dtype, tuple[int, ...]]


class Event(NamedTuple):
    kind: Kind
    source: sources.Source
    cause: str

    def __str__(self) -> str:
        return f"{self.kind} at {self.source}: {self.cause}"


listeners: list[Callable[[Event], None]] = []
_watching_ns = 0

_CAUSES = {
    "wick._device.sync": "wick.sync()",
    "wick._device.materialize": "these tensors were asked for",
    "wick._device.kernels._item": "a number is read, as by .item() or an `if`",
    "wick._device.transfers._read": "a tensor is read, as by .cpu() or print",
    "wick._device.transfers.lend": "PyTorch needs a storage's memory",
    "wick._device.fallback.run": "an op that falls back needs its arguments",
    "wick._device.lowered_calls.bound_compiled_call": "a compiled function begins or ends",
    "wick._device.failures._prepare_to_save": "torch.save reads its tensors",
    "wick._device.training._begin_backward": "backward() checks labels, or follows a checkpoint",
    "wick._device.training._end_step": "an optimizer's step ends",
    "wick._device.instrumentation._run_op": "eager mode runs each op",
    "wick._debug.check.device_call": "WICK_CHECK reads each op's arguments",
    "wick._debug.explanation.explain": "the end of explain()",
}


@contextmanager
def watching() -> Iterator[None]:
    """For work that only a listener asks for, so that a measurement can leave it out. May nest."""
    global _watching_ns
    start = time.perf_counter_ns() - _watching_ns
    try:
        yield
    finally:
        _watching_ns = time.perf_counter_ns() - start


def watching_ns() -> int:
    return _watching_ns


@watching()
def tell(kind: Kind, cause: str, stack: list[sources.Source] | None = None) -> None:
    stack = stack or sources.running()
    source = sources.own(stack)
    inside = f" (in {stack[0]})" if stack and stack[0] != source else ""
    for listener in tuple(listeners):
        listener(Event(kind, source, cause + inside))


@watching()
def tell_barrier() -> None:
    """For a listener of programs. Of Wick's frames that led to it, the outermost listed one tells."""
    names = (f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" for frame in sources.frames())
    ours = itertools.takewhile(lambda name: name.startswith(("wick.", "contextlib.inner")), names)
    causes = [_CAUSES[name] for name in ours if name in _CAUSES]
    tell("barrier", causes[-1] if causes else "too many ops, or too much memory, was pending")


@watching()
def tell_fallback(
    op: object, args: Sequence[Any], kwargs: Mapping[str, Any], stack: list[sources.Source] | None = None
) -> None:
    if isinstance(op, OpOverload):
        tell("fallback", f"{op.name()} ran in PyTorch: {_refusal(op, args, kwargs)}", stack)
    else:
        tell("fallback", f"{op} ran in PyTorch", stack)


def _refusal(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    if not has_rule(op):
        return "Wick lacks this op"
    args, kwargs = map_tree(meta_of, (args, kwargs))
    try:
        lower_or_explain(op, args, kwargs, variable_scalars=False)
    except Unsupported as refusal:
        reason = str(refusal).splitlines()[0]
        return f"Wick's rule {reason}" if reason.startswith("needs") else reason
    return "its arguments overlap, or lie in a way that no program can take"


def change(index: int, before: Described, after: Described) -> str:
    """Such as "input 2: 128 → 131 rows"."""
    (old_dtype, old), (new_dtype, new) = before, after
    if old_dtype != new_dtype:
        return f"input {index}: {old_dtype} → {new_dtype}"
    if len(old) == len(new) == 2 and (old[0] == new[0] or old[1] == new[1]):
        axis = int(old[0] == new[0])
        return f"input {index}: {old[axis]} → {new[axis]} {('rows', 'columns')[axis]}"
    return f"input {index}: {list(old)} → {list(new)}"
