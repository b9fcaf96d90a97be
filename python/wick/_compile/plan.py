"""Runs a region as a list of steps: programs, and the PyTorch calls between them."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node, map_arg

from wick import _stats
from wick._compile import fallback, nodes, roles, schedule
from wick._compile.region import Region
from wick._compile.roles import Role
from wick._compile.segment import Segment

# A step reads and fills numbered slots, one for each node that needs a real value.
Step = Callable[[list[Any]], None]


class Plan:
    """Takes the inputs' values as a list, which it empties, so that each can die after its last use."""

    def __init__(self, region: Region, refused: Collection[Node] = ()) -> None:
        planner = _Planner(region, frozenset(refused))
        self._results = _picker([planner.real_slot(output) for output in region.outputs])
        self._steps = planner.steps_with_dead_slots()
        self._empty_slots = [None] * (planner.slot_count - len(region.inputs))

    def run(self, inputs: list[Any]) -> list[Any]:
        slots = inputs + self._empty_slots
        inputs.clear()
        for step, dead in self._steps:
            step(slots)
            for slot in dead:
                slots[slot] = None
        return list(self._results(slots))


def _picker(indices: Sequence[int]) -> Callable[[list[Any]], tuple[Any, ...]]:
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return (lambda slots: (slots[indices[0]],)) if indices else lambda slots: ()


class _Planner:
    def __init__(self, region: Region, refused: frozenset[Node]) -> None:
        self._region = region
        self._refused = refused
        self._roles = roles.assign(region, refused)
        self._slots: dict[Node | None, int] = {node: slot for slot, node in enumerate(region.inputs)}
        self._slots[None] = len(region.inputs)
        self._steps: list[tuple[Step, list[int]]] = []
        self._any_layout = self._find_any_layout()
        self._restored: set[Node] = set()
        self._emit_stages(schedule.stages(region.nodes, self._roles))

    @property
    def slot_count(self) -> int:
        return len(self._slots)

    def real_slot(self, node: Node | None) -> int:
        """The slot of a value that leaves the programs, after the steps that make it as eager would."""
        if node not in self._slots:
            assert node is not None
            self._emit_call(node)
        return self._slots[node]

    def steps_with_dead_slots(self) -> list[tuple[Step, list[int]]]:
        last_use = {slot: index for index, (_, touched) in enumerate(self._steps) for slot in touched}
        kept = {self._slots[output] for output in self._region.outputs}
        dead: list[list[int]] = [[] for _ in self._steps]
        for slot, index in last_use.items():
            if slot not in kept and index < len(self._steps) - 1:
                dead[index].append(slot)
        return [(step, slots) for (step, _), slots in zip(self._steps, dead, strict=True)]

    def _find_any_layout(self) -> frozenset[Node]:
        """The tensors that only programs read, and the inputs that arrive in any layout."""
        region, role = self._region, self._roles
        seen = {
            source for node in region.nodes if role[node] is Role.PYTHON for source in node.all_input_nodes
        }
        seen.update(
            output
            for output in region.outputs
            if output and (output not in region.any_layout or role[output] is Role.FLOATING)
        )
        hidden = {node for node in region.nodes if role[node] is Role.COMPILED and nodes.is_tensor(node)}
        hidden -= {roles.base(node, role) for node in seen}
        hidden = {node for node in hidden if nodes.fills_storage(nodes.example(node))}
        return frozenset(hidden | (region.any_layout & set(region.inputs)))

    def _emit_stages(self, stages: dict[Node, int]) -> None:
        groups: defaultdict[tuple[int, str], list[Node]] = defaultdict(list)
        for node, stage in stages.items():
            groups[stage, schedule.device_of(node) if stage % 2 else ""].append(node)
        group_of = {node: group for group, members in groups.items() for node in members}
        exported = {
            source
            for node in stages
            for source in schedule.sources(node, self._roles)
            if group_of.get(source) != group_of[node]
        }
        for output in filter(None, self._region.outputs):
            floating = self._roles[output] is Role.FLOATING
            exported.update(schedule.sources(output, self._roles) if floating else [output])
        for (stage, device), members in sorted(groups.items()):
            if stage % 2:
                self._emit_segment(members, exported, torch.device(device))
            else:
                for node in members:
                    self._emit_call(node)

    def _emit_segment(self, members: list[Node], exported: set[Node], device: torch.device) -> None:
        region = self._segment_region(members, exported)
        refused = self._refused
        segment = Segment(region, device, lambda node: Plan(region, refused | {node}).run)
        reads = [self._slots[node] for node in region.inputs]
        start = self.slot_count
        for output in region.outputs:
            self._slots[output] = self.slot_count
        stop, arguments = self.slot_count, _picker(reads)

        def step(slots: list[Any]) -> None:
            slots[start:stop] = segment.run(arguments(slots))

        self._steps.append((step, [*reads, *range(start, stop)]))

    def _segment_region(self, members: list[Node], exported: set[Node]) -> Region:
        inside = set(members)
        pending, outside = list(members), set()
        while pending:
            for source in set(pending.pop().all_input_nodes) - inside:
                if self._roles[source] is Role.FLOATING:
                    inside.add(source)
                    pending.append(source)
                else:
                    outside.add(source)
        # Numbers come first among the inputs, since they tell one shape from another soonest.
        inputs = sorted(outside, key=lambda node: (nodes.is_tensor(node), self._slots[node]))
        return replace(
            self._region,
            inputs=inputs,
            nodes=[node for node in self._region.nodes if node in inside],
            outputs=[*sorted((node for node in members if node in exported), key=nodes.is_number)],
            any_layout=self._any_layout,
        )

    def _emit_call(self, node: Node) -> None:
        reads = {source: self._eager_slot(source) for source in node.all_input_nodes}
        slot = self._slots[node] = self.slot_count
        function, name = fallback.function(node), fallback.counted_name(node)
        arguments = node.args, node.kwargs

        def step(slots: list[Any]) -> None:
            args, kwargs = map_arg(arguments, lambda source: slots[reads[source]])
            if name:
                _stats.count_fallback(name)
            slots[slot] = function(*args, **kwargs)

        self._steps.append((step, [*reads.values(), slot]))

    def _eager_slot(self, node: Node) -> int:
        slot = self.real_slot(node)
        if node in self._any_layout and node not in self._restored:
            self._restored.add(node)

            def step(slots: list[Any]) -> None:
                slots[slot] = fallback.with_strides(slots[slot], nodes.eager_strides(node, slots[slot].shape))

            self._steps.append((step, [slot]))
        return slot
