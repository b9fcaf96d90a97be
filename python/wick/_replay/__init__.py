"""`wick.replay`: running a function's work on the device again, without its Python.

A traced call finds what the body can reach (`codes`, `state`), follows what it computes on the host
(`numbers`, `host`) and notes what it leaves behind (`outcome`), while src/replay tapes its work.
Two traces that agree make a recording (`trace`): a plan for the device, and a script for the rest, both of
which C runs.
"""

import functools
import gc
import inspect
import threading
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import torch

from wick import _native
from wick import _torch_private as private
from wick._replay.codes import Codes
from wick._replay.numbers import replace_strays
from wick._replay.recording import Reason, learn_holders
from wick._replay.script import first_difference
from wick._replay.trace import Summary, Trace
from wick._reports import events
from wick._reports.sources import Source

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Key = TypeVar("Key")
Item = TypeVar("Item")

MOST_RECORDINGS = 64
# A trace costs several plain calls. After this many that replays have not paid for, they become ever rarer.
_FREE_TRACES = 16
_REPLAYS_FOR_A_TRACE = 4
_FIRST_CALLS = Reason(None, "its first calls with these arguments and this state are traced")

_tracing = threading.Lock()  # a trace puts stand-ins into objects that other threads may share


def _remember(table: dict[Key, Item], key: Key, item: Item) -> None:
    table[key] = item
    if len(table) > 2 * MOST_RECORDINGS:
        del table[next(iter(table))]


class _Replayer:
    """Takes the calls that no recording serves."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.recordings: list[tuple[Any, ...]] = []  # the last used first
        self._function = function
        self._codes = Codes()
        self._variable: set[str] = set()  # the paths of the numbers that are data
        self._facts: dict[str, Hashable] = {}
        self._integers: dict[int, dict[str, int]] = {}  # by a hash of the ops that came with them
        self._summaries: dict[Hashable, Summary] = {}  # by their guards
        self._last: Summary | None = None
        self._reason = _FIRST_CALLS
        self._is_hopeless = False
        self._debt = 0.0  # in traces
        self._pause = 1  # calls until the next trace; the first is busy with imports and lowering

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], due: tuple[Any, ...] | None) -> Any:
        if _native.Tape.is_running():
            return self._function(*args, **kwargs)
        if due:
            return self._check(functools.partial(self._function, *args, **kwargs), *due)
        self._debt = max(0, self._debt - _native.replay_take_runs(self.recordings) / _REPLAYS_FOR_A_TRACE)
        self._pause = min(self._pause, self._pause_for_debt() + (not self._codes.seen)) - 1
        try:
            if (
                self._is_hopeless
                or self._pause >= 0
                or not self._may_trace()
                or not _tracing.acquire(blocking=False)
            ):
                return self._function(*args, **kwargs)
            try:
                return self._trace(args, kwargs)
            finally:
                _tracing.release()
        finally:
            if events.listeners:
                events.tell(
                    "unreplayed call", f"{self._name()}: {self._reason.cause}", [self._source(self._reason)]
                )

    def _name(self) -> str:
        return getattr(self._function, "__name__", type(self._function).__name__)

    def _source(self, reason: Reason) -> Source:
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        return (
            reason.source
            if reason.source and reason.source.file
            else Source(code.co_filename, code.co_firstlineno)
            if code
            else Source()
        )

    def _pause_for_debt(self) -> int:
        return int(max(0, self._debt - _FREE_TRACES)) ** 2

    def _may_trace(self) -> bool:
        if private.is_intercepted():
            self._reason = Reason(
                None, "it is called under a mode, a transform or hooks that must see each op"
            )
            return False
        return True

    def _give_up(self, reason: Reason) -> None:
        self._reason, self._is_hopeless = reason, True
        self.recordings.clear()
        self._summaries.clear()

    def _check(
        self,
        call: Callable[[], Any],
        recording: tuple[Any, ...],
        registers: list[Any],
        numbers: tuple[int, ...],
    ) -> Any:
        result, reason = recording[2].check(call, registers, numbers)
        if reason is None:
            return result
        self._give_up(reason._replace(cause=f"it depends on something that Wick cannot see: {reason.cause}"))
        raise RuntimeError(
            f"wick.replay: {self._name()} depends on something that Wick cannot see, so its last replays "
            f"may have been wrong. At {self._source(reason)}, {reason.cause}. "
            "Pass what changes as an argument."
        )

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._debt += 1
        self._pause = self._pause_for_debt() * (int(self._debt) % 2)  # they come in pairs
        trace = Trace(self._codes, self._variable, self._facts)
        # A collection would run code that is not the body's, and the trace's objects need none.
        collects = gc.isenabled()
        gc.disable()
        try:
            result = trace.run(self._function, args, kwargs)
            self._learn_from(trace)
            return result
        finally:
            numbers = trace.numbers
            trace.close()
            if collects:
                gc.enable()
            replace_strays(numbers)

    def _learn_from(self, trace: Trace) -> None:
        self._facts = trace.state.facts
        self._find_variable_integers(trace)
        if trace.reason and trace.is_hopeless:
            self._give_up(trace.reason)
        elif trace.has_new_code:  # which reaches what the trace did not look for
            self._reason = _FIRST_CALLS
        elif trace.reason:
            self._reason, self._debt = trace.reason, self._debt + 2
        else:
            self._compare(trace)
            self._last = trace.summary

    def _find_variable_integers(self, trace: Trace) -> None:
        """An integer is data once it has changed while the ops have not. Until then it may be a size."""
        ops, integers = hash(tuple(trace.log.digests)), trace.integers
        earlier = self._integers.get(ops, {})
        self._variable.update(path for path, value in integers.items() if earlier.get(path, value) != value)
        _remember(self._integers, ops, integers)

    def _compare(self, trace: Trace) -> None:
        summary = trace.summary
        earlier = self._summaries.get(summary.guards)
        if earlier is None:
            _remember(self._summaries, summary.guards, summary)
            self._reason = self._change_since(self._last, summary) if self._last else _FIRST_CALLS
            if self._last and (self._last.log.reads, self._last.pins) != (summary.log.reads, summary.pins):
                self._debt += 1  # values come back more rarely than shapes do
        elif not (reason := trace.disagreement(earlier)):
            self._record(trace, earlier)
        elif summary.uses != earlier.uses:  # which may explain it
            self._summaries[summary.guards] = summary
            self._reason = reason._replace(cause=f"a number that changes is not mere data: {reason.cause}")
        else:
            self._give_up(
                reason._replace(cause=f"two calls differed for a reason that Wick cannot see: {reason.cause}")
            )

    def _record(self, trace: Trace, earlier: Summary) -> None:
        try:
            learn_holders()
            self.recordings.insert(0, trace.record(earlier))
        except MemoryError:  # the call itself has succeeded
            return
        del self.recordings[MOST_RECORDINGS:]
        self._reason = _FIRST_CALLS

    def _change_since(self, old: Summary, new: Summary) -> Reason:
        for path, fact in new.facts.items():
            if old.facts.get(path, fact) != fact:
                return Reason(
                    self._codes.line_naming(path), f"`{path}` has changed since the last traced call"
                )
        if (index := first_difference(old.log.reads.values(), new.log.reads.values())) is not None:
            return Reason(new.lines[[*new.log.reads][index]], "the value that is read here has changed")
        if (index := first_difference(old.pins, new.pins)) is not None:
            return Reason(new.pins[index][0], "a value that changes is used here as more than data")
        return _FIRST_CALLS


def replay(function: Callable[Arguments, Result], /) -> Callable[Arguments, Result]:
    """Decorates a function on device tensors, so that its calls run as one program, without its Python.

    Results, and changes to tensors and to Python's objects, are those of the function itself. docs/replay.md
    says what its body has to promise.
    """
    if not callable(function):
        raise TypeError(f"replay takes a function, not a {type(function).__name__}")
    otherwise = _Replayer(function)
    recordings, call, is_compiling = otherwise.recordings, _native.replay_call, torch.compiler.is_compiling

    def replayed(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return function(*args, **kwargs)
        return call(recordings, args, kwargs, otherwise)

    return functools.update_wrapper(replayed, function, updated=())
