"""Moving values between CPU tensors and the device."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from wick import _native
from wick._device import instrumentation
from wick._device.identity import index_of, is_device
from wick._ops import is_lowered
from wick._torch_private import cpu_kernel, negated_view

_set_storage = cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset)


@functools.cache
def _sample(dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu")


def empty(
    dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], device: torch.device
) -> torch.Tensor:
    try:
        return _native.device_empty(_sample(dtype), shape, strides, index_of(device))
    except BufferError:
        raise TypeError(f"the device has no tensors of {dtype}") from None


def is_whole(tensor: torch.Tensor) -> bool:
    """Whether the tensor starts where its storage does, and is as large."""
    return int(tensor.storage_offset()) == 0 and tensor.nbytes == tensor.untyped_storage().nbytes()


def placed_like(like: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    """A tensor on `storage`, of either side, with the dtype, geometry and lazy signs of `like`."""
    if is_device(storage.device):
        tensor = empty(like.dtype, (0,), (1,), storage.device)
    else:
        tensor = torch.empty(0, dtype=like.dtype, device="cpu")
    _set_storage(tensor, storage, like.storage_offset(), like.shape, like.stride())
    return _with_signs(tensor, like)


def _with_signs(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    tensor = tensor.conj() if like.is_conj() else tensor
    return negated_view(tensor) if like.is_neg() else tensor


def lend(
    storage: torch.UntypedStorage, writable: bool, earlier: dict[int, torch.UntypedStorage] | None = None
) -> torch.UntypedStorage:
    """A CPU storage on the same memory. Writes through it must be done before the device's is next used.

    A storage from DLPack may be part of another. Loans with one `earlier` alias as their storages do.
    """
    earlier = {} if earlier is None else earlier
    slot, offset = divmod(storage.data_ptr(), 1 << _native.DEVICE_OFFSET_BITS)
    if slot not in earlier:
        earlier[slot] = _native.device_lend(storage.data_ptr(), writable).untyped_storage()
    whole = earlier[slot]
    return whole if whole.nbytes() == storage.nbytes() else whole[offset : offset + storage.nbytes()]


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """For a device tensor, a CPU tensor with its values and any strides, which must not be written to."""
    if not is_device(tensor.device) or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return tensor
    return _read(tensor) if tensor.layout == torch.strided else tensor.cpu()


@instrumentation.transfer("TransferFromDeviceTime", "InboundData")
def _read(tensor: torch.Tensor) -> torch.Tensor:
    if (peeked := _native.device_peek(tensor)) is not None:
        return _with_signs(peeked, tensor)
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return placed_like(tensor, lend(tensor.untyped_storage(), writable=False))


@instrumentation.transfer("TransferToDeviceTime", "OutboundData")
def upload(
    source: torch.Tensor,
    device: torch.device,
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
) -> torch.Tensor:
    """A snapshot of another device's tensor."""
    if source.is_quantized or source.is_nested or source.is_mkldnn:
        raise NotImplementedError("the device holds no quantized, nested or oneDNN tensors")
    if source.layout != torch.strided:
        return source.to(device, dtype)
    as_it_is = dtype in (None, source.dtype) and memory_format in (None, torch.preserve_format)
    if as_it_is and source.is_cpu and source.is_contiguous() and not (source.is_conj() or source.is_neg()):
        return _native.device_upload(source, False, index_of(device))
    memory_format = memory_format or torch.preserve_format
    converted = source.to("cpu", dtype or source.dtype, copy=True, memory_format=memory_format)
    return _native.device_upload(converted, True, index_of(device))


def move(source: torch.Tensor, **options: Any) -> torch.Tensor:
    """`_to_copy` to or from the device. There is nothing to overlap with, so every copy blocks."""
    dtype, memory_format = options.get("dtype"), options.get("memory_format") or torch.preserve_format
    if is_device(options["device"]):
        return upload(source, options["device"], dtype, memory_format)
    if options["device"].type == "meta":
        return torch.empty_like(source, dtype=dtype, device="meta", memory_format=memory_format)
    values = readable(source)
    if values.stride() == source.stride():
        return values.to(options["device"], dtype, copy=True, memory_format=memory_format)
    result = torch.empty_like(source, dtype=dtype, device=options["device"], memory_format=memory_format)
    return result.copy_(values)


def copy_across(destination: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`copy_` to or from the device."""
    if not is_device(destination.device):
        return destination.copy_(readable(source))
    if is_lowered(destination.dtype) or destination.numel() == 0:
        return destination.copy_(upload(source, destination.device, destination.dtype))
    placed_like(destination, lend(destination.untyped_storage(), writable=True)).copy_(source)
    return destination
