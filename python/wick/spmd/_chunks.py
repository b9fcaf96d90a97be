"""Lets `torch.distributed.checkpoint` save and load a device tensor shard by shard.

Its planners ask a tensor for three methods, which DTensor has. Here they are attributes that only a split
tensor of the device has.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from wick.spmd import _shards
from wick.spmd._sharding import Shard


def _only_if_split(method: Callable[..., Any]) -> property:
    def bind(tensor: torch.Tensor) -> Callable[..., Any]:
        if not (_shards.can_be_split(tensor) and _shards.settle(tensor)):
            raise AttributeError("only a sharded tensor has this method")
        return functools.partial(method, tensor)

    return property(bind)


def _offsets(shard: Shard) -> torch.Size:
    return torch.Size(part.start for part in shard.indices)


def _chunk(shard: Shard) -> Any:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return ChunkStorageMetadata(_offsets(shard), shard.data.shape)


def _filled(tensor: torch.Tensor, writable: bool) -> list[Shard]:
    return [shard for shard in _shards.lend(tensor, writable) or () if shard.data.numel() > 0]


def _write_items(tensor: torch.Tensor, name: str, _: object) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    properties = TensorProperties(tensor.dtype, requires_grad=tensor.requires_grad)
    distinct = {_offsets(shard): _chunk(shard) for shard in _filled(tensor, writable=False)}
    return [
        WriteItem(
            MetadataIndex(name, offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, tensor.shape),
        )
        for offsets, chunk in distinct.items()
    ]


def _chunk_list(tensor: torch.Tensor) -> list[Any]:
    """Each replica is listed, so that each is loaded."""
    return list(map(_chunk, _filled(tensor, writable=False)))


def _shard_at(tensor: torch.Tensor, index: Any) -> torch.Tensor:
    """The planners use this one method to read and to write. A load's index numbers the chunk list."""
    shards = _filled(tensor, writable=True)
    hinted = [] if index.index is None else shards[index.index : index.index + 1]
    return next(shard.data for shard in (*hinted, *shards) if _offsets(shard) == index.offset)


def install() -> None:
    methods: dict[str, Callable[..., Any]] = {
        "__create_write_items__": _write_items,
        "__create_chunk_list__": _chunk_list,
        "__get_tensor_shard__": _shard_at,
    }
    for name, method in methods.items():
        setattr(torch.Tensor, name, _only_if_split(method))
