"""`pin_memory()`, which PyTorch sends to the registered device's allocator. Any CPU memory suits Wick."""

import functools
import weakref
from typing import Any

import torch
from torch.library import Library

from wick._patches import Patch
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
        Patch.PINNING.call(library.impl, name, kernel, "CPU")


@functools.cache
def allow_pinned_empty_like() -> Library:
    """From now on C++ code may allocate such memory by `empty_like`. That sends each `empty_strided` through
    Python, so it is left until something needs it."""
    op = torch.ops.aten.empty_strided.default

    def empty_strided(
        keys: torch.DispatchKeySet, *args: Any, pin_memory: bool | None = None, **kwargs: Any
    ) -> Any:
        tensor = op.redispatch(keys.remove(torch.DispatchKey.ADInplaceOrView), *args, **kwargs)
        if pin_memory:
            _pinned.add(tensor.untyped_storage())
        return tensor

    hide_from_dynamo(empty_strided, callees_too=True)
    library = Library("aten", "IMPL")
    # Every call passes this key, under which the op has no kernel to displace.
    Patch.PINNING.call(library.impl, "empty_strided", empty_strided, "ADInplaceOrView", with_keyset=True)
    return library
