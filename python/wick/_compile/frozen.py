"""Weights that stay as they are: what depends on them alone is computed once, and they are packed.

Dynamo uses one graph for every instance of a module class, and a new graph for new shapes. So what is kept
belongs to the weights: a function finds it by their identity, and it dies with them.
"""

import weakref
from collections.abc import Hashable, Iterable, MutableMapping
from typing import Any

import torch
from torch.fx import Graph, Node

from wick import _native
from wick._calibration import Calibration
from wick._compile import nodes, watch

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)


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


def orientations(forward: Graph, constant: Iterable[Node]) -> dict[str, int]:
    """Along which axis to quantize each of those inputs that is a product's weight or a table. A backward
    graph knows them by the same names, and so reads the same bytes."""
    candidates = {node for node in constant if nodes.is_tensor(node) and not nodes.is_mutated(node)}
    tables = map(nodes.first_input, forward.find_nodes(op="call_function", target=aten.embedding.default))
    found = {table.name: 0 for table in tables if table in candidates}
    views: list[Any] = [node.args[-1] for node in forward.nodes if node.target in _PRODUCTS]
    for view in views:
        weight = nodes.owner(view)
        if weight in candidates and nodes.example(weight).dim() > 1 and not found.get(weight.name):
            seen, whole = (nodes.meta_of(nodes.example(each)).strides for each in (view, weight))
            found[weight.name] = _native.CHANNELS_LAST if seen[-2] == whole[-1] else _native.CHANNELS_NOT_LAST
    return found
