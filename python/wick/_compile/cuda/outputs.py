"""The results of a replayed CUDA graph."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from wick import _torch_private as private
from wick._compile import nodes
from wick._compile.cuda.programs import on_storage


class UnrecordableError(Exception):
    """A replay could not make such a result."""


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        private.copy_each(targets, sources)


class Outputs:
    """Makes each replay's results from those of the capture. It holds no input."""

    def __init__(self, inputs: list[Any], outputs: list[Any], visible_count: int) -> None:
        numbers = {id(x): index for index, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
        owners = {inputs[index].untyped_storage(): index for index in numbers.values()}
        visible = {
            id(y): y for y in nodes.tensors_in(outputs[:visible_count]) if y.untyped_storage() not in owners
        }
        sharers = collections.Counter(y.untyped_storage() for y in visible.values())
        # Most own their storage, and one kernel copies all of those.
        self._whole = [
            y for y in visible.values() if y.is_cuda and sharers[y.untyped_storage()] == 1 and _fills(y)
        ]
        places = {id(y): index for index, y in enumerate(self._whole)}
        self._shared = [*{y.untyped_storage() for y in visible.values() if id(y) not in places}]
        self._lent = [
            *{y.untyped_storage() for y in nodes.tensors_in(outputs[visible_count:]) if y.is_cuda}
            - owners.keys()
        ]

        def maker(index: int, y: Any) -> Callable[..., Any]:
            """It takes the arguments, the copies of whole tensors, and those of shared storages."""
            if not isinstance(y, torch.Tensor):
                if not isinstance(y, bool | int | float | None):
                    raise UnrecordableError
                return lambda *_: y
            if id(y) in numbers:
                return functools.partial(_item, 0, numbers[id(y)])
            if (owner := owners.get(y.untyped_storage())) is not None:
                if y.dtype != inputs[owner].dtype or y.is_conj() or y.is_neg():
                    raise UnrecordableError
                shift = y.storage_offset() - inputs[owner].storage_offset()
                return functools.partial(_view, owner, y.shape, y.stride(), shift)
            if index >= visible_count:
                return lambda *_: y.detach()
            if y.is_conj() or y.is_neg():
                raise UnrecordableError
            if id(y) in places:
                return functools.partial(_item, 1, places[id(y)])
            place = self._shared.index(y.untyped_storage())
            return lambda _, __, storages: on_storage(y, storages[place])

        self._makers = [maker(index, y) for index, y in enumerate(outputs)]

    def use_counts(self) -> list[int]:
        return [*map(private.storage_use_count, self._lent)]

    def make(self, arguments: list[Any]) -> list[Any]:
        whole = [y.new_empty_strided(y.shape, y.stride()) for y in self._whole]
        copy_all(whole, self._whole)
        storages = [storage.clone() for storage in self._shared]
        return [make(arguments, whole, storages) for make in self._makers]


def _fills(y: torch.Tensor) -> bool:
    return nodes.fills_storage(y) and y.nbytes == y.untyped_storage().nbytes()


def _item(group: int, index: int, *groups: Sequence[Any]) -> Any:
    return groups[group][index]


def _view(
    owner: int, shape: torch.Size, strides: tuple[int, ...], shift: int, arguments: Sequence[Any], *_: Any
) -> Any:
    base = arguments[owner]
    return base.as_strided(shape, strides, base.storage_offset() + shift)
