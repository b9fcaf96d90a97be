"""Views, by value, with their `_copy`, `_scatter` and gradient forms.

PyTorch does the arithmetic: the strides and offset of its view of a row-major tensor are the IR's.
"""

from collections.abc import Sequence
from typing import Any

import torch

from wick._ops import ir
from wick._ops.probes import Arguments, contiguous_meta, full_size, map_tree, unfilled
from wick._ops.registry import aten, lowers, parameters
from wick._ops.values import Unsupported, Value, need, row_major
from wick._torch_private import OpOverload

_VIEWS = (
    "alias",
    "detach",
    "diagonal",
    "expand",
    "permute",
    "select.int",
    "slice.Tensor",
    "split.Tensor",
    "split_with_sizes",
    "squeeze",
    "squeeze.dim",
    "squeeze.dims",
    "t",
    "transpose.int",
    "unbind.int",
    "unfold",
    "unsqueeze",
    "view",
)


def _windows(name: str, shape: Sequence[int], arguments: Sequence[Any]) -> Any:
    """What the view op makes of a row-major tensor of that shape, whose memory is never touched."""
    op = aten(name)
    names = [parameter.name for parameter in parameters(op)[1:]]
    try:
        return op(torch.empty(tuple(shape), dtype=torch.bool), **dict(zip(names, arguments, strict=True)))
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        raise Unsupported(f"eager refuses it: {error}") from error


def _register_view(name: str) -> None:
    def rule(x: Value, *arguments: Any) -> Any:
        windows = _windows(name, x.shape, arguments)
        return map_tree(lambda w: ir.view(x, w.shape, w.stride(), w.storage_offset()), windows)

    def copied(op: OpOverload, arguments: Arguments) -> Any:
        x, *rest = (arguments[p.name] for p in parameters(op) if not p.is_out)
        need(not parameters(op)[-1].is_out, "no `out` argument")
        return map_tree(lambda window: contiguous_meta(x.dtype, window.shape), _windows(name, x.shape, rest))

    packet, dot, overload = name.partition(".")
    lowers(name, probe=unfilled)(rule)
    lowers(f"{packet}_copy{dot}{overload}", probe=copied)(rule)
    if name in ("view", "split.Tensor", "split_with_sizes"):
        lowers("_unsafe_view" if name == "view" else f"unsafe_{name}", probe=unfilled)(rule)


def _written(name: str, base: Value, source: Value, arguments: Sequence[Any]) -> Value:
    window = _windows(name, base.shape, arguments)
    source = ir.expand(source.to(base.dtype), window.shape)
    return ir.update(base, source, window.stride(), window.storage_offset())


def _may_overlap(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """A `_scatter` op keeps its base's strides, even those of `unfold`, and so writes to several places."""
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
    def scatter(base: Value, source: Value, *arguments: Any, eager: Any) -> Value:
        need(not _may_overlap(eager.shape, eager.strides), "a result whose elements share no memory")
        return _written(name, base, source, arguments)

    @lowers(f"{packet}_backward", probe=full_size)
    def backward(grad: Value, shape: list[int], *arguments: Any) -> Value:
        return _written(name, ir.zeros(grad.dtype, shape), grad, arguments)


for _name in _VIEWS:
    _register_view(_name)
for _name in ("diagonal", "select.int", "slice.Tensor"):
    _register_inverses(_name)


@lowers("_reshape_alias", "_reshape_copy", probe=unfilled)
def reshape(x: Value, *, eager: Any) -> Value:
    return ir.reshape(x, eager.shape)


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
