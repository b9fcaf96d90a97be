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


class _Folded:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.cache = _native.PackCache(tensor)
        self.tensor = tensor


_weights: MutableMapping[Hashable, _Weight] = weakref.WeakValueDictionary()
# By formula and weights. Programs for different shapes mostly fold the same values.
_folded: MutableMapping[Hashable, _Folded] = weakref.WeakValueDictionary()


def _shared_weight(tensor: torch.Tensor) -> _Weight:
    key = id(tensor), watch.of(tensor), tensor.dtype, tensor.shape, tensor.stride()
    known = _weights.get(key)
    if known is None or not known.cache.serves(tensor):
        known = _weights[key] = _Weight(tensor)
    return known


class _Binding(list[Any]):
    """As `_native.Executable` takes it."""

    def __init__(self, packs: list[_native.PackCache | None], folded: list[_Folded]) -> None:
        super().__init__([tuple(each.tensor for each in folded), (*packs, *(each.cache for each in folded))])
        self._folded = folded

    def release(self) -> None:
        self.clear()
        self._folded = []


class _Model:
    """One set of a segment's weights. When it dies, the programs that are bound to it let go of them."""

    def __init__(self, tensors: dict[int, torch.Tensor], on_death: Callable[[object], None]) -> None:
        self.weights = {index: _shared_weight(tensor) for index, tensor in tensors.items()}
        # What the first program folded. It outlasts that program, so that no other computes it again.
        self.folded: list[_Folded] | None = None
        self.bindings: MutableMapping[int, _Binding] = weakref.WeakValueDictionary()
        # `swap_tensors` refuses a tensor that has a weak reference.
        self._watchers = [weakref.ref(tensor.untyped_storage(), on_death) for tensor in tensors.values()]
        weakref.finalize(self, _release, self.bindings)

    def is_unchanged(self, arguments: tuple[Any, ...]) -> bool:
        return all(weight.cache.serves(arguments[index]) for index, weight in self.weights.items())


def _release(bindings: MutableMapping[int, _Binding]) -> None:
    for binding in list(bindings.values()):
        binding.release()


class Freezer:
    """For a segment whose inputs at `indices` are frozen."""

    def __init__(self, indices: list[int]) -> None:
        self.indices = indices
        self._models: dict[tuple[int, ...], _Model] = {}

    def executable(
        self, call: Call, graph: _native.Graph, examples: tuple[Any, ...]
    ) -> tuple[_native.Executable, int]:
        """One for these very weights, and the bytes of the folded values that only it keeps alive."""
        model = self._model(examples)
        prelude, rest = graph.split(flags(self.indices, len(examples)))
        folded, own_bytes = _fold(call, prelude, examples, model)
        if model.folded is None:
            model.folded, own_bytes = folded, 0
        packs = [model.weights[i].cache if i in model.weights else None for i in range(len(examples))]
        binding = _Binding(packs, folded)
        model.bindings[id(binding)] = binding
        return call.executable(rest, examples + binding[0], binding), own_bytes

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


def _fold(
    call: Call, prelude: _native.Graph, arguments: tuple[Any, ...], model: _Model
) -> tuple[list[_Folded], int]:
    """The prelude's outputs, and the bytes of those that had to be computed."""
    keys = [(formula, *map(model.weights.get, inputs)) for formula, inputs in prelude.formulas()]
    found = [_folded.get(key) for key in keys]
    prelude.keep_outputs(bytes(each is None for each in found))
    computed = Call(call.limits).executable(prelude, arguments)(arguments)
    assert computed is not None
    fresh = iter(computed)
    folded = [
        each or _folded.setdefault(key, _Folded(next(fresh))) for key, each in zip(keys, found, strict=True)
    ]
    return folded, sum(tensor.nbytes for tensor in computed)
