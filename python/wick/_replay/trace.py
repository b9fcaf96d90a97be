"""One call of a body under observation, and the recording that two which agree make."""

import datetime
import io
import os
import random
import sys
import threading
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from wick import _native
from wick import _torch_private as private
from wick._device import lowered_calls, module
from wick._device.identity import current
from wick._replay.codes import Codes, is_library, is_ours, line_of
from wick._replay.host import Host
from wick._replay.numbers import flatten, plain, replace
from wick._replay.outcome import Outcome, graph_of
from wick._replay.recording import Expectation, Log, Reason, layout_of, plain_results
from wick._replay.script import Refusal, Script, Symbol, Word, bits_of
from wick._replay.state import State
from wick._reports.sources import Source

_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_ADDRESSES = frozenset({"data_ptr", "untyped_storage", "storage", "storage_offset", "__dlpack__"})
_CHECKPOINTING = os.path.join("torch", "utils", "checkpoint.py")
# A third of a training step's calls ask for one of these, and need no more attention.
_PLAIN_ATTRIBUTES = frozenset(
    getattr(Tensor, name)
    for name in ("grad", "shape", "dtype", "device", "ndim", "is_sparse", "requires_grad")
)
_IMPURE_MODULES = frozenset({"time", "posix", "io", "_io", "select"})
_IMPURE_BUILTINS = (print, input, open, datetime.datetime.now)
_IMPURE_OWNERS = (random.Random, io.IOBase)
_ATTENTION_SETTINGS: tuple[Callable[[], bool], ...] = (
    torch.backends.cuda.flash_sdp_enabled,
    torch.backends.cuda.math_sdp_enabled,
)


def _settings() -> list[tuple[Callable[..., Any], tuple[Any, ...], Any]]:
    """PyTorch's modes: how to ask for each, and the answer."""
    device = current()
    queries: list[tuple[Any, ...]] = [
        (torch.is_grad_enabled,),
        (torch.is_inference_mode_enabled,),
        (torch.get_default_dtype,),
        (torch.is_anomaly_enabled,),
        (private.is_any_autocast_enabled,),
        *private.MODE_QUERIES,
    ]
    if private.is_any_autocast_enabled():
        for name in ("cpu", device.type) if device else ("cpu",):
            queries += [(torch.is_autocast_enabled, name), (torch.get_autocast_dtype, name)]
    return [(ask, tuple(args), ask(*args)) for ask, *args in queries]


def _is_impure(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    if type(owner) is types.ModuleType:
        return function in _IMPURE_BUILTINS or (
            owner.__name__ in _IMPURE_MODULES and function.__name__ != "fspath"
        )
    return issubclass(type(owner), _IMPURE_OWNERS) or (type(owner) is type and function in _IMPURE_BUILTINS)


class Summary(NamedTuple):
    """What is kept of a trace, to compare later ones with. It holds none of the call's tensors."""

    guards: Hashable  # two calls that agree in this must agree in the rest
    log: Log
    uses: list[float]
    outcome: Hashable
    lines: list[Source]  # by entry
    facts: dict[str, Hashable]
    pins: list[tuple[Source, Hashable]]
    constants: list[object]  # keeps the ids in the keys from being reused


class _Mode(TorchFunctionMode):
    def __init__(self, trace: "Trace") -> None:
        self._trace = trace

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        profile = sys.getprofile()
        sys.setprofile(None)
        try:
            return self._trace.see(function, args, kwargs or {}, sys._getframe(1))
        finally:
            sys.setprofile(profile)


class Trace:
    def __init__(self, codes: Codes, variable: set[str], facts: dict[str, Hashable]) -> None:
        self._codes = codes
        self._script = Script()
        self._host = Host(self._script, variable if codes.seen else None)
        self.integers, self.numbers = self._host.integers, self._host.numbers
        self.state = State(self._host, codes, variable, facts)
        self.has_new_code = False
        self.reason: Reason | None = None
        self.is_hopeless = False
        self._lines: list[Source] = []
        self._spent: set[Any] = set()
        self._with_gradient: set[int] = set()  # the tensors whose `.grad` the body has used, by id
        self._uses_attention = self._has_unseen_ops = False
        self._hidden_depth = 0  # of the ops that call back into Python, where the mode is set aside
        self._lowering: types.FrameType | None = None
        self._mode: Any = _Mode(self)  # None once it is left

    # Watching

    def _profile(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._lowering:
            if event == "return" and frame is self._lowering:
                self._lowering = None
        elif event == "call":
            self._enter(frame)
        elif event == "c_call" and _is_impure(argument) and not self._is_plumbing(frame):
            self._host.refuse(f"it calls {argument.__qualname__}, which a replay would leave out")

    @staticmethod
    def _is_plumbing(frame: types.FrameType | None) -> bool:
        """Whether an import, a warning or Wick has made the call."""
        while frame and is_library(file := frame.f_code.co_filename):
            if is_ours(frame.f_code) or "importlib" in file or file.endswith("warnings.py"):
                return True
            frame = frame.f_back
        return False

    def _enter(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if code is lowered_calls.lower_call.__code__ or code.co_name == "_find_and_load":
            self._lowering = frame
        elif code is module.manual_seed.__code__:
            self._host.refuse("it seeds the generator")
        elif private.enters_compiled_code(code):
            self._host.refuse("it calls a function of torch.compile's")
            self.is_hopeless = True
            self._leave_mode()
            sys.setprofile(None)
        elif code.co_name == "checkpoint" and code.co_filename.endswith(_CHECKPOINTING):
            self._host.refuse("it uses checkpointing, which would save no memory within one program")
        elif id(code) not in self._codes.seen:
            self.has_new_code |= self._codes.add(code, frame.f_globals)
        self._has_unseen_ops |= self._hidden_depth > 0 and not is_library(code.co_filename)

    def _leave_mode(self) -> None:
        if self._mode and private.function_modes()[-1:] == [self._mode]:
            self._mode.__exit__(None, None, None)
            self._mode = None

    def see(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: types.FrameType
    ) -> Any:
        if not self._host.is_listening() or is_ours(caller.f_code):
            return function(*replace(args, plain), **(kwargs and replace(kwargs, plain)))
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__") and getattr(function.__self__, "__name__", "") in ("grad", "_grad"):
            self._with_gradient.add(id(args[0]))
        elif name in _ADDRESSES and not is_library(caller.f_code.co_filename):
            self._host.refuse(f"it calls {name}, whose answer a replay cannot check")
        elif (opaque := self.state.opaque_tensors) and not opaque.isdisjoint(
            map(id, flatten((args, kwargs)))
        ):
            self._host.refuse("it uses a subclass, a tensor with a lazy sign, or an earlier sparse gradient")
        if (
            name == "__get__"
            and not self._host.symbol_for(args[0])
            and function.__self__ in _PLAIN_ATTRIBUTES
        ):
            return function(*args)
        self._uses_attention |= "attention" in name
        if function in _BACKWARD:
            self._note_backward(args[0], kwargs)
        code = getattr(function, "__code__", None)
        calls_back = (
            function in _BACKWARD or (code and not is_library(code.co_filename)) or private.is_op(function)
        )
        try:
            return self._host.handle(self._watched(function) if calls_back else function, args, kwargs)
        finally:
            self._note_lines(caller)

    def _watched(self, function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._hidden_depth += 1
            sys.setprofile(self._profile)
            try:
                return function(*args, **kwargs)
            finally:
                sys.setprofile(None)
                self._hidden_depth -= 1

        return call

    def _note_lines(self, frame: types.FrameType | None) -> None:
        tape = self._host.tape
        if len(tape) > len(self._lines):
            self._lines += [line_of(frame)] * (len(tape) - len(self._lines))
        if not self._host.problem and (problem := tape.problem()):
            self._host.problem = line_of(frame), problem

    def _note_backward(self, roots: Any, kwargs: dict[str, Any]) -> None:
        graph = graph_of(
            [getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in flatten([roots])]
        )
        if not graph.isdisjoint(given.grad_fn for given in self.state.tensors):
            self._host.refuse("backward goes on into ops from before the call")
        keeps = kwargs.get("retain_graph")
        if not (kwargs.get("create_graph") if keeps is None else keeps):
            self._spent |= {node for node in graph if node.next_functions}

    def _observe(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._mode
        profiler = sys.getprofile()
        self._host.tape = _native.Tape([symbol.value for symbol in self._registers])
        try:
            self._mode.__enter__()
            self._host.thread = threading.get_ident()
            sys.setprofile(self._profile)
            return function(*args, **kwargs)
        finally:
            sys.setprofile(None)
            self._host.thread = None
            self._host.tape.stop()
            self._leave_mode()
            # cProfile's hook is no function.
            sys.setprofile(profiler) if profiler is None or callable(profiler) else profiler.enable()

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Gives the body's result. Afterwards there is a `summary`, or else a `reason`."""
        state, self._settings = self.state, _settings()
        modes = private.function_modes()
        substituted = state.walk(function, args, kwargs, modes)
        self._registers = [*state.roots, *(given.symbol for given in state.tensors)]
        self._layout = layout_of([symbol.value for symbol in self._registers])
        changes = []
        try:
            state.substitute()
            result = self._observe(function, substituted, kwargs)
        except BaseException as error:
            error.args = state.settle(error.args)
            raise
        finally:
            try:
                changes = state.changes()
                if "result" in locals():
                    self._conclude(result, changes)
            finally:
                state.restore(changes)
        return state.settle(result)

    def close(self) -> None:
        host = self._host
        host.close()
        vars(self).clear()
        self._host = host  # for a mode that the body has left under one of its own

    # Concluding

    def _conclude(self, result: object, changes: list[Any]) -> None:
        state, host = self.state, self._host
        self._note_lines(None)
        if self._has_unseen_ops:
            host.pin_given()
        state.check()
        state.learn_counters(changes)
        self.log = Log.of(host.tape)
        if host.problem:
            self.reason = Reason(*host.problem)
        elif state.problem:
            self.reason = Reason(self._codes.line_naming(state.problem[0]), state.problem[1])
        elif not self.has_new_code:
            try:
                self._write_script(result, changes)
            except (Refusal, RecursionError) as refusal:
                self.reason = Reason(self._lines[-1] if self._lines else None, str(refusal))

    def _guard_settings(self, words: list[int]) -> None:
        if _settings() != self._settings:
            raise Refusal("it leaves one of PyTorch's modes changed")
        asked = self._settings + [(ask, (), ask()) for ask in _ATTENTION_SETTINGS * self._uses_attention]
        for ask, args, answer in asked:
            symbol = self._script.call(words, answer, ask, *map(self._script.constant, args))
            words += (Word.MATCH, symbol, Word.EQUAL, self._script.constant(answer))

    def _write_script(self, result: object, changes: list[Any]) -> None:
        state, host, script = self.state, self._host, self._script
        host.check()
        self._guards = state.words
        self._guard_settings(self._guards)
        for given in state.tensors:
            if (
                given.grad is None
                and not given.requires_grad
                and id(given.symbol.value) in self._with_gradient
            ):
                self._guards += (
                    Word.MATCH,
                    given.symbol,
                    Word.ATTRIBUTE,
                    script.constant("grad"),
                    Word.IS,
                    script.constant(None),
                )
        outcome = self._outcome = Outcome(state, host, self._registers, self._spent)
        early, late = host.statements(outcome.copy_of)
        self._guards += early
        self.log = self.log.without(outcome.copies.keys(), host.uploads.keys())
        for entry, contents in self.log.reads.items():
            if contents is None:
                self.reason = Reason(
                    self._lines[entry], "a large tensor is read, and its values may decide what follows"
                )
                return
        guards = (
            tuple(map(int, self._guards)),
            tuple(script.keys),
            tuple(self.log.reads.values()),
            self._layout,
        )
        outcome.words += late
        outcome.finish(result, changes)
        self._plain_results = plain_results(result)
        made = (
            tuple(int(word) for statement in outcome.new_tensors for word in statement),
            tuple(map(int, outcome.words)),
            tuple(script.keys),
            tuple(outcome.results),
        )
        uses = [use.symbol.value for use in host.uses]
        self.summary = Summary(
            guards, self.log, uses, made, self._lines, state.facts, host.pins, script.constants
        )

    # Recording

    def _bind_numbers(self, earlier: Summary) -> tuple[dict[int, list[Symbol]], Reason | None]:
        """For each number on the tape that differs between the traces, the uses that differed likewise."""
        by_values: dict[Hashable, list[Symbol]] = {}
        for value, use in zip(earlier.uses, self._host.uses, strict=True):
            by_values.setdefault((float(value), float(use.symbol.value)), []).append(use.symbol)
        bound = {}
        for index, (old, new) in enumerate(zip(earlier.log.numbers, self.log.numbers, strict=True)):
            if old.bits != new.bits or bits_of(old.unrounded) != bits_of(new.unrounded):
                if (old.unrounded, new.unrounded) not in by_values:
                    return {}, Reason(
                        self._lines[new.entry], f"a number was {old.unrounded!r} and then {new.unrounded!r}"
                    )
                bound[index] = by_values[old.unrounded, new.unrounded]
        return bound, None

    def disagreement(self, earlier: Summary) -> Reason | None:
        if difference := earlier.log.difference(self.log):
            entry, cause = difference
            lines = self._lines if entry < len(self._lines) else earlier.lines
            return Reason(lines[min(entry, len(lines) - 1)] if lines else None, cause)
        if reason := self._bind_numbers(earlier)[1]:
            return reason
        if earlier.outcome != self.summary.outcome:
            return Reason(None, "its results, or what it leaves in Python's objects, differ")
        return None

    def record(self, earlier: Summary) -> tuple[Any, ...]:
        """For two traces that agree."""
        host, outcome, words = self._host, self._outcome, self._guards
        bound, _ = self._bind_numbers(earlier)
        variables: dict[int, int] = {}
        slots: dict[tuple[Any, ...], int] = {}
        for index, (symbol, *_) in bound.items():
            number = self.log.numbers[index]
            key = symbol, number.dtype, bits_of(number.low), bits_of(number.high)
            if key not in slots:
                slots[key] = len(slots)
                words += (Word.NUMBER, slots[key], *key)
            variables[index] = slots[key]
        twins = {twin: symbols[0] for symbols in bound.values() for twin in symbols}
        for symbol, _ in host.uses:
            if twins.get(symbol) is not symbol:
                words += (
                    Word.MATCH,
                    symbol,
                    Word.EQUAL,
                    twins.get(symbol) or self._script.constant(symbol.value),
                )
        words += (
            Word.MATCHED,
            *(word for each in outcome.new_tensors for word in each),
            Word.RUN,
            *outcome.words,
        )

        wired: Sequence[dict[int, Symbol]] = host.uploads, outcome.results, outcome.copies
        known = [*self._registers, *(symbol for each in wired for symbol in each.values())]
        registers: dict[int, int] = {symbol: index for index, symbol in enumerate(known)}
        sources, results, copies = (
            {key: registers[symbol] for key, symbol in each.items()} for each in wired
        )
        plan = host.tape.plan(sources, results, copies, variables)
        expectation = Expectation(
            self.log,
            variables,
            self._lines,
            self._layout,
            self._plain_results,
            frozenset(copies),
            frozenset(sources),
        )
        return *self._script.finish(words, registers, plan, len(slots)), expectation
