"""Programs whose weights stay as they are: what depends on them alone is computed once, and they are packed.

Dynamo uses one graph for every instance of a module class, and a new graph for new shapes. So the state
belongs to the weights: a program finds it by their identity, and it dies with them.
"""

import weakref
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch

from wick import _native, _ops, _stats
from wick import _torch_private as private
from wick._compile.call import Call, flags

# About how many bytes of a folded tensor its key holds.
_SAMPLE_BYTES = 61


class _Weight:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.cache = _native.PackCache(tensor, not tensor.is_inference())
        # Keeps the address from being reused while the cache is, yet lets a parameter die.
        self.memory = tensor.untyped_storage()


class _Folded:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.cache = _native.PackCache(tensor, False, True)
        self.tensor = tensor


_weights: MutableMapping[Hashable, _Weight] = weakref.WeakValueDictionary()
_folded: MutableMapping[Hashable, _Folded] = weakref.WeakValueDictionary()


def _shared_weight(tensor: torch.Tensor) -> _Weight:
    key = id(tensor), tensor.dtype, tensor.shape, tensor.stride()
    known = _weights.get(key)
    if known is None or not known.cache.serves(tensor):
        known = _weights[key] = _Weight(tensor)
    return known


def _shared_result(tensor: torch.Tensor) -> _Folded:
    """Programs for different shapes mostly fold the same values, which are then kept and packed once."""
    content = _bytes(tensor)
    key = tensor.dtype, tensor.shape, bytes(content[:: len(content) // _SAMPLE_BYTES + 1].tolist())
    known = _folded.get(key)
    if known is None or not torch.equal(_bytes(known.tensor), content):
        known = _folded[key] = _Folded(tensor)
    return known


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


@dataclass(frozen=True, eq=False)
class _Binding:
    """What a program has computed from one set of weights."""

    weights: list["weakref.ref[torch.Tensor]"]
    constants: list[_Weight | _Folded]
    folded: tuple[torch.Tensor, ...]
    packs: tuple[_native.PackCache | None, ...]


class FrozenProgram:
    def __init__(
        self, call: Call, graph: _native.Graph, examples: tuple[Any, ...], frozen: list[int]
    ) -> None:
        self._call = call
        self._frozen = frozen
        self._signature = call.signature(examples)
        fold, self._rest_graph = graph.split(flags(frozen, len(examples)))
        self._fold = _native.Executable(self._signature, fold, (), _ops.describe_fault)
        self._rest: _native.Executable | None = None
        self._bindings: list[_Binding] = []  # replaced, never changed

    def __call__(self, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        for binding in self._bindings:
            results = self._run(binding, arguments)
            if results is not None:
                return results
        if not self._signature.matches(arguments):
            return None
        with _stats.compiling(), private.plain_dispatch():
            binding = self._bind(arguments)
        return self._run(binding, arguments)

    def _run(self, binding: _Binding, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        assert self._rest is not None
        return self._rest(arguments + binding.folded, binding.packs)

    def _bind(self, arguments: tuple[Any, ...]) -> _Binding:
        tensors = [arguments[index] for index in self._frozen]
        self._keep(lambda old: any(a() is not b for a, b in zip(old.weights, tensors, strict=True)))
        weights = dict(zip(self._frozen, map(_shared_weight, tensors), strict=True))
        results = [_shared_result(tensor) for tensor in self._compute_folded(arguments)]
        packs = [weights[index].cache if index in weights else None for index in range(len(arguments))]
        binding = _Binding(
            weights=[weakref.ref(tensor, _forgetter(self)) for tensor in tensors],
            constants=[*weights.values(), *results],
            folded=tuple(result.tensor for result in results),
            packs=(*packs, *(result.cache for result in results)),
        )
        self._bindings = [binding, *self._bindings]
        return binding

    def _compute_folded(self, arguments: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
        folded = self._fold(arguments)
        assert folded is not None
        if self._rest is None:
            self._rest = self._call.executable(self._rest_graph, arguments + folded)
        return folded

    def _keep(self, condition: Callable[[_Binding], bool]) -> None:
        self._bindings = list(filter(condition, self._bindings))

    def forget_dead_weights(self) -> None:
        self._keep(lambda binding: all(weight() is not None for weight in binding.weights))


def _forgetter(program: FrozenProgram) -> Callable[[object], None]:
    """A callback for a weight's death that does not keep the program alive."""
    method = weakref.WeakMethod(program.forget_dead_weights)

    def forget(_: object) -> None:
        if alive := method():
            alive()

    return forget
