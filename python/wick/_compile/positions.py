"""Integers that change between calls and shape nothing, as a decoder's place in its cache does.

Some ops take such a number in a form that would build it into a program. This gives them a form in which it
is data, so that one program serves every value.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from wick import _torch_private as private
from wick._compile import nodes

aten = torch.ops.aten


def make_data(graph: Graph) -> None:
    candidates = [
        node
        for node in graph.nodes
        if nodes.is_tensor(node)
        and node.target in _REWRITES
        and any(map(nodes.is_number, node.all_input_nodes))
    ]
    sizes = nodes.size_symbols(graph.nodes) if candidates else set()
    for node in candidates:
        numbers = [nodes.example(source) for source in node.all_input_nodes]
        tensors = nodes.tensors_in([*numbers, nodes.example(node)])
        is_known = all(
            nodes.is_plain(x) and all(map(nodes.has_hint, (*x.shape, *x.stride()))) for x in tensors
        )
        is_positional = not node.kwargs or _REWRITES[node.target] is _arange
        if is_known and is_positional and not private.symbols_in(numbers) <= sizes:
            with graph.inserting_before(node):
                _REWRITES[node.target](node, *node.args)


def _value(argument: Any) -> Any:
    return nodes.example(argument) if isinstance(argument, Node) else argument


def _length(node: Node, start: Any, end: Any, size: int | torch.SymInt) -> Node | int | None:
    """`end - start`, if in every call that is the size."""
    if not all(isinstance(_value(bound), int | torch.SymInt) for bound in (start, end)):
        return None
    if not nodes.is_same_number(_value(end) - _value(start), size):
        return None
    known = private.expression_of(size)
    return known if isinstance(known, int) else nodes.emit(node, operator.sub, end, start)


def _indices(node: Node, x: Node, axis: int) -> tuple[Node, Node | int]:
    """The numbers below that size of `x`, and the size."""
    size = private.expression_of(nodes.example(x).shape[axis])
    if not isinstance(size, int):
        size = nodes.emit(node, aten.sym_size.int, x, axis % nodes.example(x).dim())
    return nodes.emit(node, aten.arange.default, size, device=nodes.device_of(x)), size


def _slice(node: Node, x: Node, axis: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> None:
    """`moving` needs to be told a length that is not static."""
    if step == 1 and isinstance(start, Node):
        length = _length(node, start, end, nodes.example(node).shape[axis])
        if isinstance(length, Node):
            node.target, node.args = aten.narrow.default, (x, axis, start, length)


def _arange(node: Node, start: Any, end: Any, step: Any = 1) -> None:
    example = nodes.example(node)
    if step == 1 and example.dtype == torch.int64:
        length = _length(node, start, end, example.shape[0])
        if length is not None:
            numbers = nodes.emit(node, aten.arange.default, length, device=example.device)
            nodes.replace_if_alike(node, nodes.emit(node, aten.add.Tensor, numbers, start))


def _roll(node: Node, x: Node, shifts: list[Any], axes: Any = ()) -> None:
    if len(axes) != len(shifts) or not nodes.hint(nodes.example(x).numel()):
        return
    for shift, axis in zip(shifts, axes, strict=True):
        indices, size = _indices(node, x, axis)
        shifted = nodes.emit(node, aten.sub.Tensor, indices, shift)
        sources = nodes.emit(node, aten.remainder.Scalar, shifted, size)
        x = nodes.emit(node, aten.index_select.default, x, axis, sources)
    nodes.replace_if_alike(node, x)


def _triangle(node: Node, x: Node, diagonal: Any = 0) -> None:
    rows = nodes.emit(node, aten.unsqueeze.default, _indices(node, x, -2)[0], 1)
    above = nodes.emit(node, aten.sub.Tensor, _indices(node, x, -1)[0], rows)
    outside = aten.lt.Scalar if node.target is aten.triu.default else aten.gt.Scalar
    is_outside = nodes.emit(node, outside, above, diagonal)
    nodes.replace_if_alike(node, nodes.emit(node, aten.masked_fill.Scalar, x, is_outside, 0))


_REWRITES: dict[Any, Any] = {
    aten.slice.Tensor: _slice,
    aten.arange.start: _arange,
    aten.arange.start_step: _arange,
    aten.roll.default: _roll,
    aten.tril.default: _triangle,
    aten.triu.default: _triangle,
}
