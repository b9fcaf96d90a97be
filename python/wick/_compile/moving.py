"""Slices at a position that changes between calls, as a decoder's place in its cache does.

A view or an update has its offset built in. A gather or a scatter takes it as a value, so that one program
serves every position.
"""

from dataclasses import dataclass

import torch
from torch.fx import Node

from wick import _native
from wick._compile import nodes
from wick._ops.lowered import TensorMeta

aten = torch.ops.aten

_GATHER = _native.OPS.index("gather")
_SCATTER = _native.OPS.index("scatter")

_READS = (aten.select.int, aten.slice.Tensor)
_WRITES = (aten.select_scatter.default, aten.slice_scatter.default)


@dataclass(frozen=True)
class Window:
    position: Node
    last_position: int
    pitch: int  # row-major elements from one position to the next
    source: Node | None  # what is written, unless the window is read
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in the row-major order of the whole

    def read(self, graph: _native.Graph, whole: int, offset: int) -> int:
        return graph.add(_GATHER, [whole, offset], [0, *self.sizes, *self.strides])

    def write(self, graph: _native.Graph, whole: int, source: int, offset: int) -> int:
        return graph.add(_SCATTER, [whole, source, offset], [False, 0, *self.strides])


def window(node: Node) -> Window | None:
    """The window of a slicing op whose position is a variable and whose shapes are not."""
    if node.target not in (*_READS, *_WRITES) or node.kwargs:
        return None
    source, arguments = (None, node.args[1:]) if node.target in _READS else (node.args[1], node.args[2:])
    given = dict(zip(("axis", "position", "end", "step"), arguments, strict=False))
    axis, position, step = given.get("axis"), given.get("position"), given.get("step", 1)
    if not (isinstance(axis, int) and isinstance(position, Node) and isinstance(step, int)):
        return None
    assert isinstance(source, Node | None)
    whole, part = nodes.example(nodes.first_input(node)), nodes.example(source or node)
    if not (nodes.is_static(whole) and nodes.is_static(part) and part.numel() and part.dtype == whole.dtype):
        return None
    return _window(nodes.meta_of(whole), tuple(part.shape), axis % whole.dim(), position, step, source)


def _window(
    whole: TensorMeta, sizes: tuple[int, ...], axis: int, position: Node, step: int, source: Node | None
) -> Window:
    row_major = nodes.row_major(whole.shape)
    keeps_axis = len(sizes) == len(whole.shape)
    along = [row_major[axis] * step] if keeps_axis else []
    reach = (sizes[axis] - 1) * step if keeps_axis else 0
    strides = (*row_major[:axis], *along, *row_major[axis + 1 :])
    return Window(position, whole.shape[axis] - 1 - reach, row_major[axis], source, sizes, strides)
