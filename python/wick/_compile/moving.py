"""Slices at a position that changes between calls, as a decoder's place in its cache does.

A view or an update has its offset built in. A gather or a scatter takes it as a value, so that one program
serves every position.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from wick import _torch_private as private
from wick._compile import nodes
from wick._ops.lowered import TensorMeta
from wick._ops.symbols import Symbol

aten = torch.ops.aten

_READS = (aten.select.int, aten.slice.Tensor, aten.narrow.default)
_WRITES = (aten.select_scatter.default, aten.slice_scatter.default)


@dataclass(frozen=True)
class Window:
    last_position: int
    axis_size: int
    pitch: int  # row-major elements from one position to the next
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in the row-major order of the whole
    result: TensorMeta


def writes(node: Node) -> bool:
    return node.target in _WRITES


def position_of(node: Node) -> Node | None:
    """For a slicing op whose position is a variable."""
    if node.target not in (*_READS, *_WRITES) or node.kwargs or nodes.is_complex(node):
        return None
    axis, position, _, step = _bounds(node, node.args)
    return (
        position if isinstance(axis, int) and isinstance(position, Node) and isinstance(step, int) else None
    )


def _bounds(node: Node, args: Sequence[Any]) -> tuple[Any, Any, Any, Any]:
    """The axis, the position, the end or for `narrow` the length, and the step."""
    given = args[2 if writes(node) else 1 :]
    defaults: list[Any] = [0, None, None, 1]
    axis, position, end, step = [*given, *defaults[len(given) :]]
    return axis, position, end, step


def window(node: Node, args: Sequence[Any]) -> Window | None:
    """For a node with a `position_of`. `args` are its own, with a TensorMeta for each tensor."""
    whole: TensorMeta = args[0]
    axis, _, end, step = _bounds(node, args)
    axis %= len(whole.shape)
    example = nodes.example(node)
    keeps_axis = node.target not in (aten.select.int, aten.select_scatter.default)
    length = 1
    if keeps_axis and writes(node):
        length = args[1].shape[axis]
    elif keeps_axis:
        length = end if node.target is aten.narrow.default else private.expression_of(example.shape[axis])
    if not isinstance(length, int | Symbol):
        return None

    def along(numbers: Sequence[int], new: int) -> tuple[int, ...]:
        return (*numbers[:axis], *[new] * keeps_axis, *numbers[axis + 1 :])

    sizes, row_major = along(whole.shape, length), nodes.row_major(whole.shape)
    result = TensorMeta(whole.dtype, sizes, along(whole.strides, whole.strides[axis] * step))
    if writes(node):
        if args[1][:2] != result[:2] or not (nodes.is_static(example) or nodes.is_dense(whole)):
            return None
        result = nodes.meta_of(example) if nodes.is_static(example) else whole
    if min(sizes, default=1) < 1:
        return None
    last_position = whole.shape[axis] - 1 - (length - 1) * step
    strides = along(row_major, row_major[axis] * step)
    return Window(last_position, whole.shape[axis], row_major[axis], sizes, strides, result)
