"""Orders the nodes into stages. Python runs the even stages, and each odd one is a program.

There are as few stages as the dependencies allow, except that large tensors are made in eager's order: a
cut costs microseconds, while running ahead could hold many of them at once. A program holds its inputs and
its results from start to end, so a large backward pass is cut too: later gradients then take the memory of
saved tensors that have been used.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch.fx import Node

from wick._compile import nodes
from wick._compile.placement import Placement
from wick._compile.region import Region

_LARGE_BYTES = 1 << 20
# Memory that is given back costs page faults in the next step, so cuts must save this much, and this part of
# the saved tensors.
_FEWEST_GAINED_BYTES, _LEAST_GAINED_SHARE, _MOST_PIECES = 64 << 20, 0.25, 8
# These read their operands from memory, so a cut before one undoes no fusion.
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.convolution_backward.default)


def stages(region: Region, placed: dict[Node, Placement], cuts: set[Node]) -> dict[Node, int]:
    """The stage of each node that is not floating. In a standalone region, nothing can fail after a write."""
    ordered = [node for node in region.nodes if placed[node] is not Placement.FLOATING]
    units = [node for node in ordered if _unit(node, placed) is node]
    before = _predecessors(units, placed)
    others = [node for node in units if not nodes.is_write(node)]
    for write in filter(nodes.is_write, units if region.is_standalone else ()):
        before[write].update(others)
        others = [write]
    stage, reached = _as_early_as_possible(units, before, placed)
    _sink(units, before, placed, stage, reached)
    stride, earlier = 2 * max(stage.values(), default=0) + 2, 0
    for node in units:
        earlier += stride * (node in cuts)
        stage[node] += earlier
    return {node: stage[_unit(node, placed)] for node in ordered}


def find_cuts(region: Region) -> set[Node]:
    """The nodes before which enough results have been made, and enough of the saved inputs can be freed."""
    if not region.saved:
        return set()
    results = {nodes.owner(node) for node in region.outputs if isinstance(node, Node)}
    last_reader = {nodes.owner(source): node for node in region.nodes for source in node.all_input_nodes}
    freed_by: defaultdict[Node, int] = defaultdict(int)
    for saved in region.saved & last_reader.keys():
        freed_by[last_reader[saved]] += nodes.byte_count(saved)
    gain = min(sum(freed_by.values()), sum(map(nodes.byte_count, results)))
    pays = gain >= max(_FEWEST_GAINED_BYTES, _LEAST_GAINED_SHARE * sum(freed_by.values()))
    enough, made, freed, cuts = gain // _MOST_PIECES, 0, 0, set()
    for node in region.nodes if pays else ():
        if min(made, freed) >= enough and node.target in _PRODUCTS:
            cuts.add(node)
            made = freed = 0
        made += nodes.byte_count(node) if node in results else 0
        freed += freed_by[node]
    return cuts


def _unit(node: Node, placed: dict[Node, Placement]) -> Node:
    """An op's several results are scheduled with it."""
    is_placed_item = placed[node] is not Placement.INPUT and nodes.is_item(node)
    if is_placed_item and placed[nodes.first_input(node)] is not Placement.INPUT:
        return _unit(nodes.first_input(node), placed)
    return node


def sources(node: Node, placed: dict[Node, Placement]) -> Iterator[Node]:
    """The node's inputs, with each floating view replaced by its own."""
    for source in node.all_input_nodes:
        if placed[source] is Placement.FLOATING:
            yield from sources(source, placed)
        else:
            yield source


def _predecessors(units: list[Node], placed: dict[Node, Placement]) -> dict[Node, set[Node]]:
    before: dict[Node, set[Node]] = {}
    readers: defaultdict[Node, list[Node]] = defaultdict(list)
    last_write: dict[Node, Node] = {}
    last_effect: list[Node] = []  # random numbers, and whatever else foreign code may do, keep their order
    since_barrier: list[Node] = []
    barrier: list[Node] = []
    for node in units:
        found = {
            _unit(source, placed) for source in sources(node, placed) if placed[source] is not Placement.INPUT
        }
        for memory in map(nodes.owner, node.all_input_nodes):
            if memory in last_write:
                found.add(last_write[memory])
        found.update(barrier)
        if nodes.is_write(node):
            found.update(readers[nodes.first_input(node)])
            last_write[nodes.first_input(node)] = node
        elif nodes.mutates(node):
            found.update(since_barrier)
            barrier, since_barrier = [node], []
        if nodes.is_random(node) or not (nodes.is_builtin(node) or nodes.is_number(node)):
            found.update(last_effect)
            last_effect = [node]
        for source in node.all_input_nodes:
            readers[nodes.owner(source)].append(node)
        since_barrier.append(node)
        before[node] = found
    return before


def _gap(first: Node, second: Node, placed: dict[Node, Placement]) -> int:
    """How many stages `second` must lie behind `first`, which it follows. A program has one device."""
    if placed[first] is not placed[second]:
        return 1
    return 2 if placed[first] is Placement.COMPILED and device_of(first) != device_of(second) else 0


def device_of(node: Node) -> str:
    """The device of the program that runs the node; a shape is measured where its tensor is."""
    return str(nodes.device_of(nodes.strip(node, lambda n: nodes.is_number(n) and bool(n.all_input_nodes))))


def _as_early_as_possible(
    units: list[Node], before: dict[Node, set[Node]], placed: dict[Node, Placement]
) -> tuple[dict[Node, int], dict[Node, int]]:
    """Each node's earliest stage, and the latest stage that the nodes up to it have reached."""
    stage: dict[Node, int] = {}
    reached: dict[Node, int] = {}
    latest = latest_large = 0
    for node in units:
        large = nodes.byte_count(node) >= _LARGE_BYTES and not nodes.is_write(node)
        bounds = [stage[first] + _gap(first, node, placed) for first in before[node]]
        earliest = max([latest_large if large else 0, *bounds])
        stage[node] = earliest + (earliest + (placed[node] is Placement.COMPILED)) % 2
        reached[node] = latest = max(latest, stage[node])
        if large:
            latest_large = stage[node]
    return stage, reached


def _sink(
    units: list[Node],
    before: dict[Node, set[Node]],
    placed: dict[Node, Placement],
    stage: dict[Node, int],
    reached: dict[Node, int],
) -> None:
    """Moves compiled nodes that ran ahead back toward their users, with which they may fuse."""
    deadline: dict[Node, int] = {}
    for node in reversed(units):
        if placed[node] is Placement.COMPILED and node in deadline and not nodes.is_write(node):
            latest = min(deadline[node], reached[node] + 1)
            stage[node] = max(stage[node], latest - (latest + 1) % 2)
        for first in before[node]:
            limit = stage[node] - _gap(first, node, placed)
            deadline[first] = min(deadline.get(first, limit), limit)
