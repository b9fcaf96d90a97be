"""`torch.distributed` on device tensors: the group's CPU backend works on the device's own memory.

A collective copies nothing, except for strided and overlapping views.
"""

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
# One tensor holds all ranks' parts, stacked or concatenated. Gloo takes only the latter.
_FLAT = frozenset(
    {
        *("_allgather_base_", "allgather_into_tensor_coalesced_", "gather_into_tensor_"),
        *("_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    }
)


def install(library: Library) -> None:
    for name, op in private.collective_ops().items():
        kernel = _kernel(name, op)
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
    wholes: dict[int, torch.UntypedStorage] = {}

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if not is_device(tensor.device):
            return tensor
        if tensor.numel() == 0:
            return torch.empty_like(tensor, device="cpu")
        return transfers.placed_like(tensor, transfers.lend(tensor.untyped_storage(), True, wholes))

    return [stand_in(tensor) for tensor in tensors]


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves([tree]) if isinstance(leaf, torch.Tensor)]


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Of two contiguous tensors."""
    return -first.nbytes < first.data_ptr() - second.data_ptr() < second.nbytes


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _operands(name: str, tensors: Sequence[torch.Tensor], output_count: int) -> list[torch.Tensor]:
    """What the backend works on. It takes a tensor for a block of memory that overlaps no other."""
    if name.startswith("recv"):  # nothing could unpack a copy later; the backend refuses a strided tensor
        return list(tensors)
    if not output_count and name == "reduce_":  # Gloo leaves partial sums there
        return list(map(_packed, tensors))
    operands = [tensor if tensor.is_contiguous() else _packed(tensor) for tensor in tensors]
    outputs = operands[:output_count]
    return outputs + [
        _packed(operand) if any(_overlap(operand, output) for output in outputs) else operand
        for operand in operands[output_count:]
    ]


def _kernel(name: str, op: private.OpOverload) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        # The first argument holds the results, and an op returns it, its work or both.
        only_reads = name == "send" or (name == "reduce_" and private.rank_in(args[1]) != args[3])
        output_count = 0 if only_reads else len(_tensors_in(args[0]))
        lent = borrow(_tensors_in(args))
        operands = _operands(name, lent, output_count)
        given = iter([operand.view(-1) for operand in operands] if name in _FLAT else operands)
        result = op(*map_tree(lambda leaf: next(given) if isinstance(leaf, torch.Tensor) else leaf, args))
        if result is None or name in _POINT_TO_POINT:
            return result
        copied = [pair for pair in zip(lent[:output_count], operands, strict=False) if pair[0] is not pair[1]]
        has_outputs = isinstance(result, tuple)
        is_for_reducer = not copied and private.is_backward_entry(sys._getframe().f_back)
        work = _on_device(result[1] if has_outputs else result, args[0], is_for_reducer)
        for output, copy in copied:
            output.copy_(copy)
        return (args[0], work) if has_outputs else work

    return run


def _on_device(boxed_work: Any, outputs: Any, is_for_reducer: bool) -> Any:
    """A work whose future has the device's tensors.

    Such a work reports a failure only through that future, so it is left running only for
    DistributedDataParallel's reducer, which reads it, and goes on with the backward pass meanwhile.
    """
    work = private.unboxed_work(boxed_work)
    value = _tensors_in(outputs)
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
