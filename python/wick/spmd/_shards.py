"""Looking at how a device tensor is split, and at the shards that this process holds."""

import torch

from wick import _native
from wick._device import is_device, materialize
from wick._ops import dtype_code
from wick.spmd import _devices, _picture
from wick.spmd._sharding import REPLICATED, Shard, Sharding, numbered


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether it stands for another, as those of AOTAutograd and `torch.func` do."""
    has_own_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return has_own_dispatch or torch.func.debug_unwrap(tensor) is not tensor


def can_be_split(tensor: torch.Tensor) -> bool:
    return (
        is_device(tensor.device)
        and not is_traced(tensor)
        and dtype_code(tensor.dtype) is not None
        and tensor.dim() <= _native.MAX_RANK
        and tensor.numel() > 0
    )


def check_tensor(tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")


def sharding_of(tensor: torch.Tensor) -> Sharding | None:
    """The tensor's mark, or else the split that the compiler chose, for which it is computed now.

    None for a whole tensor without a mark.
    """
    check_tensor(tensor)
    if not can_be_split(tensor):
        return None
    state, number = _native.spmd_state(tensor)
    if state in ("pending", "derived"):
        # A clone of a view is that view as a value of its own.
        computed = tensor if state == "pending" else tensor.detach().clone()
        materialize([computed])
        return sharding_of(computed)
    return numbered(number, tensor.dim()) if state == "marked" or number != REPLICATED else None


def lend(tensor: torch.Tensor, writable: bool) -> list[Shard] | None:
    """The local shards on the device's own memory; None for a view that has no shards of its own."""
    shards = []
    for device in _devices.local_devices():
        loan = _native.spmd_lend_shard(tensor, device, writable)
        if loan is None:
            return None
        number, data = loan
        shards.append(Shard(device, numbered(number, tensor.dim()).indices(tensor.shape, device), data))
    return shards


def local_shards(tensor: torch.Tensor) -> list[Shard]:
    """What each of this process's devices holds of the tensor, as copies on the CPU."""
    check_tensor(tensor)
    if not is_device(tensor.device):
        raise TypeError(f"only a tensor on the device has shards, and this one is on {tensor.device}")
    if not can_be_split(tensor):
        everything = tuple(slice(0, size) for size in tensor.shape)
        return [Shard(device, everything, tensor.detach().cpu()) for device in _devices.local_devices()]
    materialize([tensor])
    plain = tensor.detach().resolve_neg()
    shards = lend(plain, writable=False) or lend(plain.clone(), writable=False)
    assert shards is not None
    return [shard._replace(data=shard.data.clone(memory_format=torch.contiguous_format)) for shard in shards]


def draw_sharding(tensor: torch.Tensor) -> str:
    """A picture of the tensor's tiles and of the devices that hold them, to print in a terminal."""
    return _picture.draw(sharding_of(tensor) or numbered(REPLICATED, tensor.dim()), tensor.shape)
