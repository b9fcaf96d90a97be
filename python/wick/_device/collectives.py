"""`torch.distributed` on device tensors: the group's CPU backend works on the device's own memory."""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.library import Library
from torch.nn.parallel import DistributedDataParallel

from wick import _native
from wick import _torch_private as private
from wick._device import pinning, transfers
from wick._device.identity import is_device
from wick._ops.probes import leaves, map_tree
from wick._patches import Patch

# These must return before the other side calls its own.
_POINT_TO_POINT = frozenset({"send", "recv_", "recv_any_source_"})


def install(library: Library) -> None:
    for name, op in private.collective_ops().items():
        kernel = _kernel(op, waits=name not in _POINT_TO_POINT)
        private.hide_from_dynamo(kernel, callees_too=True)
        # PyTorch has kernels under the device's own key, which look for a backend that handles its memory.
        with warnings.catch_warnings(action="ignore"):  # PyTorch 2.13 warns of this despite the flag
            Patch.COLLECTIVES.call(library.impl, name, kernel, "PrivateUse1", allow_override=True)
    _prepare_for_unused_parameters()


def _prepare_for_unused_parameters() -> None:
    """To search for those, DistributedDataParallel's C++ asks for pinned memory on any custom device."""
    original = DistributedDataParallel.__init__

    @functools.wraps(original)
    def initialize(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if is_device(self.device) and (self.find_unused_parameters or self.static_graph):
            pinning.allow_pinned_empty_like()

    Patch.DATA_PARALLEL.set(DistributedDataParallel, "__init__", initialize)


def borrow(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """CPU tensors on the same memory. Writes through them must be done before the device's are next used."""
    _native.device_compute(tuple(tensors), True)
    lent: dict[int, torch.UntypedStorage] = {}

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if not is_device(tensor.device):
            return tensor
        if tensor.numel() == 0:
            return torch.empty_like(tensor, device="cpu")
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in lent:
            lent[storage.data_ptr()] = transfers.lend(storage, writable=True)
        return transfers.placed_like(tensor, lent[storage.data_ptr()])

    return [stand_in(tensor) for tensor in tensors]


def _kernel(op: private.OpOverload, waits: bool) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        tensors = [leaf for leaf in leaves(args) if isinstance(leaf, torch.Tensor)]
        stand_ins = iter(borrow(tensors))
        result = op(*map_tree(lambda leaf: next(stand_ins) if isinstance(leaf, torch.Tensor) else leaf, args))
        if result is None or not waits:
            return result
        # The first argument holds the results, and an op returns it, its work or both.
        has_outputs = isinstance(result, tuple)
        is_for_reducer = private.is_backward_entry(sys._getframe().f_back)
        work = _on_device(result[1] if has_outputs else result, args[0], is_for_reducer)
        return (args[0], work) if has_outputs else work

    return run


def _on_device(boxed_work: Any, outputs: Any, is_for_reducer: bool) -> Any:
    """A work whose future has the device's tensors.

    Such a work reports a failure only through that future, so it is left running only for
    DistributedDataParallel's reducer, which reads it, and goes on with the backward pass meanwhile.
    """
    work = private.unboxed_work(boxed_work)
    value = [leaf for leaf in leaves([outputs]) if isinstance(leaf, torch.Tensor)]
    if work is not None and is_for_reducer:
        return private.boxed_work_of(work.get_future().then(functools.partial(_unless_failed, value)))
    if work is not None:
        work.wait()
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(value)
    return private.boxed_work_of(future)


def _unless_failed(value: list[torch.Tensor], done: torch.futures.Future[Any]) -> list[torch.Tensor]:
    done.value()
    return value
