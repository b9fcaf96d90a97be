"""Marking tensors, and the ops that carry a mark through PyTorch's tracers.

`wick::constrain` has no result, so that a mark holds for the tensor itself, whether or not the caller goes on
with what `mark_sharding` returns. In a compiled graph, `_compile/shardings.py` turns it into `wick::shard`.
"""

import functools
import operator
from typing import Any, TypeVar

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from wick import _native, _ops
from wick._device import is_device
from wick._ops.registry import lowers
from wick._ops.values import Value, node
from wick.spmd import _mesh, _shards
from wick.spmd._mesh import Mesh, Spec

AnyTensor = TypeVar("AnyTensor", bound=torch.Tensor)

_gradient_hooks: dict[torch.Tensor, RemovableHandle] = WeakIdKeyDictionary()  # type: ignore[assignment]


def mark_sharding(tensor: AnyTensor, mesh: Mesh, spec: Spec) -> AnyTensor:
    """Splits the tensor, and its gradient, over the mesh. Returns the same tensor.

    `spec` has an entry for each dimension: the mesh axis that splits it, by name or number; a tuple of axes,
    the slowest first; or None. The axes that it leaves out hold replicas.
    """
    _shards.check_tensor(tensor)
    if torch.compiler.is_compiling():
        torch.ops.wick.mark_sharding(tensor, _mesh.literal_of(mesh), str(_constant(spec)))
        return tensor
    number = _mesh.resolve(mesh, spec, tensor.shape)
    if not is_device(tensor.device):
        raise TypeError(
            f"cannot shard a tensor on {tensor.device}: move it to wick.device() first. "
            'A CPU tensor can be marked only inside torch.compile(backend="wick")'
        )
    mark(tensor, number)
    return tensor


def _constant(spec: Any) -> Any:
    """Dynamo makes a variable of an int that it has seen change; `operator.index` fixes it again."""
    if isinstance(spec, tuple | list | range):
        return tuple(_constant(entry) for entry in spec)
    return operator.index(spec) if isinstance(spec, int) and not isinstance(spec, bool) else spec


def clear_sharding(tensor: AnyTensor) -> AnyTensor:
    """Drops the tensor's mark and makes it whole again. Returns the same tensor."""
    _shards.check_tensor(tensor)
    _unhook(tensor)
    if _shards.can_be_split(tensor):
        _native.spmd_unmark(tensor)
    return tensor


def mark(tensor: torch.Tensor, sharding: int) -> None:
    if _ops.dtype_code(tensor.dtype) is None:
        raise TypeError(f"cannot shard a tensor of {tensor.dtype}, as Wick does not compute with that dtype")
    torch.ops.wick.constrain(tensor, sharding)
    _unhook(tensor)
    if tensor.requires_grad:
        _gradient_hooks[tensor] = tensor.register_hook(_gradient_hook(sharding))


def _unhook(tensor: torch.Tensor) -> None:
    if hook := _gradient_hooks.pop(tensor, None):
        hook.remove()


@functools.cache
def _gradient_hook(sharding: int) -> object:
    def shard_gradient(gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:
            return None
        own = gradient.clone()  # Other tensors may have the same gradient. No program makes this copy.
        torch.ops.wick.constrain(own, sharding)
        return own

    return unserializable_hook(shard_gradient)


@functools.lru_cache(maxsize=64)
def _mesh_of(literal: str) -> Mesh:
    return Mesh(*_mesh.parse(literal, "a mesh"))


def _mark_as_written(tensor: torch.Tensor, mesh: str, spec: str) -> None:
    mark(
        tensor,
        _mesh.resolve(_mesh_of(mesh), _mesh.parse(spec, "a spec in a compiled function"), tensor.shape),
    )


def _constrain(tensor: torch.Tensor, sharding: int) -> None:
    if _shards.can_be_split(tensor):
        _native.spmd_mark(tensor, sharding)


def _shard(tensor: torch.Tensor, sharding: int) -> torch.Tensor:
    _constrain(tensor, sharding)
    return tensor.as_strided(tensor.shape, tensor.stride())


@lowers("wick::shard", probe=None)
def _lower_shard(x: Value, sharding: int) -> Value:
    result = node("shard", x, attributes=(sharding,))
    result.strides = x.strides
    return result


_library = torch.library.Library("wick", "FRAGMENT")
_library.define("mark_sharding(Tensor tensor, str mesh, str spec) -> ()")
_library.define("constrain(Tensor tensor, int sharding) -> ()")
_library.define("shard(Tensor(a) tensor, int sharding) -> Tensor(a)")
_library.impl("mark_sharding", _mark_as_written, "CompositeImplicitAutograd")
_library.impl("constrain", _constrain, "CompositeExplicitAutograd")
_library.impl("shard", _shard, "CompositeExplicitAutograd")
torch.fx.node.has_side_effect(torch.ops.wick.mark_sharding)
torch.fx.node.has_side_effect(torch.ops.wick.mark_sharding.default)
torch.fx.node.has_side_effect(torch.ops.wick.constrain.default)
