"""Runs a segment on the GPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from wick import _function, _native


def delegate(
    device: torch.device,
    graph: _native.Graph,
    outputs: Sequence[_function.Output],
    extras: Sequence[Callable[[], torch.Tensor]],
    _random_count: int,
) -> Callable[..., Any]:
    program = _native.CudaProgram(graph, device.index, functools.partial(_allocate, device))
    written = {input for _, _, input in outputs if input >= 0}
    if not (written or extras):
        return program
    flags = functools.cache(lambda count: tuple(index in written for index in range(count)))

    def run(*arguments: Any) -> Any:
        if written and _native.overlap(arguments, flags(len(arguments))):
            arguments = _separated(arguments, written)
        return program(*arguments, *(draw() for draw in extras))

    return run


def _allocate(
    device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _separated(arguments: Sequence[Any], written: set[int]) -> tuple[Any, ...]:
    """A view that PyTorch has made of a written input must keep its old values until the program ends."""
    storages = {arguments[index].untyped_storage() for index in written}
    return tuple(
        on_storage(x, x.untyped_storage().clone())
        if isinstance(x, torch.Tensor) and index not in written and x.untyped_storage() in storages
        else x
        for index, x in enumerate(arguments)
    )


def on_storage(like: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())
