"""What each of PyTorch's view ops makes of a shape and its strides. The arguments have been checked."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from wick._ops.ir import replaced
from wick._ops.symbols import larger, smaller
from wick._ops.values import Shape, need, row_major


class Map(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int = 0

    def axis(self, dim: int) -> int:
        return dim % max(len(self.shape), 1)

    def pick(self, dims: Sequence[int]) -> "Map":
        return Map(tuple(self.shape[d] for d in dims), tuple(self.strides[d] for d in dims), self.offset)

    def without(self, dims: Sequence[int]) -> "Map":
        return self.pick([d for d in range(len(self.shape)) if d not in dims])

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> "Map":
        dim, (shape, strides, offset) = self.axis(dim), self
        return Map(
            replaced(shape, dim, length),
            replaced(strides, dim, strides[dim] * step),
            offset + start * strides[dim],
        )

    def insert(self, dim: int, size: int, stride: int) -> "Map":
        shape, strides, offset = self
        return Map((*shape[:dim], size, *shape[dim:]), (*strides[:dim], stride, *strides[dim:]), offset)


def _transpose(x: Map, first: int = 0, second: int = -1) -> Map:
    swapped = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return x.pick([swapped.get(dim, dim) for dim in range(len(x.shape))])


def _squeeze(x: Map, dims: int | Sequence[int] | None = None) -> Map:
    chosen = range(len(x.shape)) if dims is None else dims if isinstance(dims, Sequence) else [dims]
    return x.without([dim for dim in map(x.axis, chosen) if x.shape and x.shape[dim] == 1])


def _unsqueeze(x: Map, dim: int) -> Map:
    dim %= len(x.shape) + 1
    return x.insert(dim, 1, x.shape[dim] * x.strides[dim] if dim < len(x.shape) else 1)


def _expand(x: Map, sizes: Sequence[int], implicit: bool) -> Map:
    added, result = len(sizes) - len(x.shape), Map((), (), x.offset)
    for dim in reversed(range(len(sizes))):
        old, stride = (x.shape[dim - added], x.strides[dim - added]) if dim >= added else (1, 0)
        if dim < added and x.shape:
            stride = result.shape[0] * result.strides[0]
        keeps = sizes[dim] == -1 or sizes[dim] == old
        need(keeps or old == 1, "to broadcast")
        result = result.insert(0, old, stride) if keeps else result.insert(0, sizes[dim], 0)
    return result


def _select(x: Map, dim: int, index: int) -> Map:
    need(-x.shape[dim] <= index < x.shape[dim], "an index in range")
    return x.narrow(dim, index % x.shape[dim], 1).without([x.axis(dim)])


def _slice(x: Map, dim: int, start: int | None, end: int | None, step: int) -> Map:
    def position(bound: int) -> Any:
        return larger(bound + x.shape[dim], 0) if bound < 0 else smaller(bound, x.shape[dim])

    first, last = 0 if start is None else position(start), x.shape[dim] if end is None else position(end)
    return x.narrow(dim, first, -(-larger(last - first, 0) // step), step)


def _split_with_sizes(x: Map, sizes: Sequence[int], dim: int) -> list[Map]:
    need(sum(sizes) == x.shape[dim], "parts that add up")
    return [x.narrow(dim, *part) for part in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)]


def _split(x: Map, size: int, dim: int) -> list[Map]:
    whole = max(-(-x.shape[dim] // size) - 1, 0) if size else 0
    return _split_with_sizes(x, [*[size] * whole, x.shape[dim] - size * whole], dim)


def _unfold(x: Map, dim: int, size: int, step: int) -> Map:
    if not x.shape:
        return x.insert(0, size, 1)
    starts = x.narrow(dim, 0, (x.shape[dim] - size) // step + 1, step)
    return starts.insert(len(x.shape), size, x.strides[dim])


def _diagonal(x: Map, offset: int, first: int, second: int) -> Map:
    row, column = (0, offset) if offset >= 0 else (-offset, 0)
    size = larger(smaller(x.shape[first] - row, x.shape[second] - column), 0)
    start = x.offset + (row * x.strides[first] + column * x.strides[second] if size else 0)
    rest = x.without([x.axis(first), x.axis(second)])._replace(offset=start)
    return rest.insert(len(rest.shape), size, x.strides[first] + x.strides[second])


def _view(x: Map, sizes: Sequence[int]) -> Map:
    count, given = math.prod(x.shape), math.prod(size for size in sizes if size != -1)
    shape = tuple(count // given if size == -1 else size for size in sizes)
    need(math.prod(shape) == count, "as many elements")
    if not (count and x.shape):
        return Map(shape, x.strides if shape == x.shape else row_major(shape), x.offset)
    # From the end, each run of dimensions that lie side by side is dealt out to new ones.
    strides, new, run, taken, step = [0] * len(shape), len(shape), 1, 1, x.strides[-1]
    for dim in reversed(range(len(x.shape))):
        run *= x.shape[dim]
        if dim and (x.shape[dim - 1] == 1 or x.strides[dim - 1] == run * step):
            continue
        while new and (shape[new - 1] == 1 or taken < run):
            new -= 1
            strides[new], taken = taken * step, taken * shape[new]
        need(taken == run, "strides that allow the view")
        run, taken, step = 1, 1, x.strides[dim - 1]
    return Map(shape, tuple(strides), x.offset)


# Each takes a map and the op's other arguments, and gives a map or a list of them.
VIEWS: dict[str, Callable[..., Any]] = {
    "alias": lambda x: x,
    "detach": lambda x: x,
    "diagonal": _diagonal,
    "expand": _expand,
    "permute": lambda x, dims: x.pick(dims),
    "select.int": _select,
    "slice.Tensor": _slice,
    "split.Tensor": _split,
    "split_with_sizes": _split_with_sizes,
    "squeeze": _squeeze,
    "squeeze.dim": _squeeze,
    "squeeze.dims": _squeeze,
    "t": _transpose,
    "transpose.int": _transpose,
    "unbind.int": lambda x, dim: [_select(x, dim, index) for index in range(x.shape[dim])],
    "unfold": _unfold,
    "unsqueeze": _unsqueeze,
    "view": _view,
}
