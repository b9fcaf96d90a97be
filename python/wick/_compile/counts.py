"""Ops whose result's size depends on data: nonzero, masks, unique, repeats and non-maximum suppression.

Each becomes a count, which one program computes and hands to Python, and the op's form that is told its size,
which the next program is specialised for.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from wick._compile import nodes
from wick._ops import registry
from wick._ops.runs import collapse_runs, find_runs
from wick._ops.suppression import nms_mask

aten = torch.ops.aten


def make_explicit(graph: Graph) -> None:
    rewriter = _Rewriter()
    rewrites: dict[Any, Callable[..., None]] = {
        aten.nonzero.default: rewriter.nonzero,
        aten.masked_select.default: rewriter.masked_select,
        aten.index.Tensor: rewriter.index,
        aten.index_put.default: rewriter.index_put,
        aten.repeat_interleave.Tensor: rewriter.repeat_interleave,
        **dict.fromkeys(map(registry.aten, ("_unique", "_unique2", "unique_consecutive")), rewriter.unique),
    }
    if hasattr(torch.ops.torchvision, "nms"):
        rewrites[torch.ops.torchvision.nms.default] = rewriter.nms
    for node in [node for node in graph.nodes if node.target in rewrites and nodes.example(node) is not None]:
        if all(map(nodes.is_plain, nodes.tensors_in([*map(nodes.example, (node, *node.all_input_nodes))]))):
            with graph.inserting_before(node):
                rewrites[node.target](node, *node.args)


def _emit(like: Node, op: Any, args: tuple[Any, ...], example: Any, **kwargs: Any) -> Node:
    node = like.graph.call_function(op, args, kwargs)
    node.meta.update(val=example, stack_trace=like.meta.get("stack_trace"))
    return node


def _new(like: Node, shape: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    example: Any = nodes.example(like)
    with example.fake_mode:
        return example.new_empty(shape, dtype=dtype)  # type: ignore[no-any-return]


def _items(node: Node) -> list[Node]:
    return [_emit(node, operator.getitem, (node, i), each) for i, each in enumerate(nodes.example(node))]


def _count(x: Node, size: torch.SymInt) -> Node:
    """How many elements are not zero. `size` is the count's example."""
    total = _emit(x, aten.count_nonzero.default, (x,), _new(x, ()))
    return _emit(x, aten._local_scalar_dense.default, (total,), size)


def _unknown_size(node: Node) -> torch.SymInt | None:
    """The first of the result's sizes that depends on data."""
    return next((size for size in nodes.example(node).shape if not nodes.has_hint(size)), None)


def _is_mask(index: Node | None) -> bool:
    return index is not None and nodes.example(index).dtype == torch.bool and nodes.example(index).dim() > 0


def _masks_fit(x: Node, indices: list[Node | None]) -> bool:
    """Eager checks this, and for a write the trace does not."""
    sizes = list(nodes.example(x).shape)
    for index in indices:
        shape = nodes.example(index).shape if index and _is_mask(index) else sizes[:1]
        if len(shape) > len(sizes) or not all(map(nodes.is_same_number, shape, sizes)):
            return False
        del sizes[: len(shape)]
    return True


def _become(node: Node, op: Any, *args: Any, **kwargs: Any) -> None:
    node.target, node.args, node.kwargs = op, args, kwargs


def _read_size_from(count: Node, node: Node) -> None:
    """Checks of the node's size can then be made before the program that computes it."""
    for user in [user for user in node.users if user.target is aten.sym_size.int]:
        if nodes.is_same_number(nodes.example(user), nodes.example(count)):
            user.replace_all_uses_with(count)
            node.graph.erase_node(user)


class _Rewriter:
    def __init__(self) -> None:
        self._hits: dict[Node, tuple[Node, Node]] = {}

    def _count_and_hits(self, x: Node, size: torch.SymInt) -> tuple[Node, Node]:
        """The count, and a row of indices for each of those elements."""
        if x not in self._hits:
            count, rows = _count(x, size), _new(x, (size, nodes.example(x).dim()))
            self._hits[x] = count, _emit(x, aten.nonzero_static.default, (x,), rows, size=count)
        return self._hits[x]

    def _without_masks(self, indices: list[Node | None], size: torch.SymInt) -> list[Node | None]:
        expanded: list[Node | None] = []
        for index in indices:
            if index is None or not _is_mask(index):
                expanded.append(index)
                continue
            hits, column = self._count_and_hits(index, size)[1], _new(index, (size,))
            expanded += [
                _emit(hits, aten.select.int, (hits, 1, i), column) for i in range(nodes.example(index).dim())
            ]
        return expanded

    def nonzero(self, node: Node, x: Node) -> None:
        size, rank = _unknown_size(node), nodes.example(x).dim()
        if size is not None and rank:
            count, hits = self._count_and_hits(x, size)
            # Eager lays it out by columns.
            room = _emit(
                x, aten.new_empty_strided.default, (hits, [count, rank], [1, count]), nodes.example(node)
            )
            _become(node, aten.copy.default, room, hits)
            _read_size_from(count, node)

    def index(self, node: Node, x: Node, indices: list[Node | None]) -> None:
        size, given = _unknown_size(node), [index for index in indices if index is not None]
        if size is not None and any(map(_is_mask, given)):
            _become(node, aten.index.Tensor, x, self._without_masks(indices, size))

    def index_put(self, node: Node, x: Node, indices: list[Node | None], values: Node, *rest: Any) -> None:
        """One value for all hits needs no count."""
        size = _unknown_size(values)
        if size is not None and any(map(_is_mask, indices)) and _masks_fit(x, indices):
            _become(node, node.target, x, self._without_masks(indices, size), values, *rest, **node.kwargs)

    def masked_select(self, node: Node, x: Node, mask: Node) -> None:
        size = _unknown_size(node)
        if size is None or nodes.example(mask).dtype != torch.bool:
            return
        shapes = nodes.example(x).shape, nodes.example(mask).shape
        if len(shapes[0]) != len(shapes[1]) or not all(map(nodes.is_same_number, *shapes)):
            if not all(map(nodes.has_hint, (*shapes[0], *shapes[1]))):
                return
            anywhere = nodes.emit(x, aten.ones_like.default, x, dtype=torch.bool)
            x, mask = (
                nodes.emit(x, aten.where.self, mask, x, x),
                nodes.emit(x, aten.logical_and.default, mask, anywhere),
            )
        _become(node, aten.index.Tensor, _flat(x), self._without_masks([_flat(mask)], size))

    def repeat_interleave(self, node: Node, repeats: Node) -> None:
        size = _unknown_size(node)
        if size is not None and node.kwargs.get("output_size") is None:
            total = _emit(repeats, aten.sum.default, (repeats,), _new(repeats, ()))
            count = _emit(repeats, aten._local_scalar_dense.default, (total,), size)
            _become(node, node.target, repeats, output_size=count)
            _read_size_from(count, node)

    def unique(self, node: Node, x: Node, *options: Any) -> None:
        """It gives values, an inverse and counts. Those that are not asked for have no elements."""
        sorts, given, (values, *_) = (
            node.target is not aten.unique_consecutive.default,
            nodes.example(x),
            nodes.example(node),
        )
        has_dim = not sorts and (options[2:] or (node.kwargs.get("dim"),))[0] is not None
        if has_dim or given.is_complex() or nodes.has_hint(size := values.shape[0]):
            return
        line = (given.numel(),)
        examples = _new(x, line, given.dtype), _new(x, line, torch.bool), _new(x, given.shape)
        ordered, starts, inverse = _items(_emit(node, find_runs, (x, sorts), examples))
        count = _count(starts, size)
        runs = _items(_emit(node, collapse_runs, (ordered, starts, count), (values, _new(x, (size,)))))
        for user in [*node.users]:
            result = (runs[0], inverse, runs[1])[user.args[1]]  # type: ignore[index]
            if nodes.is_same_number(nodes.example(user).numel(), 0):
                result = _emit(
                    node, aten.new_empty.default, (inverse, [*nodes.example(user).shape]), nodes.example(user)
                )
            user.replace_all_uses_with(result)
            node.graph.erase_node(user)
            _read_size_from(count, result)
        node.graph.erase_node(node)

    def nms(self, node: Node, boxes: Node, scores: Node, threshold: Any) -> None:
        size, ranked = _unknown_size(node), nodes.example(scores)
        dtypes = {nodes.example(boxes).dtype, ranked.dtype}
        if size is not None and dtypes in ({torch.float32}, {torch.float64}):
            mask, positions = _new(scores, ranked.shape, torch.bool), _new(scores, ranked.shape)
            stays = _emit(node, nms_mask, (boxes, scores, None, threshold), mask)
            both = _new(scores, ranked.shape, ranked.dtype), positions
            ranking = _emit(node, aten.sort.stable, (scores,), both, stable=True, descending=True)
            order = _emit(node, operator.getitem, (ranking, 1), positions)
            hits = _emit(node, aten.index.Tensor, (stays, [order]), mask)
            _become(node, aten.index.Tensor, order, self._without_masks([hits], size))
            _read_size_from(self._hits[hits][0], node)


def _flat(x: Node) -> Node:
    example = nodes.example(x)
    dense = _emit(
        x,
        aten.clone.default,
        (x,),
        _new(x, example.shape, example.dtype),
        memory_format=torch.contiguous_format,
    )
    return _emit(x, aten.view.default, (dense, [-1]), _new(x, (example.numel(),), example.dtype))
