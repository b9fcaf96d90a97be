"""Makes a region into a list of steps: programs, and the PyTorch calls between them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from wick import _function, _native, _stats
from wick import _torch_private as private
from wick._calibration import Calibration
from wick._compile import fallback, nodes, placement, schedule, segment
from wick._compile.placement import Placement
from wick._compile.region import Region
from wick._reports import startup

Run = Callable[..., Any]


def make(
    region: Region, constants: Mapping[Node, Any], refused: frozenset[Node] = frozenset()
) -> _native.Function:
    """The function takes the region's inputs, less the `constants`."""
    planner = Planner(region, constants, refused)
    return planner.description.finish([*map(planner.real_slot, region.outputs)])


class Calibrated:
    """A function for each choice of the weights that stay in float. Dynamo gives one graph to all the
    instances of a module class, and int8 may hurt only some of those."""

    def __init__(self, region: Region, constants: Mapping[Node, Any], calibration: Calibration) -> None:
        self._region, self._constants, self._calibration = region, constants, calibration
        self._weights = [
            (index, node)
            for index, node in enumerate(region.inputs)
            if node in region.frozen
            and nodes.example(node).dim() > 1
            and nodes.example(node).layout == torch.strided
        ]
        self._functions: dict[frozenset[Node], _native.Function] = {}

    def _function_for(self, arguments: Sequence[Any]) -> _native.Function:
        keeps_float, weights = self._calibration.keeps_float, self._region.options.weights
        in_float = frozenset(node for index, node in self._weights if keeps_float(arguments[index], weights))
        if in_float not in self._functions:
            with _stats.compiling(), private.plain_dispatch():
                self._functions[in_float] = make(replace(self._region, in_float=in_float), self._constants)
        return self._functions[in_float]

    def __call__(self, *arguments: Any) -> Any:
        return self._function_for(arguments)(*arguments)

    def consume(self, arguments: list[Any]) -> Any:
        return self._function_for(arguments).consume(arguments)


def _has_complex_edges(region: Region) -> bool:
    return any(map(nodes.is_complex, (*region.inputs, *region.outputs)))


def _converting(function: Run, region: Region, before: Run, after: Run) -> Run:
    """Applies the two to the region's complex inputs and outputs, for which a segment has real tensors."""
    inputs, outputs = ([*map(nodes.is_complex, edge)] for edge in (region.inputs, region.outputs))

    def converted(convert: Run, values: Sequence[Any], flags: list[bool]) -> list[Any]:
        return [convert(value) if flag else value for value, flag in zip(values, flags, strict=True)]

    def run(*arguments: Any) -> list[Any]:
        return converted(after, function(*converted(before, arguments, inputs)), outputs)

    return run if _has_complex_edges(region) else function


class Planner:
    """Steps read and fill numbered slots, one for each node that needs a real value."""

    def __init__(self, region: Region, constants: Mapping[Node, Any], refused: frozenset[Node]) -> None:
        given = [node for node in region.inputs if node not in constants]
        self.description = _function.Description(len(given))
        self._region = region
        self._refused = refused
        self._placed = placement.assign(region, refused)
        self._place = {node: index for index, node in enumerate(region.nodes)}
        self._slots = {node: slot for slot, node in enumerate(given)}
        self._slots |= {node: self.description.constant(value) for node, value in constants.items()}
        self._any_layout = self._find_any_layout()
        self._restored: set[Node] = set()
        self._cuts = schedule.find_cuts(region)
        self._emit_stages(schedule.stages(region, self._placed, self._cuts))

    def real_slot(self, value: Any) -> int:
        """The slot of a value that leaves the programs, after the steps that make it as eager would."""
        if not isinstance(value, Node):
            return self.description.constant(value)
        if value not in self._slots:
            self._emit_call(value)
        return self._slots[value]

    def _find_any_layout(self) -> frozenset[Node]:
        """The tensors that only programs read, and the inputs that arrive in any layout."""
        region, placed = self._region, self._placed
        seen = {
            source
            for node in region.nodes
            if placed[node] is Placement.PYTHON
            for source in node.all_input_nodes
        }
        seen.update(
            output
            for output in region.outputs
            if isinstance(output, Node)
            and (output not in region.any_layout or placed[output] is Placement.FLOATING)
        )
        compiled = {node for node in region.nodes if placed[node] is Placement.COMPILED}
        hidden = nodes.free_layouts(compiled - {placement.base(node, placed) for node in seen})
        return hidden | (region.any_layout & set(region.inputs))

    def _emit_stages(self, stages: dict[Node, int]) -> None:
        groups: defaultdict[tuple[int, str], list[Node]] = defaultdict(list)
        for node, stage in stages.items():
            groups[stage, schedule.device_of(node) if stage % 2 else ""].append(node)
        group_of = {node: group for group, members in groups.items() for node in members}
        exported = {
            source
            for node in stages
            for source in schedule.sources(node, self._placed)
            if group_of.get(source) != group_of[node]
        }
        for output in (output for output in self._region.outputs if isinstance(output, Node)):
            floating = self._placed[output] is Placement.FLOATING
            exported.update(schedule.sources(output, self._placed) if floating else [output])
        for (stage, device), members in sorted(groups.items()):
            if not self._cuts.isdisjoint(members):
                # Saved tensors come from Wick's pool, but gradients from PyTorch's allocator.
                self.description.call(_native.pool_trim, [])
            if stage % 2:
                self._emit_segment(members, exported, torch.device(device))
            else:
                for node in members:
                    self._emit_call(node)

    def _emit_segment(self, members: list[Node], exported: set[Node], device: torch.device) -> None:
        region = self._segment_region(members, exported)
        refused = self._refused

        def cut_around(node: Node) -> Any:
            function = make(region, {}, refused | {node})
            return _converting(function, region, _function.unstacked, _function.stacked)

        described = segment.describe(region, device, cut_around)
        reads = [self._slots[node] for node in region.inputs]
        self._slots.update(zip(region.outputs, self._add_segment(region, described, reads), strict=True))

    def _add_segment(self, region: Region, described: _function.Segment, reads: list[int]) -> Sequence[int]:
        if not (startup.checks() or _has_complex_edges(region)):
            return self.description.segment(described, reads)
        run = _converting(_function.of_segment(described), region, _function.stacked, _function.unstacked)
        if startup.checks():
            run = partial(startup.tool("check").checked, region, run)
        return self.description.call(run, reads, len(region.outputs))

    def _segment_region(self, members: list[Node], exported: set[Node]) -> Region:
        inside = set(members)
        pending, outside = list(members), set()
        while pending:
            for source in set(pending.pop().all_input_nodes) - inside:
                if self._placed[source] is Placement.FLOATING:
                    inside.add(source)
                    pending.append(source)
                else:
                    outside.add(source)
        # Numbers come first among the inputs, since they tell one shape from another soonest.
        inputs = sorted(outside, key=lambda node: (nodes.is_tensor(node), self._slots[node]))
        return replace(
            self._region,
            inputs=inputs,
            nodes=sorted(inside, key=self._place.__getitem__),
            outputs=[*sorted((node for node in members if node in exported), key=nodes.is_number)],
            any_layout=self._any_layout,
            saved=frozenset(),
        )

    def _emit_call(self, node: Node) -> None:
        function = fallback.function(node)
        if nodes.takes_flat_arguments(node):
            reads = [*map(self._eager_slot, node.args)]
        else:
            function = nodes.as_function(node, function)
            reads = [*map(self._eager_slot, node.all_input_nodes)]
        (self._slots[node],) = self.description.call(function, reads)

    def _eager_slot(self, value: Any) -> int:
        slot = self.real_slot(value)
        if isinstance(value, Node) and value in self._any_layout and value not in self._restored:
            self._restored.add(value)
            (slot,) = self.description.call(partial(fallback.with_eager_strides, value), [slot])
            self._slots[value] = slot
        return slot
