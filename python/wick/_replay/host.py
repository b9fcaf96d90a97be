"""What a body computes on the host from numbers and CPU tensors that change, as a script's statements."""

import ctypes
import functools
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wick import _native
from wick._device.identity import is_device
from wick._replay.codes import line_of
from wick._replay.numbers import Number, flatten, owner_of, pinned, plain, replace, symbol_of
from wick._replay.objects import is_atom, key_of
from wick._replay.script import Refusal, Script, Symbol, Word
from wick._reports.sources import Source
from wick._torch_private import version_if_any

MOST_COMPARED_BYTES = 1 << 20

# PyTorch hands these functions' numbers to the device as they are, and decides nothing by them. The names
# lack their underscores, and "_foreach_".
_TAKE_DATA = frozenset(
    """
    add radd iadd sub rsub isub subtract mul rmul imul multiply div rdiv idiv truediv rtruediv itruediv
    true_divide divide pow rpow ipow addcmul addcdiv lerp clamp clamp_min clamp_max clip maximum minimum lt le
    gt ge eq ne where masked_fill fill full full_like new_full scalar_tensor fused_adam fused_adamw fused_sgd
    fused_adagrad
    """.split()  # noqa: SIM905
)
# A tensor's pattern settles what these give.
_DESCRIBE = frozenset("get dim size numel len stride is_contiguous is_complex is_floating_point hash".split())  # noqa: SIM905
_COUNT = frozenset({"add_", "__iadd__", "_foreach_add_"})


class Use(NamedTuple):
    """A number that the body has given to an op on the device."""

    symbol: Symbol
    source: Source


class _Slot(NamedTuple):
    place: int


class _Invocation:
    """A call with keywords or nested arguments."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._function, self._template = function, (args, kwargs)

    def __call__(self, *operands: Any) -> Any:
        args, kwargs = replace(
            self._template, lambda leaf: operands[leaf.place] if type(leaf) is _Slot else leaf
        )
        return self._function(*args, **kwargs)


def bytes_of(tensor: Tensor) -> bytes:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


def _is_on_device(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and not leaf.is_cpu and is_device(leaf.device)


def _is_on_cpu(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_cpu


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@functools.cache
def _without_result(function: Callable[..., Any]) -> Callable[..., None]:
    def call(*args: Any, **kwargs: Any) -> None:
        function(*args, **kwargs)

    return call


def _name_of(function: object) -> str:
    return getattr(function, "__name__", "")


class Host:
    def __init__(self, script: Script, variable: set[str] | None) -> None:
        """`variable` names the integers that are data. Without it, all reads give plain numbers."""
        self.script, self._variable = script, variable
        self.integers: dict[str, int] = {}  # that the body has found or read, by path
        self.numbers: list[weakref.ref[Number]] = []
        self.tape: _native.Tape
        self.thread: int | None = None  # while the body runs
        self.tensors: dict[int, Symbol] = {}  # the CPU's, by id
        self.given: list[Symbol] = []  # those of them that were there before the call
        self.uses: list[Use] = []
        self.pins: list[tuple[Source, Hashable]] = []
        self.uploads: dict[int, Symbol] = {}  # by the tape's region
        self.reads: dict[
            int, tuple[Symbol, Tensor]
        ] = {}  # by the tape's entry: the result, and one like its source
        self.guarded_reads: set[int] = set()
        self.problem: tuple[Source, str] | None = None
        self._statements: list[tuple[Symbol | None, list[int]]] = []
        self._known: dict[Hashable, Any] = {}
        self._additions: dict[int, int] = {}  # of 1, to a given tensor
        self._copies: dict[int, Symbol] = {}  # take the writes to a given tensor until the plan has run
        self._contents: dict[int, bytes] = {}
        self._generator_state = bytes_of(torch.default_generator.get_state())

    def add_given(self, symbol: Symbol) -> None:
        self.tensors[id(symbol.value)] = symbol
        self.given.append(symbol)

    def close(self) -> None:
        """Lets go of the call's tensors and numbers now; a number refers to its host."""
        vars(self).clear()
        self.thread = None

    def is_listening(self) -> bool:
        return self.thread == threading.get_ident()

    def refuse(self, cause: str) -> None:
        self.problem = self.problem or (line_of(sys._getframe()), cause)

    def _call(self, value: object, callee: object, *operands: int, key: Hashable = None) -> Symbol:
        words: list[int] = []
        result = self.script.call(words, value, callee, *operands, key=key)
        result.reads = frozenset().union(*(each.reads for each in operands if type(each) is Symbol))
        self._statements.append((result, words))
        return result

    def _match(self, symbol: Symbol, *pattern: int) -> None:
        self.guarded_reads |= symbol.reads
        self._statements.append((None, [Word.MATCH, symbol, *pattern]))

    # Numbers

    def symbol_for(self, leaf: object) -> Symbol | None:
        if type(leaf) is Number:
            return symbol_of(leaf) if owner_of(leaf) is self else None
        return self.tensors.get(id(leaf))

    def compute(self, function: Callable[..., Any], operands: tuple[Any, ...], pins: bool) -> Any:
        try:
            value = function(*map(plain, operands))
        except Exception:  # which the body may catch
            for operand in operands:
                pinned(operand)
            raise
        words = [self.symbol_for(each) or self.script.constant(plain(each)) for each in operands]
        key = (function, pins, *words)
        if key not in self._known:
            symbol = self._call(value, function, *words)
            is_number = isinstance(value, int | float) and not isinstance(value, bool) and not pins
            self._known[key] = Number(self, symbol) if is_number else value
            if not is_number:
                self.pin(symbol)
        return self._known[key]

    def pin(self, symbol: Symbol) -> None:
        """Makes the symbol's present value a guard."""
        value = symbol.value
        fetch: tuple[int, ...] = ()
        if isinstance(value, Tensor):
            if value.nbytes > MOST_COMPARED_BYTES:
                self.refuse("a large CPU tensor is used in a way that a replay cannot follow")
                return
            value, fetch = bytes_of(value), (Word.APPLY, self.script.constant(bytes_of))
            self._contents[symbol] = value
            symbol = self._current(symbol)
        self.pins.append((line_of(sys._getframe()), key_of(value)))
        self._match(symbol, *fetch, Word.EQUAL, self.script.constant(value))

    def _item(self, symbol: Symbol) -> Any:
        """Equal step counts become one number, so that what follows from them is computed once."""
        value = symbol.value.item()
        if not self._is_count(symbol):
            item = self._call(value, Tensor.item, self._current(symbol))
        elif key_of(value) in self._known:
            item = self._known[key_of(value)]
            self._match(symbol, Word.COUNT, self._additions.get(symbol, 0), Word.EQUAL, item)
        else:
            item = self._known[key_of(value)] = self.script.symbol(value)
            self._match(symbol, Word.COUNT, self._additions.get(symbol, 0), self.script.keep(item), Word.ANY)
        return item

    # CPU tensors

    def _is_given(self, symbol: Symbol) -> bool:
        return bool(self.given) and symbol <= self.given[-1]

    def _is_count(self, symbol: Symbol) -> bool:
        tensor = symbol.value
        is_real = tensor.dtype in (torch.float32, torch.float64) and not tensor.is_neg()
        return self._is_given(symbol) and symbol not in self._copies and not tensor.dim() and is_real

    def _current(self, symbol: Symbol, will_change: bool = False) -> Symbol:
        """What has the value that the body sees now."""
        if (
            self._is_given(symbol)
            and symbol not in self._copies
            and (will_change or symbol in self._additions)
        ):
            copy = self._copies[symbol] = self._call(symbol.value, Tensor.clone, symbol)
            self._statements.append(
                (None, [Word.ADVANCE, copy, self._additions.pop(symbol)] if symbol in self._additions else [])
            )
        return self._copies.get(symbol, symbol)

    def _counts(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Notes the call if it adds 1 to step counts."""
        if name not in _COUNT or len(args) != 2 or kwargs.keys() - {"alpha"}:
            return False
        symbols = [self.tensors.get(id(leaf)) for leaf in flatten(args[:1])]
        factors = args[1], kwargs.get("alpha", 1)
        if not all(symbol and self._is_count(symbol) for symbol in symbols) or any(
            map(self.symbol_for, factors)
        ):
            return False
        if not all(
            (is_atom(each) or (_is_on_cpu(each) and not each.dim())) and each == 1 for each in factors
        ):
            return False
        for symbol in filter(None, symbols):
            self._additions[symbol] = self._additions.get(symbol, 0) + 1
            self._contents.pop(symbol, None)
        return True

    def _operand(self, leaf: Any) -> int:
        if symbol := self.symbol_for(leaf):
            self.guarded_reads |= symbol.reads  # the op's result has to be checked before the plan runs
            return self._current(symbol)
        if not isinstance(leaf, Tensor):
            return self.script.constant(plain(leaf))
        return self._call(leaf, Tensor.clone, self.constant_tensor(leaf))

    def constant_tensor(self, tensor: Tensor) -> int:
        return self.script.constant(
            tensor.clone(), (tensor.dtype, tensor.shape, tensor.stride(), bytes_of(tensor))
        )

    def _invoke(self, function: Callable[..., Any], args: Any, kwargs: Any, result: object) -> Symbol:
        if not kwargs and not any(type(each) in (tuple, list, dict) for each in args):
            return self._call(result, function, *map(self._operand, args))
        operands: list[int] = []

        def slot_for(leaf: Any) -> _Slot:
            operands.append(self._operand(leaf))
            return _Slot(len(operands) - 1)

        template = replace((args, kwargs), slot_for)
        return self._call(
            result, _Invocation(function, *template), *operands, key=(key_of(function), repr(template))
        )

    def _adopt(self, symbol: Symbol) -> None:
        """A tensor that a replay makes again, and that must then have the same geometry."""
        words = _native.replay_describe(symbol.value)
        if words is None or symbol.value.requires_grad or type(symbol.value) is not Tensor:
            self.refuse("a CPU tensor has a gradient, or is of a kind that a replay cannot follow")
            return
        self._match(symbol, Word.TENSOR, self.script.symbol(None), *words)
        if symbol.value.is_cpu:
            self.tensors[id(symbol.value)] = symbol

    def _note_cpu_op(
        self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any, written: list[Tensor]
    ) -> None:
        for tensor in written:
            self._current(self.tensors[id(tensor)], will_change=True)
        symbol = self._invoke(function, args, kwargs, result)
        if _is_on_cpu(result):
            if id(result) not in self.tensors:
                self._adopt(symbol)
            elif not written:
                self._match(symbol, Word.IS, self._current(self.tensors[id(result)]))
        elif is_atom(result):
            self.pin(symbol)
        else:
            self._match(symbol, Word.ITEMS, len(result), *[Word.ANY] * len(result))
            for index, item in enumerate(result):
                self._adopt(self._call(item, operator.getitem, symbol, self.script.constant(index)))

    def _has_drawn(self) -> bool:
        """A replay draws the CPU's random numbers before its guards have held, so it can put them back."""
        state = bytes_of(torch.default_generator.get_state())
        if state == self._generator_state:
            return False
        self._generator_state = state
        if "generator" not in self._known:
            saved = self._known["generator"] = self._call(None, torch.get_rng_state)
            self._statements.append((None, [Word.UNDO, self.script.constant(torch.set_rng_state), saved]))
        return True

    # Torch functions

    def handle(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves = flatten((args, kwargs))
        symbols = [symbol for leaf in leaves if (symbol := self.symbol_for(leaf))]
        name = _name_of(function)
        if symbols and name in ("__getitem__", "copy_") and _is_on_device(args[0]):
            args = replace(args, lambda leaf: self._uploaded(leaf, args[0].device))
            leaves = flatten((args, kwargs))
            symbols = [symbol for leaf in leaves if (symbol := self.symbol_for(leaf))]
        if symbols:
            return self._handle_symbolic(function, args, kwargs, leaves, symbols)
        is_on_device = any(map(_is_on_device, leaves))
        if is_on_device and name in ("item", "cpu", "to"):
            return self._read(function, args, kwargs)
        if any(type(leaf) is Number for leaf in leaves):  # of an earlier trace
            args, kwargs = replace((args, kwargs), plain)
        result = function(*args, **kwargs)
        if not is_on_device and _is_on_cpu(result) and self._has_drawn():
            self._note_draw(function, args, kwargs, result)
        return result

    def _note_draw(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Tensor) -> None:
        if args and result is args[0] and result.untyped_storage().nbytes() != result.nbytes:
            self.refuse("part of a CPU tensor is filled with random numbers")
        self._adopt(self._invoke(function, args, kwargs, result))

    def _uploaded(self, leaf: Any, device: torch.device) -> Any:
        """The device would upload it where this cannot see."""
        return self.handle(Tensor.to, (leaf, device), {}) if id(leaf) in self.tensors and leaf.dim() else leaf

    def _read(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A value that the body only passes on need not be a guard."""
        source, entry = args[0], len(self.tape)
        result = function(*args, **kwargs)
        if self._variable is None:
            return result
        if type(result) is int:
            self.integers[f"read {entry}"] = result
        is_number = type(result) is float or (type(result) is int and f"read {entry}" in self._variable)
        is_copy = (
            _is_on_cpu(result)
            and not result.requires_grad
            and _is_on_device(source)
            and source.is_contiguous()
        )
        if (
            len(self.tape) != entry + 1
            or source.is_neg()
            or not (
                is_number or (is_copy and result.dtype == source.dtype and result.stride() == source.stride())
            )
        ):
            return result
        symbol = self.script.symbol(result)
        symbol.reads = frozenset({entry})
        self.reads[entry] = (
            symbol,
            torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device="meta"),
        )
        self._statements.append((symbol, []))
        if is_number:
            return Number(self, symbol)
        self.tensors[id(result)] = symbol
        self._known[symbol] = result.clone() if result.nbytes <= MOST_COMPARED_BYTES else None
        return result

    def _handle_symbolic(
        self, function: Callable[..., Any], args: Any, kwargs: Any, leaves: list[Any], symbols: list[Symbol]
    ) -> Any:
        name = _name_of(function)
        plain_args, plain_kwargs = replace((args, kwargs), plain)
        if name == "item" and args[0].is_floating_point() and args[0].numel() == 1:
            return Number(self, self._item(symbols[0]))
        if self._counts(name, args, kwargs):
            return function(*plain_args, **plain_kwargs)
        tensors = [leaf for leaf in leaves if _is_on_cpu(leaf)]
        versions, entry = [*map(version_if_any, tensors)], len(self.tape)
        try:
            result = function(*plain_args, **plain_kwargs)
        except Exception:
            self.refuse("an op fails")
            raise
        if name.strip("_") in _DESCRIBE and not isinstance(result, Tensor):
            return result
        is_in_place = (
            (name.endswith("_") and not name.endswith("__"))
            or name.startswith(("__i", "__set"))
            or "out" in kwargs
        )
        written = [
            tensor
            for tensor, old in zip(tensors, versions, strict=True)
            if (is_in_place if old is None else version_if_any(tensor) != old)
        ]
        is_on_device = any(map(_is_on_device, leaves))
        if (
            written
            and name.startswith("_foreach_")
            and is_in_place
            and not is_on_device
            and self._may_write(written)
        ):
            self._note_cpu_op(_without_result(function), args, kwargs, None, written)
            return result
        is_plain = is_atom(result) or all(map(_is_on_cpu, result if isinstance(result, tuple) else [result]))
        if name == "__set__" or (written and (is_on_device or not self._may_write(written))):
            self.refuse("a CPU tensor is changed in a way that a replay cannot follow")
        elif is_plain and not is_on_device and entry == len(self.tape) and name != "data_ptr":
            self._has_drawn()
            self._note_cpu_op(function, args, kwargs, result, written)
        elif (
            name in ("to", "tensor", "as_tensor")
            and not is_on_device
            and len(self.tape) == entry + 1
            and (place := self.tape.locate(result))
        ):
            self.uploads[place[0]] = self._invoke(function, args, kwargs, result)
            self._adopt_upload(place[0])
        else:
            for symbol in symbols:
                self._give_to_device(symbol, name)
        return result

    def _may_write(self, written: list[Tensor]) -> bool:
        """Not to memory that a given tensor shares with another, as the replay writes to a copy."""
        for tensor in written:
            symbol = self.tensors.get(id(tensor))
            if symbol is None:
                return False
            self._contents.pop(symbol, None)
            sharing = [each for each in self.tensors.values() if _memory_of(each.value) == _memory_of(tensor)]
            if len(sharing) > 1 and any(map(self._is_given, sharing)):
                return False
        return True

    def _adopt_upload(self, region: int) -> None:
        made = self.uploads[region]
        words = _native.replay_describe(made.value)
        if words is None or made.value.requires_grad:
            self.refuse("a tensor that needs a gradient is moved to the device")
            return
        self.uploads[region] = self.script.symbol(None)
        self._match(made, Word.TENSOR, self.uploads[region], *words)
        made.value = None  # autograd asks who holds a tensor

    def _give_to_device(self, symbol: Symbol, name: str) -> None:
        value = symbol.value
        takes_data = name.removeprefix("_foreach_").strip("_") in _TAKE_DATA
        if not takes_data or (
            isinstance(value, Tensor) and (value.dim() or value.requires_grad or value.is_complex())
        ):
            self.pin(symbol)
            return
        symbol = self._item(symbol) if isinstance(value, Tensor) else symbol
        if ("use", symbol) not in self._known:
            self._known["use", symbol] = True
            self._match(symbol, Word.TYPE, self.script.constant(type(symbol.value)), Word.ANY)
            self.uses.append(Use(symbol, line_of(sys._getframe())))

    # The end of the call

    def pin_given(self) -> None:
        """For a body of which some ops went unseen."""
        for symbol in self.given:
            if symbol not in self._additions and symbol not in self._copies:
                self.pin(symbol)

    def check(self) -> None:
        if bytes_of(torch.default_generator.get_state()) != self._generator_state:
            raise Refusal("the CPU's generator is seeded or drawn from where a replay cannot follow")
        changed = {*self._additions, *self._copies}
        memories = [_memory_of(each.value) for each in self.tensors.values() if each.value.numel()]
        for symbol in self.given:
            if symbol in changed and memories.count(_memory_of(symbol.value)) > 1:
                raise Refusal("a CPU tensor that shares its memory is changed")
        for symbol in self.tensors.values():
            if symbol in self._contents and bytes_of(symbol.value) != self._contents[symbol]:
                raise Refusal("a CPU tensor is changed in a way that a replay cannot follow")

    def is_changed(self, symbol: Symbol) -> bool:
        return symbol in self._additions or symbol in self._copies

    def statements(self, copy_of: Callable[[int, Tensor], Symbol]) -> tuple[list[int], list[int]]:
        """Those to run before the plan, and after it. `copy_of` gives the tensor that is to get a read."""
        early: list[int] = []
        late: list[int] = []
        callee: object
        operand: int
        for symbol, words in self._statements:
            is_late = symbol is not None and not symbol.reads <= self.guarded_reads
            if symbol is not None and not words:
                (entry,) = symbol.reads
                is_number = not isinstance(symbol.value, Tensor)
                if is_late:
                    callee, operand = (
                        Tensor.item if is_number else Tensor.cpu,
                        copy_of(entry, self.reads[entry][1]),
                    )
                elif is_number:
                    callee, operand = type(symbol.value), self.script.constant(symbol.value)
                elif self._known[symbol] is not None:
                    callee, operand = Tensor.clone, self.constant_tensor(self._known[symbol])
                else:
                    raise Refusal("a large tensor is read and then used on the CPU")
                words = [Word.CALL, symbol, self.script.constant(callee), 1, operand]
            (late if is_late else early).extend(words)
        for given in self.given:
            if given in self._additions:
                late += (Word.ADVANCE, given, self._additions[given])
            elif given in self._copies:
                self.script.call(late, None, Tensor.copy_, given, self._copies[given])
        return early, late
