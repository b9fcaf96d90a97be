"""A tensor's sharding as PyTorch/XLA reports it, and tensors that are put together from shards."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_xla import runtime
from torch_xla.distributed.spmd.mesh import Mesh, as_mesh_errors
from wick import _device, _native, spmd
from wick.spmd import _devices, _mesh, _shards
from wick.spmd._sharding import REPLICATED, numbered, tile_shape


def known_sharding(tensor: torch.Tensor) -> spmd.Sharding | None:
    """Runs nothing that is pending. In SPMD mode, every result of a program has a sharding."""
    if not _shards.can_be_split(tensor):
        return None
    state, number = _native.spmd_state(tensor)
    if state == "derived":
        return spmd.sharding_of(tensor)
    is_known = state == "marked" or number != REPLICATED or (state == "placed" and runtime.is_spmd())
    return numbered(number, tensor.dim()) if is_known else None


def spec_text(tensor: torch.Tensor) -> str:
    return str(known_sharding(tensor) or "")


def number_of(mesh: Mesh, spec: Sequence[Any], shape: Sequence[int]) -> int:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"expected a torch_xla.distributed.spmd.Mesh, not {type(mesh).__name__}")
    with as_mesh_errors():
        return _mesh.resolve(mesh._mesh, spec, shape)


def is_marked(tensor: torch.Tensor) -> bool:
    return _shards.can_be_split(tensor) and _native.spmd_state(tensor)[0] == "marked"


def refuse_another_mark(tensor: torch.Tensor, number: int) -> None:
    if is_marked(tensor) and (old := _native.spmd_state(tensor)[1]) not in (REPLICATED, number):
        raise RuntimeError(
            f"Existing annotation must be cleared first: the tensor is marked "
            f"{numbered(old, tensor.dim())}, so call clear_sharding before giving it another sharding"
        )


def _check_shards(shards: Sequence[torch.Tensor], shape: Sequence[int]) -> None:
    count = len(_devices.local_devices())
    if len(shards) != count:
        raise RuntimeError(f"expected a shard for each of the {count} local devices, but got {len(shards)}")
    for shard in shards:
        if tuple(shard.shape) != tuple(shape):
            raise RuntimeError(
                f"expected padded shards of shape {tuple(shape)}, but got {tuple(shard.shape)}"
            )


def load_shards(tensor: torch.Tensor, shards: Sequence[torch.Tensor]) -> None:
    """Overwrites a split tensor's local shards with padded ones."""
    sharding = spmd.sharding_of(tensor)
    if sharding is None or sharding.is_replicated:
        raise RuntimeError("a replicated tensor is not loaded by shards; use copy_")
    _check_shards(shards, tile_shape(sharding, tensor.shape))
    targets = _shards.lend(tensor, writable=True)
    if targets is None:
        raise RuntimeError("a view of a sharded tensor is not loaded by shards; use copy_")
    for target, shard in zip(targets, shards, strict=True):
        target.data.copy_(shard.detach()[tuple(map(slice, target.data.shape))])
    torch.autograd.graph.increment_version(tensor)


def from_shards(
    shards: Sequence[torch.Tensor], mesh: Mesh, spec: Sequence[Any], shape: Sequence[int] | None = None
) -> torch.Tensor:
    """A device tensor with these padded local shards. Without a shape, none of them has padding."""
    if not shards:
        raise RuntimeError("expected a shard for each local device, but got none")
    first = shards[0]
    sharding = numbered(number_of(mesh, spec, [1] * len(spec)), len(spec))
    if sharding.is_replicated:
        _check_shards(shards, first.shape if shape is None else shape)
        return spmd.mark_sharding(first.to(_device.register()), mesh._mesh, [None] * first.dim())
    if first.dim() != len(spec) or (shape is not None and len(shape) != len(spec)):
        raise RuntimeError(
            f"the shards and the global shape must have the {len(spec)} dimensions of the spec"
        )
    if shape is None:
        shape = [size * count for size, count in zip(first.shape, sharding.tiles, strict=True)]
    tensor = torch.empty(tuple(shape), dtype=first.dtype, device=_device.register())
    load_shards(spmd.mark_sharding(tensor, mesh._mesh, spec), shards)
    return tensor


def from_minibatch(batch: torch.Tensor, mesh: Mesh, spec: Sequence[Any]) -> torch.Tensor:
    """The global batch of which this process has the rows of its own devices."""
    sharding = numbered(number_of(mesh, spec, batch.shape), batch.dim())
    if any(count > 1 for count in sharding.tiles[1:]):
        raise RuntimeError(
            f"with minibatch=True only the batch dimension may be split, but the spec is {spec}"
        )
    tiles = [sharding.devices.index(device) // sharding.replicas for device in _devices.local_devices()]
    own = sorted(set(tiles))
    if len(batch) % len(own):
        raise RuntimeError(
            f"a minibatch of {len(batch)} rows must be divisible by the {len(own)} local shards"
        )
    parts = batch.detach().cpu().chunk(len(own))
    return from_shards([parts[own.index(tile)] for tile in tiles], mesh, spec)
