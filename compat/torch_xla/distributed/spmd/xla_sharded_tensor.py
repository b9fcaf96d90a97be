"""A tensor that shows its shards."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import torch

from torch_xla.distributed.spmd import _placement
from wick import spmd
from wick.spmd._sharding import tile_shape


class ShardingType(enum.IntEnum):
    REPLICATED = 0
    MAXIMAL = 1
    TUPLE = 2
    TILED = 3
    MANUAL = 4
    PARTIAL = 5
    UNKNOWN = 6


def type_of(tensor: torch.Tensor) -> ShardingType | None:
    sharding = _placement.known_sharding(tensor)
    if sharding is None:
        return None
    if sharding.is_replicated:
        return ShardingType.REPLICATED
    return ShardingType.TILED if sharding.replicas == 1 else ShardingType.PARTIAL


@dataclass
class XLAShard:
    """`data` is on the CPU, and is padded with zeros to the size of the largest shard."""

    data: torch.Tensor
    indices: list[slice] | EllipsisType
    shard_device: str
    replica_id: int

    def _filled(self) -> Any:
        if isinstance(self.indices, EllipsisType):
            return ...
        return tuple(slice(0, part.stop - part.start) for part in self.indices)

    @property
    def unpadded_data(self) -> torch.Tensor:
        return self.data[self._filled()]

    @unpadded_data.setter
    def unpadded_data(self, values: torch.Tensor) -> None:
        self.data[self._filled()] = values


def _padded(shard: spmd.Shard, sharding: spmd.Sharding | None, shape: Sequence[int]) -> XLAShard:
    name = f"CPU:{shard.device}"
    if sharding is None or sharding.is_replicated:
        return XLAShard(shard.data, ..., name, shard.device)
    indices = [slice(part.start, part.stop, 1) for part in shard.indices]
    replica = sharding.devices.index(shard.device) % sharding.replicas
    result = XLAShard(shard.data.new_zeros(tile_shape(sharding, shape)), indices, name, replica)
    result.unpadded_data = shard.data
    return result


class XLAShardedTensor(torch.Tensor):
    """An alias of a device tensor. Ops on it give more of its kind, as long as they stay on the device."""

    _original: torch.Tensor

    def __new__(cls, elem: torch.Tensor) -> "XLAShardedTensor":
        alias = elem.as_subclass(cls)
        alias._original = elem
        return alias

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        has_left = isinstance(result, cls) and not torch.compiler.is_compiling() and result.is_cpu
        return result.as_subclass(torch.Tensor) if has_left else result

    @property
    def global_tensor(self) -> torch.Tensor:
        return self._original if "_original" in vars(self) else self.as_subclass(torch.Tensor)

    @property
    def grad(self) -> torch.Tensor | None:
        return self.global_tensor.grad

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        self.global_tensor.grad = gradient

    @property
    def sharding_spec(self) -> str:
        return _placement.spec_text(self.global_tensor)

    @property
    def sharding_type(self) -> ShardingType | None:
        return type_of(self.global_tensor)

    @property
    def local_shards(self) -> list[XLAShard]:
        tensor = self.global_tensor
        sharding = spmd.sharding_of(tensor)
        return [_padded(shard, sharding, tensor.shape) for shard in spmd.local_shards(tensor)]

    def load_local_shards_(self, shards: Sequence[XLAShard]) -> None:
        """Takes what `local_shards` gives, with other data."""
        in_order = sorted(shards, key=lambda shard: int(shard.shard_device.rpartition(":")[2]))
        _placement.load_shards(self.global_tensor, [shard.data for shard in in_order])

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"XLAShardedTensor({self.global_tensor!r})"
