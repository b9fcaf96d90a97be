"""What each op does on the device.

Views change only PyTorch's metadata, so their CPU kernels serve. An op with a lowering rule gets a C kernel
that records it. A composite op without one keeps PyTorch's kernel, which calls simpler ops. The rest fall
back.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.library import Library

from wick import _native, _ops
from wick import _torch_private as private
from wick._device import cells, fallback, pinning, recipes, storages, transfers
from wick._device.identity import check_index, is_device
from wick._ops.registry import base_name
from wick._torch_private import OpOverload

aten = torch.ops.aten

# These alias their argument although their schemas don't say so.
_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift"})
# Composite kernels that read memory themselves, or refuse a device that they don't know.
_CPU_ONLY_COMPOSITES = frozenset(
    """
    _convolution convolution convolution_backward mkldnn_convolution _nnpack_spatial_convolution
    _grid_sampler_2d_cpu_fallback _grid_sampler_2d_cpu_fallback_backward _test_parallel_materialize
    linalg_lstsq
    """.split()  # noqa: SIM905
)
_TAKES_CPU_INDICES = frozenset({"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"})
_COPIES = frozenset({"copy_", "clone", "_to_copy"})


def install(library: Library, everything: Library) -> None:
    handlers: dict[OpOverload, Callable[..., Any]] = {
        aten._local_scalar_dense.default: _item,
        aten._lazy_clone.default: torch.clone,
        aten._efficientzerotensor.default: aten.zeros.default,
        aten.record_stream.default: _ignore_stream,
        **storages.KERNELS,
    }
    for function in (_item, _run, _run_any, recipes.lower_call, *storages.KERNELS.values()):
        private.hide_from_dynamo(function, callees_too=True)
    for op in private.aten_ops():
        if kernel := handlers.get(op) or _kernel_for(op):
            library.impl(op, kernel, "PrivateUse1")
    everything.fallback(_run_any, "PrivateUse1")

    for op, composite in {**cells.KERNELS, aten._has_compatible_shallow_copy_type.default: _can_swap}.items():
        private.hide_from_dynamo(composite, callees_too=True)
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            library.impl(op, composite, key)
    pinning.install(library)


def _kernel_for(op: OpOverload) -> Callable[..., Any] | None:
    name = base_name(op)
    on_cpu = private.has_kernel(op, "CPU")
    if op.is_view or torch.Tag.inplace_view in op.tags or name in _UNDECLARED_VIEWS:
        return private.cpu_kernel(op) if on_cpu and "nested" not in name else None
    if private.has_kernel(op, "CompositeImplicitAutograd"):
        return None
    if not (on_cpu or name in _CPU_ONLY_COMPOSITES or _ops.has_rule(op)):
        return None
    allow_equal = torch.Tag.pointwise in op.tags or name == "copy_"
    return _native.Kernel(op, recipes.lower_call, _run, allow_equal, name in _COPIES)


def _run_any(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return fallback.run(op, args, kwargs)


def _run(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A call that could not be recorded as it stands."""
    name, target = base_name(op), kwargs.get("device")
    stays = target is None or is_device(target)
    if target is not None and stays:
        check_index(target)

    if name == "_to_copy" and not (stays and is_device(args[0].device)):
        return transfers.move(*args, **kwargs)
    if name == "copy_" and is_device(args[0].device) != is_device(_device_of(args[1])):
        return transfers.copy_across(args[0], torch.as_tensor(args[1]))
    if op in (aten.empty.memory_format, aten.empty_strided.default):
        like = op(*args, **{**kwargs, "device": torch.device("meta")})
        return transfers.empty(like.dtype, like.shape, like.stride())
    if not stays or "empty" in name or name.startswith("_foreach_"):
        return private.cpu_kernel(op)(*args, **kwargs)  # a composite, which calls other ops
    if name in _TAKES_CPU_INDICES and is_device(args[0].device) and any(map(_is_elsewhere, args[1])):
        indices = [transfers.upload(index) if _is_elsewhere(index) else index for index in args[1]]
        return op(args[0], indices, *args[2:], **kwargs)
    if name in ("fill_", "zero_") and (distinct := _without_repeats(args[0])) is not None:
        op(distinct, *args[1:])
        return args[0]
    return fallback.run(op, args, kwargs)


def _device_of(value: torch.Tensor | complex) -> torch.device:
    """PyTorch hands a Python kernel a plain number for a tensor that it made from one."""
    return value.device if isinstance(value, torch.Tensor) else torch.device("cpu")


def _is_elsewhere(index: torch.Tensor | None) -> bool:
    return index is not None and not is_device(index.device)


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor | None:
    """An expanded tensor with each element once; None if it isn't expanded."""
    shape = [
        size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return None if shape == list(tensor.shape) else tensor.as_strided(shape, tensor.stride())


def _item(tensor: torch.Tensor) -> Any:
    return aten._local_scalar_dense.default(transfers.readable(tensor))


def _ignore_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    """The device has one stream."""


def _can_swap(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Lets `.data =` move a tensor to or from the device, so that parameters stay tied across `.to()`."""
    return all(
        (tensor.is_cpu or is_device(tensor.device))
        and tensor.layout == torch.strided
        and not tensor.is_quantized
        for tensor in (old, new)
    )
