"""Remembering answers about calls, in the cache of lowered calls."""

import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from wick import _native
from wick._ops.lowered import TensorMeta
from wick._ops.values import need

Answer = TypeVar("Answer")

# What Python's objects take for an entry, and for each tensor or other argument in its key; rounded up.
_ENTRY_BYTES = 1024
_ARGUMENT_BYTES = 384
_bits = struct.Struct("d").pack


def key_of(argument: Any) -> Any:
    """Unlike the argument itself, tells 1 from 1.0 and True, and 0.0 from -0.0, and takes NaN for itself."""
    if argument is None or isinstance(argument, (TensorMeta, str, torch.dtype)):
        return argument
    if isinstance(argument, (list, tuple)):
        return tuple(map(key_of, argument))
    if isinstance(argument, float):
        return _bits(argument)
    if isinstance(argument, complex):
        return _bits(argument.real) + _bits(argument.imag)
    if isinstance(argument, (int, torch.memory_format, torch.layout)):
        return argument if type(argument) is int else (type(argument), argument)
    need(isinstance(argument, (torch.device, torch.Generator)), "arguments of the usual types")
    return None


def _count(key: Hashable) -> int:
    return sum(map(_count, key)) if type(key) is tuple else 1


def remembered(
    key: Hashable, compute: Callable[[], Answer], weigh: Callable[[Answer], int] | None = None
) -> Answer:
    """`weigh` gives the bytes that an answer holds in C."""
    code = hash(key)
    alike: Sequence[tuple[Hashable, Answer, int]] = _native.recall(code) or ()
    for other, answer, _ in alike:
        if other == key:
            return answer
    answer = compute()
    alike = (
        *alike,
        (key, answer, _ENTRY_BYTES + _ARGUMENT_BYTES * _count(key) + (weigh(answer) if weigh else 0)),
    )
    _native.remember(code, alike, sum(size for *_, size in alike))
    return answer
