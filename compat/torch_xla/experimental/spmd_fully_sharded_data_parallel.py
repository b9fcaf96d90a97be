"""Fully sharded data parallelism as annotations: the weights and the output are split over one mesh axis."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torch_xla.distributed import spmd
from torch_xla.distributed.fsdp.wrap import Wrapper, recursive_wrap
from torch_xla.distributed.spmd import _placement
from wick import _device

_AXIS = "fsdp"


class SpmdFullyShardedDataParallel(Wrapper):
    """Moves the module to the device, and splits each unmarked weight along its longest dimension.

    `shard_output(output, mesh)` marks the output. By default, the batch dimension of the output, or of a
    tuple's first item, is split over `extra_data_axis` and "fsdp". The caller shards the input alike.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        mesh: spmd.Mesh | None = None,
        shard_output: Callable[[Any, spmd.Mesh], object] | None = None,
        auto_wrap_policy: Callable[..., bool] | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        extra_data_axis: str | None = None,
    ) -> None:
        mesh = _checked_mesh(mesh or spmd.get_global_mesh(), extra_data_axis)
        super().__init__(module)
        if auto_wrap_policy is not None:
            wrapper = auto_wrapper_callable or SpmdFullyShardedDataParallel
            options: dict[str, Any] = {"mesh": mesh, "extra_data_axis": extra_data_axis}
            recursive_wrap(
                module, auto_wrap_policy, functools.partial(wrapper, **options), SpmdFullyShardedDataParallel
            )
        self._orig_module = module
        self._mesh = mesh
        self._shard_output = shard_output
        self._batch_axes = (extra_data_axis, _AXIS) if extra_data_axis else _AXIS
        # One module at a time, so that the device never holds more than one's weights whole.
        for part in reversed(list(module.modules())):
            for weight in part.to(_device.register()).parameters(recurse=False):
                if not _placement.is_marked(weight):
                    spmd.mark_sharding(weight, mesh, _along_longest(weight))

    @property
    def module(self) -> nn.Module:
        return self._orig_module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self._orig_module(*args, **kwargs)
        if self._shard_output is not None:
            self._shard_output(output, self._mesh)
            return output
        batch = output[0] if isinstance(output, tuple) and output else output
        if not isinstance(batch, torch.Tensor):
            raise RuntimeError(
                f"FSDP cannot find the batch in a {type(output).__name__}; pass it a shard_output"
            )
        spmd.mark_sharding(batch, self._mesh, (self._batch_axes, *[None] * batch.dim())[: batch.dim()])
        return output


def _checked_mesh(mesh: spmd.Mesh | None, extra_data_axis: str | None) -> spmd.Mesh:
    if mesh is None:
        raise ValueError("FSDP needs a mesh: pass one, or call set_global_mesh first")
    if _AXIS not in (mesh.axis_names or ()):
        raise ValueError(f"The mesh must have an axis named '{_AXIS}', but its axes are {mesh.axis_names}")
    if extra_data_axis and extra_data_axis not in (mesh.axis_names or ()):
        raise ValueError(
            f"The provided {extra_data_axis} axis is not in the mesh. Its axes are {mesh.axis_names}"
        )
    return mesh


def _along_longest(weight: torch.Tensor) -> tuple[str | None, ...]:
    longest = max(range(weight.dim()), key=weight.size, default=None)
    return tuple(_AXIS if dim == longest else None for dim in range(weight.dim()))
