"""Sizes that change between calls. A rule computes with them as with numbers, and so writes a tape that C
replays for other sizes (src/function/symbolic.def).

A symbol has the value of the call being lowered. Arithmetic gives symbols. A comparison gives that call's
answer, and leaves a guard. Whatever else needs a plain number, such as `range`, a hash or a call into
PyTorch, pins the symbol with a guard on its value. So a rule that knows nothing of symbols is still right; it
only runs again more often. That is why a symbol is no subclass of int, whose value could leak unseen.
"""

from __future__ import annotations

import ctypes
import math
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from wick import _native

_INSTRUCTIONS = {name: number for number, name in enumerate(_native.INSTRUCTIONS)}


def word_of(number: float) -> int:
    """An integer itself, and the bits of a float."""
    return int(struct.unpack("q", struct.pack("d", number))[0] if isinstance(number, float) else number)


def _fits(number: float) -> bool:
    return isinstance(number, float) or -(2**63) <= number < 2**63


class Increased(NamedTuple):
    """An attribute whose base stays in the graph, where a loader can renumber it."""

    base: int
    amount: Symbol


class SymbolicGraph:
    """A `_native.Graph` whose attributes may be symbols, and whose shapes are."""

    def __init__(self) -> None:
        self.example = _native.Graph()
        self.tape: list[int] = []
        self._symbols: dict[tuple[Any, ...], Symbol] = {}
        self._registers: dict[tuple[Any, ...], int] = {}

    def emit(self, instruction: str, a: int = 0, b: int = 0, c: int = 0) -> int:
        """Gives the instruction's register."""
        self.tape += (_INSTRUCTIONS[instruction], a, b, c)
        return len(self.tape) // 4 - 1

    def once(self, *instruction: Any) -> int:
        if instruction not in self._registers:
            self._registers[instruction] = self.emit(*instruction)
        return self._registers[instruction]

    def symbol(self, value: float, *instruction: Any) -> Any:
        """What the instruction gives, which for this call is `value`."""
        if instruction not in self._symbols:
            self._symbols[instruction] = Symbol(self, self.emit(*instruction), value)
        return plain(self._symbols[instruction])

    def register(self, number: Any) -> int:
        number = plain(number)
        return number.register if isinstance(number, Symbol) else self.once("constant", word_of(number))

    def add(self, op: int, operands: Sequence[int], attributes: Sequence[Any]) -> int:
        words = [each.base if isinstance(each, Increased) else word_of(hint(each)) for each in attributes]
        node = self.example.add(op, operands, words)
        for index, attribute in enumerate(map(plain, attributes)):
            if isinstance(attribute, Symbol):
                self.emit("set", node, index, attribute.register)
            elif isinstance(attribute, Increased):
                self.emit("increase", node, index, self.register(attribute.amount))
        return node

    def dtype(self, node: int) -> int:
        return self.example.dtype(node)

    def inline(self, fragment: _native.Graph, inputs: Sequence[int]) -> tuple[int, ...]:
        """For inputs whose sizes are all known."""
        return self.example.inline(fragment, inputs)

    def shape(self, node: int) -> tuple[int, ...]:
        return tuple(
            self.symbol(size, "size", node, axis) for axis, size in enumerate(self.example.shape(node))
        )


Graph = _native.Graph | SymbolicGraph


def _reverse(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: method(other, self)


def _arithmetic(instruction: str, function: Callable[[Any, Any], Any], unit: int | None = None) -> Any:
    """An operator of Symbol. An integer `unit` on the right changes nothing."""

    def apply(first: Any, second: Any) -> Any:
        if not (isinstance(first, Symbol | int | float) and isinstance(second, Symbol | int | float)):
            return NotImplemented
        first, second = plain(first), plain(second)
        if type(first) is int and instruction in ("add", "mul", "eq"):
            first, second = second, first
        if type(second) is int and second == unit and type(hint(first)) is int:
            return first
        if not (isinstance(first, Symbol) or isinstance(second, Symbol)):
            return function(first, second)
        graph = (first if isinstance(first, Symbol) else second).graph
        value = function(hint(first), hint(second))
        is_real = function is operator.truediv or float in (type(hint(first)), type(hint(second)))
        on_reals = function is not operator.floordiv and instruction not in ("mod", "min", "max")
        if not _fits(value) or (is_real and not on_reals):
            return function(pinned(first), pinned(second))
        if is_real or not (_fits(hint(first)) and _fits(hint(second))):
            if not (is_real or isinstance(value, bool)):
                return function(pinned(first), pinned(second))
            first, second, is_real = real(first), real(second), True
        return graph.symbol(value, instruction, graph.register(first), graph.register(second), is_real)

    return apply


def _comparison(instruction: str, function: Callable[[Any, Any], Any]) -> Any:
    compare = _arithmetic(instruction, function)
    return lambda first, second: pinned(compare(first, second))


def _pinning(function: Any) -> Any:
    def apply(*operands: Any) -> Any:
        is_numeric = all(isinstance(each, Symbol | int | float) for each in operands)
        return function(*map(pinned, operands)) if is_numeric else NotImplemented

    return apply


def _power(base: Any, exponent: Any) -> Any:
    if not (isinstance(base, Symbol | int | float) and isinstance(exponent, Symbol | int | float)):
        return NotImplemented
    value = hint(base) ** hint(exponent)
    if isinstance(value, int) and 0 <= hint(exponent) < 64:
        return math.prod([base] * pinned(exponent))
    is_real = isinstance(value, float) and float in (type(hint(base)), type(hint(exponent)))
    if not (is_real and math.isfinite(value) and is_symbolic([base, exponent])):
        return pinned(base) ** pinned(exponent)
    graph = next(each.graph for each in (base, exponent) if isinstance(each, Symbol))
    return graph.symbol(value, "pow", graph.register(real(base)), graph.register(real(exponent)))


class Symbol:
    __slots__ = ("graph", "is_pinned", "register", "value")

    def __init__(self, graph: SymbolicGraph, register: int, value: float) -> None:
        self.graph, self.register, self.value, self.is_pinned = graph, register, value, False

    __add__, __sub__ = _arithmetic("add", operator.add, 0), _arithmetic("sub", operator.sub, 0)
    __mul__, __mod__ = _arithmetic("mul", operator.mul, 1), _arithmetic("mod", operator.mod)
    __floordiv__, __truediv__ = _arithmetic("div", operator.floordiv), _arithmetic("div", operator.truediv)
    __radd__, __rsub__, __rmul__, __rmod__ = map(_reverse, (__add__, __sub__, __mul__, __mod__))
    __rfloordiv__, __rtruediv__ = map(_reverse, (__floordiv__, __truediv__))

    __lt__, __le__ = _comparison("lt", operator.lt), _comparison("le", operator.le)
    __gt__, __ge__ = map(_reverse, (__lt__, __le__))
    __eq__ = _comparison("eq", operator.eq)

    __and__, __or__, __xor__, __lshift__, __rshift__, __divmod__ = map(
        _pinning, (operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift, divmod)
    )
    __pow__ = _power
    __rpow__, __rand__, __rlshift__, __rdivmod__ = map(_reverse, (__pow__, __and__, __lshift__, __divmod__))
    __index__, __int__, __float__, __hash__, __str__ = map(_pinning, (operator.index, int, float, hash, str))

    def __format__(self, specification: str) -> str:
        return format(pinned(self), specification)

    def __repr__(self) -> str:
        return f"Symbol({self.value})"

    def __getattr__(self, name: str) -> Any:
        """Such as `bit_length`."""
        getattr(self.value, name)
        return getattr(pinned(self), name)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return abs(pinned(self)) if isinstance(self.value, float) else larger(self, -self)

    def __floor__(self) -> Any:
        if self.is_pinned or not (isinstance(self.value, float) and abs(self.value) < 2**63):
            return self if isinstance(self.value, int) else math.floor(pinned(self))
        return self.graph.symbol(math.floor(self.value), "floor", self.register)

    def __ceil__(self) -> Any:
        return -math.floor(-self)

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None or not (isinstance(self.value, float) and 0 <= self < 2.0**52):
            return round(pinned(self), digits)
        below = math.floor(self)
        return below + (below % 2 if self - below == 0.5 else int(self - below > 0.5))

    def __trunc__(self) -> Any:
        return math.floor(self) if self >= 0 else math.ceil(self)


# Unlike `min` and `max`, these leave no guard.
smaller, larger = _arithmetic("min", min), _arithmetic("max", max)


def plain(number: Any) -> Any:
    """A symbol that is pinned is as good as its value."""
    return number.value if type(number) is Symbol and number.is_pinned else number


def hint(number: Any) -> Any:
    """This call's value, for a use that leaves no mark on the graph."""
    return number.value if type(number) is Symbol else number


def hints(numbers: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(map(hint, numbers))


def pinned(number: Any) -> Any:
    """This call's value; the graph now serves no other."""
    if type(number) is Symbol and not number.is_pinned:
        number.graph.emit("guard", number.register, word_of(number.value))
        number.is_pinned = True
    return hint(number)


def is_symbolic(numbers: Iterable[Any]) -> bool:
    return any(type(number) is Symbol and not number.is_pinned for number in numbers)


def same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether to take a shortcut for equal numbers. It guards only a yes, so the long way must hold too."""
    return hints(first) == hints(second) and tuple(first) == tuple(second)


def real(number: Any, single: bool = False) -> Any:
    """As a float, rounded to float32 if `single`."""
    if is_symbolic([number]) and not isinstance(number.value, float):
        number = number.graph.symbol(float(number.value), "real", number.register)
    value = ctypes.c_float(hint(number)).value if single else float(hint(number))
    if not is_symbolic([number]):
        return value
    return number.graph.symbol(value, "single", number.register) if single else number


def root(number: Any) -> Any:
    """As `math.sqrt`."""
    value = math.sqrt(hint(number))
    if not (is_symbolic([number]) and math.isfinite(value)):
        return math.sqrt(pinned(number))
    return number.graph.symbol(value, "sqrt", real(number).register)
