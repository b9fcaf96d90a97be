"""`torch.ops.xla.dynamo_mark_sharding`: a mark whose mesh and spec are plain arguments."""

import torch

from wick.spmd import _marks, _mesh


def _mark(
    tensor: torch.Tensor, device_ids: list[int], mesh_shape: list[int], axis_names: str, partition_spec: str
) -> torch.Tensor:
    mesh = _mesh.Mesh(device_ids, mesh_shape, _mesh.parse(axis_names, "axis_names"))
    _marks.mark(tensor, _mesh.resolve(mesh, _mesh.parse(partition_spec, "partition_spec"), tensor.shape))
    return tensor


_library = torch.library.Library("xla", "FRAGMENT")
_library.define(
    "dynamo_mark_sharding(Tensor input, int[] device_ids, int[] mesh_shape, str axis_names, "
    "str partition_spec) -> Tensor"
)
_library.impl("dynamo_mark_sharding", _mark, "CompositeImplicitAutograd")
torch.fx.node.has_side_effect(torch.ops.xla.dynamo_mark_sharding)
torch.fx.node.has_side_effect(torch.ops.xla.dynamo_mark_sharding.default)
