"""How one tensor is split among devices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from wick import _native
from wick.spmd import _devices

# src/spmd numbers the shardings. This one has any rank.
REPLICATED = 0


@dataclass(frozen=True)
class Sharding:
    """Dimension d is cut into `tiles[d]` parts of equal size, rounded up, so the last may be short or empty.

    `devices` lists the holders of each tile, the tiles in row-major order.
    """

    tiles: tuple[int, ...]
    devices: tuple[int, ...]

    @property
    def replicas(self) -> int:
        """How many devices hold each tile."""
        return len(self.devices) // math.prod(self.tiles)

    @property
    def is_replicated(self) -> bool:
        return self.replicas == len(self.devices)

    def indices(self, shape: Sequence[int], device: int) -> tuple[slice, ...]:
        """The part that the device holds of a tensor of that shape."""
        number = self.devices.index(device) // self.replicas
        parts = []
        for size, count, length in reversed([*zip(shape, self.tiles, tile_shape(self, shape), strict=True)]):
            number, place = divmod(number, count)
            parts.append(slice(min(place * length, size), min((place + 1) * length, size)))
        return tuple(reversed(parts))

    def __str__(self) -> str:
        """In the notation of XLA."""
        if self.is_replicated:
            return "{replicated}"
        grid, note = self.tiles, ""
        if self.replicas > 1:
            grid, note = (*self.tiles, self.replicas), " last_tile_dim_replicate"
        return f"{{devices=[{','.join(map(str, grid))}]{','.join(map(str, self.devices))}{note}}}"


class Shard(NamedTuple):
    """What one device holds: `data` equals `tensor[indices]`."""

    device: int
    indices: tuple[slice, ...]
    data: torch.Tensor


def tile_shape(sharding: Sharding, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-size // count) for size, count in zip(shape, sharding.tiles, strict=True))


def numbered(number: int, rank: int) -> Sharding:
    if number == REPLICATED:
        return Sharding((1,) * rank, tuple(range(_devices.device_count())))
    return Sharding(*_native.spmd_tiling(number))
