"""Running an op through PyTorch's CPU kernel, on the device's own memory."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from wick import _native, _stats
from wick._device import generator, instrumentation, transfers
from wick._device.identity import current, is_device
from wick._ops.probes import leaves, map_tree
from wick._reports import events
from wick._torch_private import (
    OpOverload,
    is_recording_derivatives,
    schema_of,
    storage_use_count,
    takes_numbers_for_tensors,
)

# What these ops write to although their schemas don't say so.
_UNDECLARED_WRITES = {
    "aten::native_batch_norm": ("running_mean", "running_var"),
    "aten::batch_norm_update_stats": ("running_mean", "running_var"),
}
# Arguments that are CPU tensors whatever the device of the others.
_CPU_ARGUMENTS = frozenset({"scalars", "input_lengths", "target_lengths"})


def run(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    parameters = schema_of(op).arguments
    arguments = {**dict(zip((p.name for p in parameters), args, strict=False)), **kwargs}
    written = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
    written += _UNDECLARED_WRITES.get(schema_of(op).name, ())
    device = _device_of(arguments)
    if op.namespace == "aten":
        _check_devices(arguments, written, device)

    if not takes_numbers_for_tensors(op):
        arguments |= _rewrapped_numbers(op, arguments)

    tensors, targets = _device_tensors(arguments, list(arguments)), _device_tensors(arguments, written)
    _stats.count_fallback(op.name())
    instrumentation.count_fallback(op.name())
    if events.listeners:
        events.tell_fallback(op, args, kwargs)
    # An op without a formula has the derivative of the ops in its kernel, so autograd must see those.
    is_traced = op.namespace != "aten" and is_recording_derivatives() and any(map(_has_derivative, tensors))
    if is_traced or not all(map(_is_dense, tensors)):
        return _call_on_copies(op, arguments, tensors, targets, device)
    loans = _Loans(tensors, targets, device)
    try:
        result = _call(op, loans.on_cpu, arguments)
    except RuntimeError as error:
        if not written or "not resizable" not in str(error):
            raise
        loans.make_resizable()
        result = _call(op, loans.on_cpu, arguments)
    loans.follow_resizes()
    result = map_tree(
        loans.claim, result
    )  # drops the op's own tensors, so that `adopt` can tell who has others
    return map_tree(loans.adopt, result)


def _has_derivative(tensor: torch.Tensor) -> bool:
    return (tensor.requires_grad and torch.is_grad_enabled()) or unpack_dual(tensor).tangent is not None


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided


def _call_on_copies(
    op: OpOverload,
    arguments: Mapping[str, Any],
    tensors: Sequence[torch.Tensor],
    written: Sequence[torch.Tensor],
    device: torch.device,
) -> Any:
    copies = {id(tensor): tensor.cpu() for tensor in tensors}
    if op.namespace == "aten" and not written:  # A kernel may save for its gradient only if that is needed.
        for tensor in tensors:
            copies[id(tensor)].requires_grad_(tensor.requires_grad)
    result = _call(op, lambda leaf: copies.get(id(leaf), _cpu_for_device(leaf)), arguments)
    for tensor in written:
        copy = copies[id(tensor)]
        if not _is_dense(tensor):
            copy = copy.to(device)
            (tensor.zero_() if tensor.is_sparse else tensor).resize_as_sparse_(copy)
        elif tensor.shape != copy.shape:
            tensor.resize_(copy.shape)
        tensor.copy_(copy)

    def move_back(leaf: Any) -> Any:
        if not (isinstance(leaf, torch.Tensor) and leaf.is_cpu):
            return leaf
        for tensor in tensors:
            copy = copies[id(tensor)]
            if leaf is copy:
                return tensor
            is_alike = (
                _is_dense(copy)
                and _is_dense(leaf)
                and (copy.stride(), copy.dtype) == (tensor.stride(), leaf.dtype)
            )
            if is_alike and leaf.untyped_storage() is copy.untyped_storage():
                return tensor.as_strided(
                    leaf.shape, leaf.stride(), tensor.storage_offset() + leaf.storage_offset()
                )
        return leaf.to(device)

    return map_tree(move_back, result)


def _cpu_for_device(leaf: Any) -> Any:
    return torch.device("cpu") if isinstance(leaf, torch.device) and is_device(leaf) else leaf


def _call(op: OpOverload, stand_in: Callable[[Any], Any], arguments: Mapping[str, Any]) -> Any:
    on_cpu = {name: map_tree(stand_in, value) for name, value in arguments.items()}
    start = time.perf_counter_ns()
    result = _call_on_cpu(op, on_cpu)
    _stats.time_fallback(op.name(), start)
    return result


def _call_on_cpu(op: OpOverload, on_cpu: Mapping[str, Any]) -> Any:
    if torch.Tag.nondeterministic_seeded not in op.tags or on_cpu.get("generator") is not None:
        return op(**on_cpu)
    if any(p.name == "generator" for p in schema_of(op).arguments):
        return op(**{**on_cpu, "generator": generator.split_off()})
    with generator.as_default():
        return op(**on_cpu)


def _device_tensors(arguments: Mapping[str, Any], names: Sequence[str]) -> list[torch.Tensor]:
    found = leaves([arguments.get(name) for name in names])
    return [leaf for leaf in found if isinstance(leaf, torch.Tensor) and is_device(leaf.device)]


def _device_of(arguments: Mapping[str, Any]) -> torch.device:
    """Where the results go."""
    for leaf in leaves([*arguments.values()]):
        device = leaf.device if isinstance(leaf, torch.Tensor) else leaf
        if isinstance(device, torch.device) and is_device(device):
            return torch.device(device.type, device.index or 0)
    first = current()
    assert first is not None
    return first


def _rewrapped_numbers(op: OpOverload, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """PyTorch unwraps a tensor that it made from a number. These promote as that one would have."""
    wrapped = {}
    for p in schema_of(op).arguments:
        number = arguments.get(p.name)
        if isinstance(number, int | float | complex) and isinstance(p.type, torch.TensorType):
            dtype = torch.result_type(_device_tensors(arguments, list(arguments))[0], number)
            widest = {float: torch.float64, complex: torch.complex128}.get(type(number))
            wrapped[p.name] = torch.tensor(number, dtype=widest, device="cpu").to(dtype)
    return wrapped


def _check_devices(arguments: Mapping[str, Any], written: Sequence[str], device: torch.device) -> None:
    for name, value in arguments.items():
        for leaf in leaves(value):
            if not isinstance(leaf, torch.Tensor) or leaf.device == device or name in _CPU_ARGUMENTS:
                continue
            if not leaf.is_cpu or leaf.dim() > 0 or name in written:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, "
                    f"but found at least two devices, {device} and {leaf.device}!"
                )


def _geometry(tensor: torch.Tensor) -> tuple[int, Sequence[int], Sequence[int]]:
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


class _Loans:
    """CPU tensors that stand for the device tensors of one call. They alias one another as those do."""

    def __init__(
        self, tensors: Sequence[torch.Tensor], written: Sequence[torch.Tensor], device: torch.device
    ) -> None:
        _native.device_compute(tuple(tensors), True)
        self._device = device
        self._written = written
        self._wholes: dict[int, torch.UntypedStorage] = {}
        self._lent: dict[torch.UntypedStorage, torch.UntypedStorage] = {}  # the CPU's for the device's
        self._owners: dict[torch.UntypedStorage, torch.UntypedStorage] = {}  # the device's for the CPU's
        self._stand_ins: dict[int, torch.Tensor] = {}  # by the id of the device tensor
        self._tensors = tensors
        for index, tensor in enumerate([*written, *tensors]):
            if id(tensor) not in self._stand_ins:
                self._stand_ins[id(tensor)] = self._borrow(tensor, writable=index < len(written))

    def _borrow(self, tensor: torch.Tensor, writable: bool) -> torch.Tensor:
        if tensor.numel() == 0:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
        storage = tensor.untyped_storage()
        if storage not in self._lent:
            lent = self._lent[storage] = transfers.lend(storage, writable, self._wholes)
            self._owners[lent] = storage
        return transfers.placed_like(tensor, self._lent[storage])

    def on_cpu(self, leaf: Any) -> Any:
        return self._stand_ins.get(id(leaf), _cpu_for_device(leaf))

    def make_resizable(self) -> None:
        """Lent memory cannot grow, so what the op writes to is replaced by copies in PyTorch's."""
        for storage in {tensor.untyped_storage() for tensor in self._written} & self._lent.keys():
            self._lent[storage] = self._lent[storage].clone()
        self._stand_ins = {id(tensor): self._borrow(tensor, writable=False) for tensor in self._tensors}

    def follow_resizes(self) -> None:
        for tensor in self._written:
            stand_in = self._stand_ins[id(tensor)]
            if stand_in.untyped_storage() not in self._owners:
                tensor.resize_(stand_in.shape).as_strided_(stand_in.shape, stand_in.stride())
                if stand_in.numel() > 0:
                    tensor.copy_(stand_in)
            elif _geometry(stand_in) != _geometry(tensor):
                tensor.set_(tensor.untyped_storage(), *_geometry(stand_in))

    def claim(self, result: Any) -> Any:
        """The argument that a result is, or else a new tensor on the result's memory."""
        if not isinstance(result, torch.Tensor):
            return result
        for tensor in self._tensors:
            if self._stand_ins[id(tensor)] is result:
                return tensor
        # A kernel may have used a weight of its own.
        return result.to(self._device) if result.grad_fn else result.detach()

    def adopt(self, result: Any) -> Any:
        if not (isinstance(result, torch.Tensor) and result.is_cpu):
            return result
        if result.layout != torch.strided or result.is_quantized or result.is_nested or result.numel() == 0:
            return transfers.upload(result, self._device)
        storage = result.untyped_storage()
        if storage not in self._owners:
            # Memory that the op's author still holds could change later, so it is copied.
            is_ours = storage.resizable() and storage_use_count(storage) == 2
            is_whole = transfers.is_whole(result)
            whole = result if is_whole else torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            adopted = _native.device_upload(whole, is_ours, self._device.index)
            self._owners[storage] = adopted.untyped_storage()
            if is_whole and not (result.is_conj() or result.is_neg()):
                return adopted
        return transfers.placed_like(result, self._owners[storage])
