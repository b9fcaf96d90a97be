"""Writing the scripts that `_native/replay/script.def` describes."""

import struct
from array import array
from collections.abc import Hashable, Iterable
from types import SimpleNamespace
from typing import Any

from wick import _native
from wick._replay.objects import key_of

Word = SimpleNamespace(**{name: code for code, name in enumerate(_native.SCRIPT_WORDS.split())})


class Refusal(Exception):
    """Why a call cannot be replayed."""


class Symbol(int):
    """A register, and the object that it stands for in the traced call."""

    value: Any
    reads: frozenset[int] = frozenset()  # the tape's entries that the value depends on


class _Keep(int):
    """Stands for KEEP if anything uses the symbol, and else for nothing."""


def bits_of(number: float) -> int:
    bits: int = struct.unpack("q", struct.pack("d", number))[0]
    return bits


class Script:
    def __init__(self) -> None:
        self.constants: list[object] = []
        self.keys: dict[Hashable, int] = {}
        self._symbol_count = 0

    def constant(self, value: object, key: Hashable = None) -> int:
        operand = self.keys.setdefault(key_of(value) if key is None else key, ~len(self.constants))
        if operand == ~len(self.constants):
            self.constants.append(value)
        return operand

    def symbol(self, value: object) -> Symbol:
        symbol = Symbol(self._symbol_count)
        symbol.value = value
        self._symbol_count += 1
        return symbol

    @staticmethod
    def keep(symbol: Symbol) -> int:
        return _Keep(symbol)

    def call(
        self, words: list[int], value: object, callee: object, *operands: int, key: Hashable = None
    ) -> Symbol:
        result = self.symbol(value)
        words += (Word.CALL, result, self.constant(callee, key), len(operands), *operands)
        return result

    def finish(
        self, words: list[int], registers: dict[int, int], plan: object, number_count: int
    ) -> tuple[Any, ...]:
        """The script and what it refers to. `registers` has those that the plan knows."""
        used: set[int] = {word for word in words if type(word) is Symbol}
        packed = array("q")
        for word in words:
            if type(word) is Symbol:
                packed.append(registers.setdefault(word, len(registers)))
            elif type(word) is not _Keep:
                packed.append(word)
            elif word in used:
                packed.extend((Word.KEEP, registers.setdefault(word, len(registers))))
        constants = (*self.constants, plan)
        return _native.replay_script(
            plan, packed.tobytes(), constants, len(registers), number_count
        ), constants


def first_difference(first: Iterable[object], second: Iterable[object]) -> int | None:
    """Of the items that both have."""
    return next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), None)
