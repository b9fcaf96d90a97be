"""Views, by value, with their `_copy`, `_scatter` and gradient forms.

The strides and offset of a view of a row-major tensor are the IR's.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from wick._ops import ir
from wick._ops.lowered import TensorMeta
from wick._ops.probes import (
    Arguments,
    as_traced,
    contiguous_meta,
    full_size,
    has_symbols,
    leaves,
    map_tree,
    unfilled,
)
from wick._ops.registry import aten, lowers, parameters
from wick._ops.rules.structural.view_maps import VIEWS, Map
from wick._ops.values import Value, need, row_major
from wick._torch_private import OpOverload


def _each(function: Callable[[Map], Any], maps: Map | list[Map]) -> Any:
    return function(maps) if isinstance(maps, Map) else [*map(function, maps)]


def _register_view(name: str) -> None:
    def rule(x: Value, *arguments: Any) -> Any:
        return _each(
            lambda view: ir.view(x, *view), VIEWS[name](Map(x.shape, row_major(x.shape)), *arguments)
        )

    def probe(op: OpOverload, arguments: Arguments) -> Any:
        eager, (x, *rest) = unfilled(op, arguments), arguments.values()
        if not any(map(has_symbols, leaves([x, *rest]))):
            return eager
        metas = _each(lambda view: TensorMeta(x.dtype, *view[:2]), VIEWS[name](Map(*x.meta[1:]), *rest))
        need(map_tree(as_traced, metas) == eager, "eager's strides")
        return metas

    def copied(op: OpOverload, arguments: Arguments) -> Any:
        need(not parameters(op)[-1].is_out, "no `out` argument")
        x, *rest = arguments.values()
        names = [parameter.name for parameter in parameters(aten(name))]
        views = probe(aten(name), dict(zip(names, (Value(None, x.dtype, x.shape), *rest), strict=True)))
        return map_tree(lambda view: contiguous_meta(x.dtype, view.shape), views)

    packet, dot, overload = name.partition(".")
    lowers(name, probe=probe)(rule)
    lowers(f"{packet}_copy{dot}{overload}", probe=copied)(rule)
    if name in ("view", "split.Tensor", "split_with_sizes"):
        lowers("_unsafe_view" if name == "view" else f"unsafe_{name}", probe=probe)(rule)


def _written(name: str, base: Value, source: Value, arguments: Sequence[Any]) -> Value:
    shape, strides, offset = VIEWS[name](Map(base.shape, row_major(base.shape)), *arguments)
    return ir.update(base, ir.expand(source.to(base.dtype), shape), strides, offset)


def _may_overlap(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """A `_scatter` op keeps its base's strides, even those of `unfold`, and so writes to several places.
    Only an expanded base is made dense."""
    if any(stride == 0 and size > 1 for size, stride in zip(shape, strides, strict=True)):
        return False
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach:
            return 0 not in shape
        reach += stride * (size - 1)
    return False


# In eager their result lies in a copy of the first argument's whole storage. A rule's has only its own
# elements, so each front end sees to the calls where that shows.
KEEP_STORAGE = ("slice_scatter", "select_scatter", "diagonal_scatter", "copy")


def _register_inverses(name: str) -> None:
    packet = name.partition(".")[0]

    @lowers(f"{packet}_scatter", probe=full_size)
    def scatter(base: Value, source: Value, *arguments: Any) -> Value:
        need(not _may_overlap(base.shape, base.meta.strides), "a result whose elements share no memory")
        return _written(name, base, source, arguments)

    @lowers(f"{packet}_backward", probe=full_size)
    def backward(grad: Value, shape: list[int], *arguments: Any) -> Value:
        return _written(name, ir.zeros(grad.dtype, shape), grad, arguments)


for _name in VIEWS:
    _register_view(_name)
for _name in ("diagonal", "select.int", "slice.Tensor"):
    _register_inverses(_name)


@lowers("_reshape_alias", "_reshape_copy", probe=unfilled)
def reshape(x: Value, sizes: list[int]) -> Value:
    given = math.prod(size for size in sizes if size != -1)
    return ir.reshape(x, [x.count // given if size == -1 else size for size in sizes])


@lowers("narrow_copy", probe=full_size)
def narrow_copy(x: Value, dim: int, start: int, length: int) -> Value:
    return ir.narrow(x, dim, start + x.shape[dim] if start < 0 else start, length)


@lowers("unfold_backward", probe=full_size)
def unfold_backward(grad: Value, shape: list[int], dim: int, size: int, step: int) -> Value:
    if not shape:
        return ir.reshape(ir.total(grad.widened(), range(grad.rank)), ())
    dim %= len(shape)
    strides = row_major(shape)
    need(grad.rank == len(shape) + 1 and grad.shape[-1] == size, "a dimension for the windows")
    need(grad.shape[dim] == (shape[dim] - size) // step + 1, "a gradient for each window")
    grad = ir.expand(grad, (*ir.replaced(shape, dim, grad.shape[dim]), size))
    # Windows may overlap, so their starts are a scatter's indices.
    starts = ir.along(ir.iota(grad.shape[dim]) * (step * strides[dim]), dim, grad.rank)
    window_strides = (*ir.replaced(strides, dim, 0), strides[dim])
    return ir.scatter(ir.zeros(grad.dtype, shape), grad, starts, window_strides, accumulate=True)
