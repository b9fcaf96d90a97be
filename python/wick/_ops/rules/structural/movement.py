"""Joining, padding, reversing and repeating tensors, and triangular masks."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from wick._ops import ir
from wick._ops.probes import Arguments, full_size, has_symbols, miniature
from wick._ops.registry import lowers
from wick._ops.symbols import same
from wick._ops.values import Number, Value, need, row_major
from wick._torch_private import OpOverload


def _probe_cat(op: OpOverload, arguments: Arguments) -> Any:
    """Guards on each part's length would multiply. A row-major result does not depend on those."""
    parts, dim = arguments["tensors"], arguments["dim"]
    rank = max((part.rank for part in parts), default=0)
    if not (
        -rank <= dim < rank and all(part.rank == rank for part in parts) and any(map(has_symbols, parts))
    ):
        return miniature()(op, arguments)
    if rank in (4, 5) and not same(parts[0].meta.strides, row_major(parts[0].shape)):
        return miniature()(op, arguments)  # It may be channels-last.
    alike = [Value(None, part.dtype, ir.replaced(part.shape, dim % rank, 0)) for part in parts]
    alike[0].shape = ir.replaced(parts[0].shape, dim % rank, sum(part.shape[dim] for part in parts))
    return miniature()(op, {**arguments, "tensors": alike})


@lowers("cat", probe=_probe_cat)
def cat(parts: list[Value], dim: int, *, result: torch.dtype) -> Value:
    # A tensor of shape (0,) joins any other.
    rank = max(part.rank for part in parts)
    parts = [part for part in parts if part.rank == rank]
    return ir.concatenate([part.to(result) for part in parts], dim)


@lowers("stack")
def stack(parts: list[Value], dim: int, *, result: torch.dtype) -> Value:
    return ir.concatenate([ir.unsqueeze(part.to(result), dim) for part in parts], dim)


def _margins(x: Value, padding: list[int]) -> list[tuple[int, int, int]]:
    """(dimension, before, after), from the last dimension backwards."""
    return [(x.rank - 1 - i, padding[2 * i], padding[2 * i + 1]) for i in range(len(padding) // 2)]


@lowers("constant_pad_nd", probe=full_size)
def constant_pad(x: Value, padding: list[int], value: Number) -> Value:
    shape, starts = list(x.shape), [0] * x.rank
    for dim, before, after in _margins(x, padding):
        shape[dim] += before + after
        starts[dim] = max(before, 0)
        remaining = x.shape[dim] + min(before, 0) + min(after, 0)
        need(remaining >= 0, "no more cropping than there are elements")
        x = ir.narrow(x, dim, max(-before, 0), remaining)
    if x.shape == tuple(shape):
        return x
    strides = row_major(shape)
    offset = sum(start * stride for start, stride in zip(starts, strides, strict=True))
    return ir.update(ir.expand(value.checked(x.dtype), shape), x, strides, offset)


def _with_edges(x: Value, margins: list[tuple[int, int, int]], step: int) -> Value:
    """x in the middle, and a view of it for each edge and corner. Along a margin, those move by `step`."""
    shape, pitches, pieces = list(x.shape), row_major(x.shape), []
    for dim, before, after in margins:
        size, shape[dim] = x.shape[dim], x.shape[dim] + before + after
        # Each is the dimension, its length, where it goes, where it comes from, and its step.
        spans = [
            (size, before, 0, 1),
            (before, 0, -step * before, step),
            (after, before + size, size - 1 + step, step),
        ]
        pieces.append([(dim, *span) for span in spans if span[0]])
    result, strides = ir.undefined(x.dtype, shape), row_major(shape)
    for piece in itertools.product(*pieces):
        sizes, steps, source, target = list(x.shape), list(pitches), 0, 0
        for dim, length, start, first, move in piece:
            sizes[dim], steps[dim] = length, move * pitches[dim]
            source, target = source + first * pitches[dim], target + start * strides[dim]
        result = ir.update(result, ir.view(x, sizes, steps, source), strides, target)
    return result


def _edge_padding(name: str, step: int, source: Callable[[Value, int], Value]) -> None:
    """`source` takes a position that may lie outside 0..last to the one that it copies."""

    def positions(size: int, before: int, after: int) -> Value:
        return source(ir.iota(size + before + after) - before, size - 1)

    @lowers(*(f"{name}{rank}d" for rank in (1, 2, 3)), probe=full_size)
    def forward(x: Value, padding: list[int]) -> Value:
        if min(padding) >= 0:
            return _with_edges(x, _margins(x, padding), step)
        for dim, before, after in _margins(x, padding):
            x = ir.take_slices(x, dim, positions(x.shape[dim], before, after))
        return x

    @lowers(*(f"{name}{rank}d_backward" for rank in (1, 2, 3)), probe=full_size)
    def backward(grad: Value, x: Value, padding: list[int]) -> Value:
        grad = grad.widened()
        for dim, before, after in _margins(x, padding):
            grad = ir.spread_slices(grad, dim, positions(x.shape[dim], before, after), x.shape[dim])
        return grad


_edge_padding("reflection_pad", -1, lambda position, last: last - abs(last - abs(position)))
_edge_padding("replication_pad", 0, lambda position, last: ir.clamp(position, 0, last))


@lowers("flip")
def flip(x: Value, dims: list[int]) -> Value:
    strides, offset = list(row_major(x.shape)), 0
    for dim in dims if x.rank else ():
        offset += (x.shape[dim] - 1) * strides[dim]
        strides[dim] = -strides[dim]
    return ir.view(x, x.shape, strides, offset)


@lowers("roll")
def roll(x: Value, shifts: list[int], dims: list[int]) -> Value:
    if x.count == 0:
        return x
    if not dims:
        return ir.reshape(roll(ir.reshape(x, (x.count,)), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        shift %= size
        if shift:
            x = ir.concatenate(
                [ir.narrow(x, dim, size - shift, shift), ir.narrow(x, dim, 0, size - shift)], dim
            )
    return x


@lowers("repeat", probe=miniature("repeats"))
def repeat(x: Value, repeats: list[int]) -> Value:
    sizes = (1,) * (len(repeats) - x.rank) + x.shape
    shape = [count * size for count, size in zip(repeats, sizes, strict=True)]
    steps = [
        step
        for count, size, stride in zip(repeats, sizes, row_major(sizes), strict=True)
        for step in ((count, 0), (size, stride))
        if step[0] != 1
    ]
    return ir.reshape(ir.view(x, [size for size, _ in steps], [stride for _, stride in steps]), shape)


def above_diagonal(rows: int, columns: int) -> Value:
    """How far each element of a matrix lies above the diagonal."""
    return ir.iota(columns).to(torch.int32) - ir.iota(rows, 1).to(torch.int32)


def _triangle(name: str, keeps: Callable[[Value, int], Value]) -> None:
    @lowers(name)
    def rule(x: Value, diagonal: int) -> Value:
        rows, columns = x.shape[-2:]
        need(max(rows, columns) < 2**31, "sizes that fit int32")
        return ir.select(keeps(above_diagonal(rows, columns), min(max(diagonal, -rows), columns)), x, 0)


_triangle("tril", Value.__le__)
_triangle("triu", Value.__ge__)
