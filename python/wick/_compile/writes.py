"""Writes to a graph's inputs: where they stand, and whether they would show through another input."""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from wick import _native
from wick import _torch_private as private
from wick._compile import nodes

# The first byte's address, and the size and the stride in bytes of each axis, one element's bytes included.
_Extent = tuple[int, tuple[tuple[int, int], ...]]
# Beyond this many guesses, two tensors count as overlapping.
_MOST_GUESSES = 1000


def overlap(arguments: tuple[Any, ...], written: tuple[bool, ...]) -> bool:
    """Whether a written tensor shares a byte with another. Columns of one matrix, for example, do not."""
    if not _native.overlap(arguments, written):
        return False
    tensors = [(x, flag) for x, flag in zip(arguments, written, strict=True) if _has_memory(x)]
    start = min((private.address_of(x) for x, _ in tensors), default=0)
    return _any_meet(tuple((_extent(x, start), flag) for x, flag in tensors))


def _has_memory(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > 0 and value.untyped_storage().nbytes() > 0


def _extent(x: Any, start: int) -> _Extent:
    axes = ((size, stride * x.itemsize) for size, stride in zip(x.shape, x.stride(), strict=True))
    return private.address_of(x) - start, (*axes, (x.itemsize, 1))


@functools.lru_cache(maxsize=64)
def _any_meet(tensors: tuple[tuple[_Extent, bool], ...]) -> bool:
    return any(
        (is_written or other_is_written) and _meet(extent, other)
        for index, (extent, is_written) in enumerate(tensors)
        for other, other_is_written in tensors[:index]
    )


def _meet(first: _Extent, second: _Extent) -> bool:
    """Whether steps along the axes of both can add up to the way from one's start to the other's end."""
    distance, steps = second[0] - first[0], defaultdict[int, int](int)
    for size, stride in (*first[1], *second[1]):
        steps[stride] += size - 1
    distance += sum((size - 1) * stride for size, stride in second[1])
    reach = sum(stride * most for stride, most in steps.items())
    left = {distance} if 0 <= distance <= reach else set()
    for stride, most in sorted(steps.items(), reverse=True):
        if not (left and stride):
            continue
        reach -= stride * most
        counts = {
            rest: range(max(0, -((reach - rest) // stride)), min(most, rest // stride) + 1) for rest in left
        }
        if sum(map(len, counts.values())) > _MOST_GUESSES:
            return True
        left = {rest - count * stride for rest in left for count in counts[rest]}
    return bool(left)


def hoist(graph: Graph) -> None:
    """Moves each write up to where its value is made.

    AOTAutograd leaves the writes at the graph's end. If a fallback lies between, the new value would be a
    whole copy that one program makes and another stores, though one row of a cache may be all that changed.
    """
    writes = [node for node in graph.nodes if nodes.is_write(node)]
    for write in writes:
        write.replace_all_uses_with(nodes.first_input(write))
    if any(nodes.mutates(node) and not nodes.is_write(node) for node in graph.nodes):
        return
    place = {node: (index, 0) for index, node in enumerate(graph.nodes)}
    for count, write in enumerate(writes, 1):
        target, value = write.args[:2]
        assert isinstance(target, Node)
        if not isinstance(value, Node) or nodes.owner(value).op == "placeholder":
            continue
        earlier = [reader for reader in nodes.readers(target) if place[reader] < place[write]]
        anchor = max([value, *earlier], key=place.__getitem__)
        while nodes.is_write(anchor.next) and anchor.next is not write:
            anchor = anchor.next
        anchor.append(write)
        place[write] = (place[anchor][0], count)
        if _can_stand_for(target, value):
            for user in [
                user for user in value.users if place[user] > place[write] and not nodes.is_write(user)
            ]:
                user.replace_input_with(value, target)


def _can_stand_for(target: Node, value: Node) -> bool:
    """Whether, after the write, the input is as good as the value and need not be kept twice."""
    old, new = nodes.example(target), nodes.example(value)
    return (
        nodes.fills_storage(old)
        and nodes.fills_storage(new)
        and nodes.meta_of(old) == nodes.meta_of(new)
        and nodes.is_static(old)
        and old.device == new.device
        and sum(nodes.is_write(user) and nodes.first_input(user) is target for user in target.users) == 1
        and not any(reader.op == "output" for reader in nodes.readers(value))
    )
