"""Marking tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from torch_xla import runtime
from torch_xla.distributed.spmd import _manual, _placement
from torch_xla.distributed.spmd.mesh import (
    HybridMesh,
    Mesh,
    MeshError,
    get_1d_mesh,
    get_global_mesh,
    set_global_mesh,
)
from torch_xla.distributed.spmd.xla_sharded_tensor import ShardingType, XLAShard, XLAShardedTensor
from wick import _native, spmd
from wick._device import is_device
from wick._torch_private import tree_map
from wick.spmd import _marks, _shards

__all__ = [
    "HybridMesh",
    "MarkShardingFunction",
    "Mesh",
    "PartitionSpec",
    "ShardingSpec",
    "ShardingType",
    "XLAPatchedLinear",
    "XLAShard",
    "XLAShardedTensor",
    "annotate_custom_sharding",
    "apply_backward_optimization_barrier",
    "apply_xla_patch_to_nn_linear",
    "clear_sharding",
    "disable_manual_sharding",
    "enable_manual_sharding",
    "get_1d_mesh",
    "get_global_mesh",
    "mark_sharding",
    "mark_sharding_with_gradients",
    "set_global_mesh",
    "shard_as",
    "unwrap_sharded_tensor",
    "wrap_as_sharded_tensor",
    "wrap_if_sharded",
    "xla_patched_nn_linear_forward",
]

PartitionSpec = Sequence[Any]
AnyModule = TypeVar("AnyModule", bound=nn.Module)


def wrap_as_sharded_tensor(t: torch.Tensor) -> XLAShardedTensor:
    return t if isinstance(t, XLAShardedTensor) else XLAShardedTensor(t)


def unwrap_sharded_tensor(t: torch.Tensor) -> torch.Tensor:
    return t.global_tensor if isinstance(t, XLAShardedTensor) else t


def wrap_if_sharded(x: Any) -> Any:
    is_sharded = isinstance(x, torch.Tensor) and _placement.known_sharding(unwrap_sharded_tensor(x))
    return wrap_as_sharded_tensor(x) if is_sharded else x


def mark_sharding(
    t: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec, use_dynamo_custom_op: bool = False
) -> Any:
    """Marks `t` itself, and returns it as an XLAShardedTensor; inside compiled code, as it is."""
    if torch.compiler.is_compiling():
        return spmd.mark_sharding(t, mesh._mesh, partition_spec)
    tensor = unwrap_sharded_tensor(t)
    _placement.refuse_another_mark(tensor, _placement.number_of(mesh, partition_spec, tensor.shape))
    if not is_device(tensor.device):
        raise RuntimeError(f"Input tensor is not an XLA tensor: it is on {tensor.device}")
    if not runtime.is_spmd():
        runtime.use_spmd()
    spmd.mark_sharding(tensor, mesh._mesh, partition_spec)
    return _as_marked(t)


def _as_marked(t: torch.Tensor) -> Any:
    """A tracer's tensor cannot be given another class."""
    return t if torch.compiler.is_compiling() or _shards.is_traced(t) else wrap_as_sharded_tensor(t)


def mark_sharding_with_gradients(t: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> torch.Tensor:
    """In Wick, every mark holds for the gradient too."""
    mark_sharding(t, mesh, partition_spec)
    return t


class MarkShardingFunction:
    apply = staticmethod(mark_sharding_with_gradients)


def annotate_custom_sharding(t: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> Any:
    """As `mark_sharding`, but it replaces an earlier mark."""
    spmd.mark_sharding(unwrap_sharded_tensor(t), mesh._mesh, partition_spec)
    return _as_marked(t)


def clear_sharding(t: torch.Tensor) -> torch.Tensor:
    return spmd.clear_sharding(unwrap_sharded_tensor(t))


def shard_as(a: Any, b: Any) -> tuple[Any, Any]:
    """Copies of two nests of one structure, in which each pair of tensors is split alike: as the one with a
    mark, or else as the compiler splits the first."""
    pairs = tree_map(_Alike, a, b)
    return tree_map(lambda pair: pair.copies[0], pairs), tree_map(lambda pair: pair.copies[1], pairs)


class _Alike:
    def __init__(self, *pair: Any) -> None:
        self.copies = [each if each is None else unwrap_sharded_tensor(each).clone() for each in pair]
        if len({None if each is None else each.shape for each in pair}) > 1:
            raise ValueError("shard_as needs tensors of one shape in each place, or None in both")
        tensors = [each for each in self.copies if each is not None]
        for model in sorted(tensors, key=_placement.is_marked, reverse=True):
            if spmd.sharding_of(model):
                number = _native.spmd_state(model)[1]
                for each in tensors:
                    _marks.mark(each, number)
                return


def _chosen(mesh: Mesh | None) -> Mesh:
    if (mesh := mesh or get_global_mesh()) is None:
        raise ValueError("manual sharding needs a mesh: pass one, or call set_global_mesh first")
    return mesh


def enable_manual_sharding(
    t: torch.Tensor, partition_spec: PartitionSpec, *, mesh: Mesh | None = None
) -> Any:
    """Each device's padded shard of `t`. Ops on it act on each shard alone, and `xm`'s `all_reduce`,
    `all_gather` and `reduce_scatter` among the devices."""
    return _manual.enter(unwrap_sharded_tensor(t), _chosen(mesh), partition_spec)


def disable_manual_sharding(
    t: torch.Tensor, partition_spec: PartitionSpec, full_shape: Sequence[int], *, mesh: Mesh | None = None
) -> XLAShardedTensor:
    """The tensor whose shards these are."""
    return wrap_as_sharded_tensor(
        _manual.leave(unwrap_sharded_tensor(t), _chosen(mesh), partition_spec, full_shape)
    )


@dataclass
class ShardingSpec:
    """How a loader shards the tensors of a batch. With `minibatch`, each process loads only its own rows."""

    mesh: Mesh
    partition_spec: PartitionSpec
    minibatch: bool | None = False

    def __post_init__(self) -> None:
        _placement.number_of(self.mesh, self.partition_spec, [1] * len(self.partition_spec))

    def can_apply(self, t: torch.Tensor) -> bool:
        return t.dim() == len(self.partition_spec)

    def apply(self, t: torch.Tensor) -> None:
        """Marks a device tensor. A minibatch grows into the batch of all processes."""
        if not self.can_apply(t):
            raise MeshError(
                f"the spec {tuple(self.partition_spec)} does not fit a tensor of shape {tuple(t.shape)}"
            )
        if self.minibatch:
            t.data = _placement.from_minibatch(t, self.mesh, self.partition_spec)
        mark_sharding(t, self.mesh, self.partition_spec)


# XLA needs the rest to keep shardings through a linear layer's reshapes, and to stop its scheduler from
# gathering every layer at once. Wick's partitioner does both by itself.


class XLAPatchedLinear:
    apply = staticmethod(nn.functional.linear)


def xla_patched_nn_linear_forward(m: nn.Linear, input: torch.Tensor) -> torch.Tensor:
    return nn.functional.linear(input, m.weight, m.bias)


def apply_xla_patch_to_nn_linear(
    module: AnyModule, patched_function: Callable[..., torch.Tensor] = xla_patched_nn_linear_forward
) -> AnyModule:
    """Has each linear layer call `patched_function(layer, input)`."""
    if patched_function is not xla_patched_nn_linear_forward:
        for layer in module.modules():
            if isinstance(layer, nn.Linear):
                layer.forward = patched_function.__get__(layer)  # type: ignore[method-assign]
    return module


def apply_backward_optimization_barrier(m: nn.Module) -> None:
    """Wick computes gradients in the order of the backward pass, which is all that the barrier asks."""
