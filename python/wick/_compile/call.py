"""How a segment's graph is called, as the C extension needs to know it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from wick import _native, _ops


@dataclass(frozen=True)
class Call:
    # For each of the first arguments, as _native.Signature takes them; the rest are tensors.
    limits: tuple[tuple[float, ...] | None, ...]
    written: Collection[int] = ()
    allocators: tuple[Callable[[], torch.Tensor] | None, ...] = ()
    numbers: tuple[Any, ...] = ()  # the results that follow the tensors

    def signature(self, examples: tuple[Any, ...]) -> _native.Signature:
        limits = self.limits + (None,) * (len(examples) - len(self.limits))
        return _native.Signature(examples, limits, flags(self.written, len(examples)))

    def executable(
        self, graph: _native.Graph, examples: tuple[Any, ...], binding: list[Any] | None = None
    ) -> _native.Executable:
        signature = self.signature(examples)
        return _native.Executable(
            signature, graph, self.allocators, _ops.describe_fault, self.numbers, binding
        )


def flags(indices: Collection[int], count: int) -> tuple[bool, ...]:
    chosen = set(indices)
    return tuple(index in chosen for index in range(count))
