"""Manual sharding: code that is written for one device's shard, and runs for every device's.

The shards are stacked along a new first dimension, which is split over all the devices, and each op goes
through `torch.vmap`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla._collectives import Groups
from torch_xla.distributed.spmd import _placement
from torch_xla.distributed.spmd.mesh import Mesh
from wick import spmd
from wick._torch_private import tree_leaves, tree_map
from wick.spmd._sharding import numbered, tile_shape


class ManualTensor(Tensor):
    """Has a shard's shape. `stacked[d]` is its value on device d."""

    stacked: Tensor

    def __new__(cls, stacked: Tensor) -> "ManualTensor":
        self = stacked.detach()[0].as_subclass(cls)
        self.stacked = stacked
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = args, kwargs or {}
        results = []

        def on_one_device(*shards: Tensor) -> list[Tensor]:
            given = iter(shards)
            positional, named = tree_map(
                lambda leaf: next(given) if isinstance(leaf, cls) else leaf, arguments
            )
            results.append(func(*positional, **named))
            return [shards[0], *(leaf for leaf in tree_leaves(results) if isinstance(leaf, Tensor))]

        stacks = [leaf.stacked for leaf in tree_leaves(arguments) if isinstance(leaf, cls)]
        made = iter(torch.vmap(on_one_device, randomness="different")(*stacks)[1:])
        if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(results)):
            return results[0]
        return tree_map(lambda leaf: cls(next(made)) if isinstance(leaf, Tensor) else leaf, results[0])

    @property
    def global_tensor(self) -> "ManualTensor":
        """Programs take this from `enable_manual_sharding`'s result."""
        return self

    def among(self, groups: Groups, collective: Callable[[Tensor], Sequence[Tensor]]) -> "ManualTensor":
        """`collective` gets the stacked values of one group's devices, and gives each one's result."""
        everyone = [*range(len(self.stacked))]
        if groups and sorted(device for group in groups for device in group) != everyone:
            raise ValueError(f"the groups {groups} must hold each of the devices {everyone} exactly once")
        results: dict[int, Tensor] = {}
        for group in groups or [everyone]:
            results.update(zip(group, collective(_rows(self.stacked, group)), strict=True))
        return _split(torch.stack([results[device] for device in everyone]))


def _rows(tensor: Tensor, numbers: Sequence[int]) -> Tensor:
    return tensor if [*numbers] == [*range(len(tensor))] else tensor[[*numbers]]


def _split(stacked: Tensor) -> ManualTensor:
    line = spmd.Mesh(range(len(stacked)), (len(stacked),))
    return ManualTensor(spmd.mark_sharding(stacked, line, (0, *[None] * (stacked.dim() - 1))))


def enter(whole: Tensor, mesh: Mesh, spec: Sequence[Any]) -> ManualTensor:
    sharding, rank = numbered(_placement.number_of(mesh, spec, whole.shape), whole.dim()), whole.dim()
    tile = tile_shape(sharding, whole.shape)
    missing = [
        count * length - size for count, length, size in zip(sharding.tiles, tile, whole.shape, strict=True)
    ]
    padded = torch.nn.functional.pad(whole, [side for size in reversed(missing) for side in (0, size)])
    cut = padded.reshape([size for pair in zip(sharding.tiles, tile, strict=True) for size in pair])
    tiles = cut.permute(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)).reshape(-1, *tile)
    numbers = [sharding.devices.index(device) // sharding.replicas for device in range(len(sharding.devices))]
    return _split(_rows(tiles, numbers).clone())


def leave(shard: Tensor, mesh: Mesh, spec: Sequence[Any], shape: Sequence[int]) -> Tensor:
    """A tensor that is not manual has the same value on every device."""
    sharding, rank = numbered(_placement.number_of(mesh, spec, shape), len(shape)), len(shape)
    tile = tile_shape(sharding, shape)
    if tuple(shard.shape) != tile:
        raise ValueError(
            f"a tensor of shape {tuple(shape)} has shards of {tile}, not of {tuple(shard.shape)}"
        )
    stacked = shard.stacked if isinstance(shard, ManualTensor) else shard.expand(len(sharding.devices), *tile)
    tiles = _rows(stacked, sharding.devices[:: sharding.replicas]).reshape(*sharding.tiles, *tile)
    paired = tiles.permute([axis + side for axis in range(rank) for side in (0, rank)])
    padded = paired.reshape([count * length for count, length in zip(sharding.tiles, tile, strict=True)])
    return spmd.mark_sharding(padded[tuple(map(slice, shape))].clone(), mesh._mesh, spec)
