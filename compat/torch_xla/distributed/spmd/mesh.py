"""Meshes, with the attributes that PyTorch/XLA gives them."""

import ast
import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy

from wick import spmd


class MeshError(ValueError, AssertionError):
    """A bad mesh or spec, which PyTorch/XLA reports by assertions."""


@contextmanager
def as_mesh_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise MeshError(*error.args) from None


class Mesh:
    def __init__(
        self, device_ids: Iterable[int], mesh_shape: Iterable[int], axis_names: Iterable[str] | None = None
    ) -> None:
        with as_mesh_errors():
            self._mesh = spmd.Mesh(device_ids, mesh_shape, axis_names)
        self.device_ids = numpy.array(self._mesh.device_ids)
        self.mesh_shape = self._mesh.shape
        self.axis_names = self._mesh.axis_names

    def size(self) -> int:
        return math.prod(self.mesh_shape)

    def shape(self) -> OrderedDict[str | int, int]:
        """The sizes by axis name, or by number if the axes have no names."""
        return OrderedDict(zip(self.axis_names or range(len(self.mesh_shape)), self.mesh_shape, strict=True))

    def get_logical_mesh(self) -> Any:
        return self.device_ids.reshape(self.mesh_shape)

    def get_axis_name_idx(self, name: str) -> int | None:
        return self.axis_names.index(name) if self.axis_names and name in self.axis_names else None

    def get_op_sharding(self, partition_spec: Sequence[Any]) -> "OpSharding":
        return OpSharding(self, tuple(partition_spec))

    def __str__(self) -> str:
        ids, shape, names = list(self._mesh.device_ids), self.mesh_shape, self.axis_names
        return str({"device_ids": ids, "mesh_shape": shape, "axis_names": names})

    @classmethod
    def from_str(cls, mesh_str: str) -> "Mesh | None":
        """The mesh that `str` spells so, or None."""
        try:
            return Mesh(**ast.literal_eval(mesh_str))
        except (ValueError, SyntaxError, TypeError):
            return None


class HybridMesh(Mesh):
    """Each axis is `dcn_mesh_shape` machines of `ici_mesh_shape` devices. A machine's ids are consecutive."""

    def __init__(
        self,
        *,
        ici_mesh_shape: Sequence[int],
        dcn_mesh_shape: Sequence[int] | None = None,
        axis_names: Iterable[str] | None = None,
    ) -> None:
        inner, rank = tuple(ici_mesh_shape), len(ici_mesh_shape)
        outer = tuple(dcn_mesh_shape or (1,) * rank)
        if len(outer) != rank:
            raise MeshError(f"ici_mesh_shape {inner} and dcn_mesh_shape {outer} differ in length")
        ids = numpy.arange(math.prod(outer + inner)).reshape(outer + inner)
        interleaved = ids.transpose([axis + side for axis in range(rank) for side in (0, rank)])
        super().__init__(interleaved.flatten(), map(math.prod, zip(outer, inner, strict=True)), axis_names)
        self.ici_mesh_shape, self.dcn_mesh_shape = inner, outer


class OpSharding:
    """A spec with its mesh."""

    def __init__(self, mesh: Mesh, partition_spec: tuple[Any, ...]) -> None:
        self.mesh, self.partition_spec = mesh, partition_spec


_global_mesh: Mesh | None = None


def set_global_mesh(mesh: Mesh | None) -> None:
    global _global_mesh
    _global_mesh = mesh


def get_global_mesh() -> Mesh | None:
    return _global_mesh


def get_1d_mesh(axis_name: str | None = None) -> Mesh:
    count = spmd.device_count()
    return Mesh(range(count), (count,), None if axis_name is None else (axis_name,))
