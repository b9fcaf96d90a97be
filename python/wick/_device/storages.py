"""Creating, growing and saving device storages.

PyTorch does those through a C++ allocator, which only a C++ extension can register, and it does not check
that there is one. So each way to that allocator is closed here.
"""

import functools
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

from wick import _native
from wick import _torch_private as private
from wick._device import transfers
from wick._device.identity import current, is_device
from wick._patches import Patch

aten = torch.ops.aten

_resize_geometry = private.cpu_kernel(aten.resize_.default)
_set_geometry = private.cpu_kernel(aten.set_.source_Storage_storage_offset)


def _new_storage(size: int, device: torch.device) -> UntypedStorage:
    if size < 0:
        raise RuntimeError(f"a storage cannot have the negative size {size}")
    return transfers.empty(torch.uint8, (size,), (1,), device).untyped_storage()


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _resize_storage(storage: UntypedStorage, size: int) -> UntypedStorage:
    """Every tensor on the storage follows it, as in eager PyTorch."""
    resized = _new_storage(size, storage.device)
    if kept := min(size, storage.nbytes()):
        transfers.lend(resized, writable=True)[:kept].copy_(transfers.lend(storage, writable=False)[:kept])
    _native.call_uninterrupted(_take_memory, storage, resized)
    return storage


def _take_memory(storage: UntypedStorage, source: UntypedStorage) -> None:
    private.swap_storages(storage, _new_storage(0, storage.device))
    private.swap_storages(storage, source)


def _make_room(storage: UntypedStorage, offset: int, like: Tensor) -> None:
    """Grows the storage to hold a tensor laid out as `like` at that offset."""
    needed = offset * like.element_size() + like.untyped_storage().nbytes()
    if like.numel() > 0 and needed > storage.nbytes():
        _resize_storage(storage, needed)


def _resize(tensor: Tensor, size: Sequence[int], memory_format: torch.memory_format | None = None) -> Tensor:
    if 0 not in size and (tuple(size) != tensor.shape or memory_format is not None):
        like = torch.empty(size, dtype=tensor.dtype, device="meta")
        _make_room(tensor.untyped_storage(), int(tensor.storage_offset()), like)
    _resize_geometry(tensor, size, memory_format=memory_format)
    return tensor


def _set(
    tensor: Tensor, storage: UntypedStorage, offset: int, size: Sequence[int], stride: Sequence[int] = ()
) -> Tensor:
    storage = private.untyped(storage)
    if tensor.device != storage.device:
        raise RuntimeError(
            f'Attempted to set the storage of a tensor on device "{tensor.device}" '
            f'to a storage on different device "{storage.device}"'
        )
    stride = stride or torch.empty(size, device="meta").stride()
    _make_room(storage, offset, torch.empty_strided(size, stride, dtype=tensor.dtype, device="meta"))
    _set_geometry(tensor, storage, offset, size, stride)
    return tensor


def _set_to_storage(tensor: Tensor, storage: UntypedStorage) -> Tensor:
    return _set(tensor, storage, 0, (private.untyped(storage).nbytes() // tensor.element_size(),))


def _set_to_tensor(tensor: Tensor, source: Tensor) -> Tensor:
    return _set(tensor, source.untyped_storage(), int(source.storage_offset()), source.shape, source.stride())


def _set_to_nothing(tensor: Tensor) -> Tensor:
    return _set_to_storage(tensor, _new_storage(0, tensor.device))


KERNELS: dict[str, Callable[..., Any]] = {
    "resize_": _resize,
    "set_": _set_to_nothing,
    "set_.source_Storage": _set_to_storage,
    "set_.source_Storage_storage_offset": _set,
    "set_.source_Tensor": _set_to_tensor,
}


def _upload(storage: UntypedStorage, device: torch.device) -> UntypedStorage:
    return transfers.upload(_bytes_of(storage), device).untyped_storage()


def _clone(storage: UntypedStorage) -> UntypedStorage:
    copy = _new_storage(storage.nbytes(), storage.device)
    try:
        _native.device_copy_storage(copy.data_ptr(), storage.data_ptr())
    except ValueError:  # it is part of another storage
        _bytes_of(copy).copy_(_bytes_of(storage))
    return copy


def _refuse(storage: UntypedStorage, *_: object) -> None:
    raise RuntimeError(f"a storage on {storage.device} has no memory to share or rearrange; use .cpu() first")


def unpickle_device(name: str) -> torch.device:
    """A process that is sent the device, or one of its tensors, may not have registered it yet."""
    from wick._device.registration import register  # which imports this module

    register(name.partition(":")[0])
    return torch.device(name)


def _reduce_device(device: torch.device) -> Any:
    return (unpickle_device, (str(device),)) if is_device(device) else device.__reduce__()


def unpickle(contents: Tensor | bytearray, dtype: torch.dtype | None, device: str) -> Any:
    if isinstance(contents, bytearray):
        contents = torch.frombuffer(contents or bytearray(1), dtype=torch.uint8)[: len(contents)]
    uploaded = transfers.upload(contents, unpickle_device(device)).untyped_storage()
    return uploaded if dtype is None else private.typed(uploaded, dtype)


def _reduce(storage: Any) -> tuple[Any, ...]:
    """Unlike `torch.save`, a plain pickle keeps the device.

    The contents are bytes. `multiprocessing` would pass a CPU tensor as a file, which dies with that tensor.
    """
    plain = private.untyped(storage)
    contents = bytearray(plain.nbytes())
    if contents:
        torch.frombuffer(contents, dtype=torch.uint8).copy_(_bytes_of(plain))
    return unpickle, (contents, getattr(storage, "dtype", None), str(plain.device))


def _diverted(original: Callable[..., Any], on_device: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(storage: Any, *args: Any, **kwargs: Any) -> Any:
        function = on_device if is_device(private.untyped(storage).device) else original
        return function(storage, *args, **kwargs)

    private.hide_from_dynamo(method, callees_too=True)
    return method


def _construct(cls: type, *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    if device is None or not is_device(torch.device(device)):
        return super(UntypedStorage, cls).__new__(cls, *args, **kwargs)  # type: ignore[misc]
    on_cpu, device = UntypedStorage(*args, **{**kwargs, "device": "cpu"}), torch.device(device)
    is_blank = args and isinstance(args[0], int)
    return _new_storage(on_cpu.nbytes(), device) if is_blank else _upload(on_cpu, device)


def _saved_location(storage: UntypedStorage) -> str | None:
    """A checkpoint names the CPU, so that it loads where Wick isn't installed."""
    return "cpu" if is_device(storage.device) else None


def _restore(storage: UntypedStorage, location: str) -> UntypedStorage | None:
    device = current()
    if device is None or location.partition(":")[0] != device.type:
        return None
    return _upload(storage, torch.device(location))


def install() -> None:
    methods: dict[str, Callable[..., Any]] = {
        "clone": _clone,
        "new": lambda storage: _new_storage(0, storage.device),
        "resize_": _resize_storage,
        "__reduce__": _reduce,
        "is_shared": lambda storage: False,
        **dict.fromkeys(("share_memory_", *private.RAW_STORAGE_METHODS), _refuse),
    }
    for name, on_device in methods.items():
        Patch.STORAGES.set(UntypedStorage, name, _diverted(getattr(UntypedStorage, name), on_device))
    private.hide_from_dynamo(_construct, callees_too=True)
    Patch.STORAGES.set(UntypedStorage, "__new__", staticmethod(_construct))
    Patch.STORAGES.set(torch.TypedStorage, "__reduce__", _diverted(torch.TypedStorage.__reduce__, _reduce))
    Patch.STORAGES.call(ForkingPickler.register, UntypedStorage, _diverted(reduce_storage, _reduce))
    Patch.STORAGES.call(ForkingPickler.register, torch.device, _reduce_device)
    Patch.STORAGES.call(torch.serialization.register_package, 5, _saved_location, _restore)  # type: ignore[arg-type]
