"""The ops that address a tensor's storage. A value of the IR has none, but where eager's tensor would fill
its storage, that storage is a permutation of the value."""

from collections.abc import Sequence

import torch

from wick import _native
from wick._compile import nodes
from wick._ops.lowered import TensorMeta
from wick._ops.symbols import Graph

aten = torch.ops.aten

READS = (aten.as_strided.default, aten.as_strided_copy.default)
OPS = (*READS, aten.as_strided_scatter.default)

_VIEW = _native.OPS.index("view")
_UPDATE = _native.OPS.index("update")


def read(
    graph: Graph,
    base: int,
    meta: TensorMeta,
    sizes: Sequence[int],
    strides: Sequence[int],
    offset: int,
) -> int:
    """as_strided. A window that leaves the base is a ValueError."""
    return graph.add(_VIEW, [_storage(graph, base, meta)], [offset, *sizes, *strides])


def write(graph: Graph, base: int, meta: TensorMeta, source: int, strides: Sequence[int], offset: int) -> int:
    """as_strided_scatter. A window that leaves the base, or overlaps itself, is a ValueError."""
    storage = graph.add(_UPDATE, [_storage(graph, base, meta), source], [offset, *strides])
    return graph.add(_VIEW, [storage], [0, *meta.shape, *meta.strides])


def _storage(graph: Graph, base: int, meta: TensorMeta) -> int:
    """The value whose row-major order is the order of eager's memory."""
    row_major = nodes.row_major(meta.shape)
    axes = nodes.axis_order(meta)[::-1]
    return graph.add(_VIEW, [base], [0, *(meta.shape[a] for a in axes), *(row_major[a] for a in axes)])
