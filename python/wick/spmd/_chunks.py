"""Lets `torch.distributed.checkpoint` save and load a device tensor shard by shard.

Its planners ask a tensor for three methods, which DTensor has. Here they are attributes that only a split
tensor of the device has.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from wick import _native
from wick._device import materialize
from wick._patches import Patch
from wick.spmd import _shards
from wick.spmd._sharding import REPLICATED, Shard

# A view of a split tensor has no shards of its own. While it is being saved, a computed copy stands for it.
_stand_ins: dict[torch.Tensor, torch.Tensor] = WeakIdKeyDictionary()  # type: ignore[assignment]


def _is_split(tensor: torch.Tensor) -> bool:
    """In its own right, or as a view. Every process asks while planning, so all compute it together."""
    if not _shards.can_be_split(tensor):
        return False
    materialize([tensor])
    state, number = _native.spmd_state(tensor)
    return state == "derived" or number != REPLICATED


def _has_shards(tensor: torch.Tensor) -> bool:
    return _is_split(tensor) and not tensor.is_neg() and _shards.lend(tensor, writable=False) is not None


def _to_save(tensor: torch.Tensor) -> torch.Tensor | None:
    if _is_split(tensor) and not _has_shards(tensor):
        _stand_ins[tensor] = tensor.detach().clone()
        return _stand_ins[tensor]
    return _to_load(tensor)


def _to_load(tensor: torch.Tensor) -> torch.Tensor | None:
    """A view is left to the planner's `copy_`."""
    _stand_ins.pop(tensor, None)
    return tensor if _has_shards(tensor) else None


def _as_planned(tensor: torch.Tensor) -> torch.Tensor | None:
    """Runs nothing, as only some processes may ask."""
    if not _shards.can_be_split(tensor) or tensor in _stand_ins:
        return _stand_ins.get(tensor)
    is_split = _native.spmd_state(tensor)[1] != REPLICATED
    return tensor if is_split and _has_shards(tensor) else None


def _bound_to(choose: Callable[[torch.Tensor], torch.Tensor | None], method: Callable[..., Any]) -> property:
    def bind(tensor: torch.Tensor) -> Callable[..., Any]:
        chosen = choose(tensor)
        if chosen is None:
            raise AttributeError("only a sharded tensor has this method")
        return functools.partial(method, chosen)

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
    for name, attribute in [
        ("__create_write_items__", _bound_to(_to_save, _write_items)),
        ("__create_chunk_list__", _bound_to(_to_load, _chunk_list)),
        ("__get_tensor_shard__", _bound_to(_as_planned, _shard_at)),
    ]:
        Patch.CHECKPOINT_SHARDS.set(torch.Tensor, name, attribute)
