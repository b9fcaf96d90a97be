"""Programs whose weights stay as they are: what depends on them alone is computed once, and they are packed.

Dynamo uses one graph for every instance of a module class, and a new graph for new shapes. So the state
belongs to the weights: a program finds it by their identity, and it dies with them.
"""

import weakref
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any

import torch

from wick import _native
from wick._compile import watch
from wick._compile.call import Call, flags


class _Weight:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.cache = watch.of(tensor).cache(tensor)


_weights: MutableMapping[Hashable, _Weight] = weakref.WeakValueDictionary()


def _shared_weight(tensor: torch.Tensor) -> _Weight:
    key = id(tensor), watch.of(tensor), tensor.dtype, tensor.shape, tensor.stride()
    known = _weights.get(key)
    if known is None or not known.cache.serves(tensor):
        known = _weights[key] = _Weight(tensor)
    return known


class _Binding(list[Any]):
    """As `_native.Executable` takes it."""


class _Model:
    """One set of a segment's weights. When it dies, the programs that are bound to it let go of them."""

    def __init__(self, tensors: dict[int, torch.Tensor], on_death: Callable[[object], None]) -> None:
        self.weights = {index: _shared_weight(tensor) for index, tensor in tensors.items()}
        self.bindings: MutableMapping[int, _Binding] = weakref.WeakValueDictionary()
        # `swap_tensors` refuses a tensor that has a weak reference.
        self._watchers = [weakref.ref(tensor.untyped_storage(), on_death) for tensor in tensors.values()]
        weakref.finalize(self, _release, self.bindings)

    def is_unchanged(self, arguments: tuple[Any, ...]) -> bool:
        return all(weight.cache.serves(arguments[index]) for index, weight in self.weights.items())


def _release(bindings: MutableMapping[int, _Binding]) -> None:
    for binding in list(bindings.values()):
        binding.clear()


class Freezer:
    """For a segment whose inputs at `indices` are frozen."""

    def __init__(self, indices: list[int]) -> None:
        self.indices = indices
        self._models: dict[tuple[int, ...], _Model] = {}

    def executable(self, call: Call, graph: _native.Graph, examples: tuple[Any, ...]) -> _native.Executable:
        """One for these very weights."""
        weights = (model := self._model(examples)).weights
        graph.freeze(bytes(flags(self.indices, len(examples))))
        binding = _Binding([tuple(weights[i].cache if i in weights else None for i in range(len(examples)))])
        model.bindings[id(binding)] = binding
        return call.executable(graph, examples, binding)

    def _model(self, arguments: tuple[Any, ...]) -> _Model:
        key = tuple(id(arguments[index]) for index in self.indices)
        model = self._models.get(key)
        if model is None or not model.is_unchanged(arguments):
            freezer = weakref.ref(self)

            def forget(_: object) -> None:
                if alive := freezer():
                    alive._models.pop(key, None)

            model = self._models[key] = _Model({index: arguments[index] for index in self.indices}, forget)
        return model
