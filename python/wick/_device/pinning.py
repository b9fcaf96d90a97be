"""`pin_memory()`, which PyTorch sends to the registered device's allocator. Any CPU memory suits Wick."""

import weakref

import torch
from torch.library import Library

from wick._torch_private import hide_from_dynamo

_pinned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def _pin(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    copy = tensor.clone()
    _pinned.add(copy.untyped_storage())
    return copy


def _is_pinned(tensor: torch.Tensor, device: torch.device | None = None) -> bool:
    return tensor.untyped_storage() in _pinned


def install(library: Library) -> None:
    for name, kernel in (("_pin_memory", _pin), ("is_pinned", _is_pinned)):
        hide_from_dynamo(kernel, callees_too=True)
        library.impl(name, kernel, "CPU")
