"""Weights that stay as they are: what depends on them alone is computed once, and they are packed.

Dynamo uses one graph for every instance of a module class, and a new graph for new shapes. So what is kept
belongs to the weights: a function finds it by their identity, and it dies with them.
"""

import weakref
from collections.abc import Hashable, MutableMapping

import torch

from wick import _native
from wick._calibration import Calibration
from wick._compile import watch


class _Weight:
    def __init__(self, tensor: torch.Tensor, importance: bytes) -> None:
        self.cache = watch.of(tensor).cache(tensor, importance)


_shared: MutableMapping[Hashable, _Weight] = weakref.WeakValueDictionary()


class Weights(dict[int, _native.Weight]):
    """Those that one segment has met, by their ids."""

    def __init__(self, calibration: Calibration | None = None) -> None:
        super().__init__()
        self._calibration = calibration
        self._held: dict[int, tuple[_Weight, object]] = {}

    def renew(self, tensor: torch.Tensor) -> _native.Weight:
        """For a tensor that is new, or has changed."""
        identity, owner = id(tensor), weakref.ref(self)
        importance = self._calibration.importance_bytes(tensor) if self._calibration else b""
        key = identity, watch.of(tensor), tensor.dtype, tensor.shape, tensor.stride(), importance
        weight = _shared.get(key)
        if weight is None or not weight.cache.serves(tensor):
            weight = _shared[key] = _Weight(tensor, importance)

        def forget(_: object) -> None:
            if (alive := owner()) is not None:
                alive.pop(identity, None)
                alive._held.pop(identity, None)

        # `swap_tensors` refuses a tensor that has a weak reference.
        self._held[identity] = weight, weakref.ref(tensor.untyped_storage(), forget)
        self[identity] = weight.cache
        return weight.cache
