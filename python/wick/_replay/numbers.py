"""Numbers that change from call to call.

A traced body gets a `Number` in place of each. That is no subclass of float, so nothing can take its value
without asking for it, and whatever asks makes the value a guard.
"""

import collections
import contextlib
import gc
import math
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from wick._replay.objects import is_atom, is_plain_class, slots_of
from wick._replay.script import Symbol

_MOST_NESTED_TUPLES = 3


class Owner(Protocol):
    numbers: list["weakref.ref[Number]"]

    def is_listening(self) -> bool: ...
    def compute(self, function: Callable[..., Any], operands: tuple[Any, ...], pins: bool) -> Any: ...
    def pin(self, symbol: Symbol) -> None: ...
    def handle(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class Number:
    __slots__ = ("__weakref__", "_owner", "_symbol")

    def __init__(self, owner: Owner, symbol: Symbol) -> None:
        self._owner, self._symbol = owner, symbol
        owner.numbers.append(weakref.ref(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._symbol.value)

    def __getattr__(self, name: str) -> Any:
        getattr(self._symbol.value, name)  # asking for what it lacks tells nothing
        return getattr(pinned(self), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For where the trace's mode is set aside, as in a backward pass; or once the trace has ended."""
        kwargs = kwargs or {}
        for leaf in flatten((args, kwargs)):
            if type(leaf) is Number and leaf._owner.is_listening():
                return leaf._owner.handle(function, args, kwargs)
        return function(*replace(args, plain), **replace(kwargs, plain))

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs:
            return apply(function, operands)
        return getattr(function, method)(*map(pinned, operands), **replace(kwargs, pinned))

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        import numpy

        return numpy.array(pinned(self), *args, **{**kwargs, "copy": True})


def symbol_of(number: Number) -> Symbol:
    return number._symbol


def owner_of(number: Number) -> Owner:
    return number._owner


def plain(value: Any) -> Any:
    return value._symbol.value if type(value) is Number else value


def pinned(value: Any) -> Any:
    if type(value) is Number and value._owner.is_listening():
        value._owner.pin(value._symbol)
    return plain(value)


def flatten(tree: Any) -> list[Any]:
    """The leaves of a torch function's arguments."""
    found = []
    for branch in tree.values() if type(tree) is dict else tree:
        if type(branch) in (tuple, list, dict):
            found += flatten(branch)
        else:
            found.append(branch)
    return found


def replace(tree: Any, function: Callable[[Any], Any]) -> Any:
    if type(tree) is dict:
        return {name: replace(branch, function) for name, branch in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)([replace(branch, function) for branch in tree])
    return function(tree)


def apply(function: Callable[..., Any], operands: tuple[Any, ...], pins: bool = False) -> Any:
    """Calls a function of numbers. With `pins`, the result is a guard."""
    owners = [each._owner for each in operands if type(each) is Number and each._owner.is_listening()]
    if owners and all(type(each) is Number or is_atom(each) for each in operands):
        return owners[0].compute(function, operands, pins)
    return function(*map(pinned, operands))


def _following(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: apply(function, operands)


# `math` would ask for a number's value, so these stand in for it and its functions among the globals.
_MATH = types.ModuleType("math")
vars(_MATH).update(vars(math))
MATH_STAND_INS: dict[int, Any] = {id(math): _MATH}
for _name in "sqrt exp expm1 log log2 log10 log1p pow sin cos tan tanh atan erf fabs".split():  # noqa: SIM905
    MATH_STAND_INS[id(getattr(math, _name))] = vars(_MATH)[_name] = _following(getattr(math, _name))


def _replace_in(holder: Any, new: dict[int, Any]) -> None:
    for part in holder, getattr(holder, "__dict__", None):
        if isinstance(part, dict | list | collections.deque):
            for key, item in [*(part.items() if isinstance(part, dict) else enumerate(part))]:
                if id(item) in new:
                    part[key] = new[id(item)]
    for name in ("cell_contents",) if type(holder) is types.CellType else slots_of(type(holder)):
        if id(item := getattr(holder, name, None)) in new:
            object.__setattr__(holder, name, new[id(item)])


def replace_strays(numbers: list["weakref.ref[Number]"]) -> None:
    """Those that outlive their trace were put where it did not look, as by code that ran for the first time.

    Finding them takes a search of the whole heap, and another for each tuple around them.
    """
    if any(reference() is not None for reference in numbers):
        gc.collect(1)  # most are in garbage
    strays: list[Any] = [number for reference in numbers if (number := reference()) is not None]
    new = {id(number): plain(number) for number in strays}
    for _ in range(_MOST_NESTED_TUPLES):
        if not strays:
            return
        holders = [holder for holder in gc.get_referrers(*strays) if holder is not strays]
        for holder in holders:
            with contextlib.suppress(Exception):  # one that cannot be changed keeps what acts as a number
                _replace_in(holder, new)
        strays = [each for each in holders if isinstance(each, tuple) and is_plain_class(type(each))]
        for old in strays:
            new[id(old)] = tuple.__new__(type(old), [new.get(id(item), item) for item in old])


def _method(
    function: Callable[..., Any], pins: bool = False, is_reflected: bool = False
) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if isinstance(operands[-1], torch.Tensor):
            return NotImplemented
        return apply(function, operands[::-1] if is_reflected else operands, pins)

    return method


# A quotient is often a size, and sizes must be real integers.
for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "mod",
    "pow",
    "floordiv",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
):
    _function, _pins = getattr(operator, f"__{_name}__"), _name in ("floordiv", "rshift")
    setattr(Number, f"__{_name}__", _method(_function, _pins))
    setattr(Number, f"__r{_name}__", _method(_function, _pins, is_reflected=True))
for _name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Number, f"__{_name}__", _method(getattr(operator, _name)))
for _function in (
    bool,
    int,
    float,
    complex,
    round,
    divmod,
    hash,
    str,
    repr,
    format,
    operator.index,
    math.floor,
    math.ceil,
    math.trunc,
):
    setattr(Number, f"__{_function.__name__}__", _method(_function, pins=True))
Number.__rdivmod__ = _method(divmod, pins=True, is_reflected=True)  # type: ignore[attr-defined]
Number.__reduce_ex__ = lambda self, _: (type(plain(self)), (pinned(self),))  # type: ignore[method-assign]
