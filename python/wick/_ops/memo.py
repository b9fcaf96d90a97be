"""Remembering answers about calls, within a bound on their memory."""

import struct
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch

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
    if isinstance(argument, (int, torch.memory_format, torch.layout)):
        return argument if type(argument) is int else (type(argument), argument)
    need(isinstance(argument, (torch.device, torch.Generator)), "arguments of the usual types")
    return None


def _count(key: Hashable) -> int:
    return sum(map(_count, key)) if type(key) is tuple else 1


class Memo(Generic[Answer]):
    """Forgets the answers that were used longest ago. `weigh` gives the bytes that one holds in C."""

    def __init__(self, byte_limit: int, weigh: Callable[[Answer], int] = lambda _: 0) -> None:
        self.bytes = 0
        self._byte_limit = byte_limit
        self._weigh = weigh
        self._entries: OrderedDict[Hashable, tuple[Answer, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, compute: Callable[[], Answer]) -> Answer:
        with self._lock:
            entry = self._entries.get(key)
            if entry is not None:
                self._entries.move_to_end(key)
                return entry[0]
        answer = compute()
        entry = answer, _ENTRY_BYTES + _ARGUMENT_BYTES * _count(key) + self._weigh(answer)
        with self._lock:
            if self._entries.setdefault(key, entry) is entry:
                self.bytes += entry[1]
            while self.bytes > self._byte_limit:
                self.bytes -= self._entries.popitem(last=False)[1][1]
        return answer

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.bytes = 0
