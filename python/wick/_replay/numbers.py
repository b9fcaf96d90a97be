"""Numbers that change from call to call.

A traced body gets a `Number` in place of each. That is no subclass of float, so nothing can take its value
without asking for it, and whatever asks makes the value a guard.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch

from wick._replay.script import Symbol, is_atom


class Owner(Protocol):
    def is_listening(self) -> bool: ...
    def compute(self, function: Callable[..., Any], operands: tuple[Any, ...], pins: bool) -> Any: ...
    def pin(self, symbol: Symbol) -> None: ...
    def handle(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class Number:
    __slots__ = ("_owner", "_symbol")

    def __init__(self, owner: Owner, symbol: Symbol) -> None:
        self._owner, self._symbol = owner, symbol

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
Number.__reduce_ex__ = lambda self, _: (type(plain(self)), (pinned(self),))  # type: ignore[assignment, method-assign]
