"""Plans each graph of a model as a function that needs no Python."""

import enum
import operator
import os
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch.fx import Graph, GraphModule, Node

from wick import _function
from wick import _torch_private as private
from wick._compile import builder, counts, nodes, plan, positions, segment
from wick._compile.options import Options
from wick._compile.recording import DeclinedError
from wick._compile.region import Region
from wick._export import exploring, programs
from wick._export.programs import Program, Stored
from wick._export.weights import Quantizer
from wick._ops import dequantized
from wick._reports import sources

aten = torch.ops.aten


class UnsupportedError(RuntimeError):
    """The model has ops that would need PyTorch."""


class Builtin(enum.IntEnum):
    """As wk_builtin."""

    NOTHING, ITEM, SEED, COND, WHILE_LOOP, SCAN, CALL, GROUPED = range(8)


class Lowerings(NamedTuple):
    kinds: list[list[_function.CallGraph]]
    calls: list[tuple[int, str]]  # the kind, and the error if none of its graphs serves


class Function(NamedTuple):
    # Each is a Stored, a number, a Builtin, an earlier Function or Lowerings.
    objects: list[Any]
    words: list[int]


class Entry(NamedTuple):
    program: Program
    function: Function
    states: list[Stored]


class _Problems(dict[tuple[str, str], dict[str, None]]):
    """By op and reason, the lines that have it."""

    def add(self, node: Node, reason: str) -> None:
        line, module = sources.own(sources.traced(node)), sources.numbered(sources.number_of(node)).module
        self.setdefault((_name_of(node), reason), {})[
            str(line) if line.file or not module else f"the module {module}"
        ] = None

    def check(self) -> None:
        if self:
            lines = (f"\n  {op}, {reason}, at {', '.join(places)}" for (op, reason), places in self.items())
            raise UnsupportedError(
                f"wick: a saved model cannot fall back to PyTorch, as these ops would:{''.join(lines)}"
            )


def _name_of(node: Node) -> str:
    wrapped = [each for each in (node.target, *node.args) if isinstance(each, private.OpOverload)]
    return str(wrapped[0].name()) if wrapped else str(getattr(node.target, "__name__", node.target))


def _in_float(constants: Mapping[Node, Any], options: Options) -> frozenset[Node]:
    """The weights that int8 would hurt. Any other that is saved as floats may be quantized when it loads."""
    return frozenset(
        node
        for node, each in constants.items()
        if options.samples
        and isinstance(each, Stored)
        and options.samples.keeps_float(each.tensor, options.weights)
    )


def make(prepared: Sequence[Program], options: Options, quantizer: Quantizer) -> list[Entry]:
    problems, entries = _Problems(), []
    for program in prepared:
        graph = program.module.graph
        quantizer.rewrite(graph, program.stored, options.precision)
        states = {node: each for node, each in program.stored.items() if each.is_state and node.users}
        weights = {node: each for node, each in program.stored.items() if not each.is_state and node.users}
        inputs = [*states]
        for node in program.signature.inputs:
            if not nodes.is_tensor(node):  # It arrives as an array.
                with graph.inserting_before(next(each for each in graph.nodes if each.op != "placeholder")):
                    node = programs.as_array_input(node)
            inputs.append(node)
        function = _plan(
            program.module, inputs, weights, weights.keys() - _in_float(weights, options), options, problems
        )
        entries.append(Entry(program, function, [*states.values()]))
    problems.check()
    return entries


def _plan(
    module: GraphModule,
    inputs: list[Node],
    stored: Mapping[Node, Stored],
    frozen: Collection[Node],
    options: Options,
    problems: _Problems,
) -> Function:
    graph, constants = module.graph, dict[Node, Any](stored)
    counts.make_explicit(graph)
    positions.make_data(graph)
    dequantized.fuse(graph)
    programs.tidy(graph)
    for node in graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(str(node.target))(module)
        if isinstance(value, torch.Tensor):
            node.meta.setdefault("val", value)
            constants[node] = Stored(str(node.target), value, is_state=False)
        else:
            constants[node] = _plan_body(node, value, frozen, options, problems)
    return _describe(graph, inputs, constants, frozen, options, partial(_Planner, problems=problems))


def of_graph(graph: Graph, frozen: Collection[Node], options: Options, is_saved: bool) -> Function:
    """For a graph of plain ops, whose placeholders are all inputs. Unless the function is to be saved, its
    calls are lowered when they are met."""
    problems = _Problems()
    planner = partial(_Planner if is_saved else _LazyPlanner, problems=problems)
    function = _describe(graph, [*graph.find_nodes(op="placeholder")], {}, frozen, options, planner)
    problems.check()
    return function


def _describe(
    graph: Graph,
    inputs: list[Node],
    constants: Mapping[Node, Any],
    frozen: Collection[Node],
    options: Options,
    make_planner: Callable[[Region, Mapping[Node, Any]], plan.Planner],
) -> Function:
    region = Region(
        inputs=[*inputs, *constants],
        nodes=[node for node in graph.nodes if node.op == "call_function"],
        outputs=[*graph.output_node().args[0]],  # type: ignore[misc]
        any_layout=frozenset(),
        frozen=dict.fromkeys(
            [*frozen, *(node for node, each in constants.items() if isinstance(each, Stored))], 0
        ),
        options=options,
        is_standalone=True,
        in_float=_in_float(constants, options),
    )
    with private.plain_dispatch():
        planner = make_planner(region, constants)
    words = planner.description.words([*map(planner.real_slot, region.outputs)])
    return Function(planner.description.objects, words)


def _operands(node: Node) -> tuple[list[Any], list[Any], list[Any]] | None:
    """Of control flow: the values that it carries, those that it scans, and the others."""
    match getattr(node.target, "__name__", ""), node.args:
        case "cond", (_, _, _, list() | tuple() as others):
            return [], [], [*others]
        case "while_loop", (_, _, list() | tuple() as carried, list() | tuple() as others):
            return [*carried], [], [*others]
        case "scan", (
            _,
            list() | tuple() as carried,
            list() | tuple() as scanned,
            list() | tuple() as others,
        ):
            return [*carried], [*scanned], [*others]
        case "map_impl", (_, list() | tuple() as scanned, list() | tuple() as others):
            return [], [*scanned], [*others]
    return None


def _plan_body(node: Node, body: Any, frozen: Collection[Node], options: Options, problems: _Problems) -> Any:
    uses = [_operands(user) for user in node.users]
    if not (isinstance(body, GraphModule) and uses and uses[0] and None not in uses):
        return Builtin.NOTHING  # Its user is reported.
    graph, (carried, scanned, others) = body.graph, uses[0]
    inputs, output = [*graph.find_nodes(op="placeholder")], graph.output_node()
    results = output.args[0] if isinstance(output.args[0], list | tuple) else [output.args[0]]
    with graph.inserting_before(output):
        output.args = (
            [programs.dense(x) if isinstance(x, Node) and nodes.is_tensor(x) else x for x in results],
        )
    passed = zip(inputs[len(carried) + len(scanned) :], others, strict=True)
    return _plan(
        body,
        inputs,
        {},
        [inner for inner, outer in passed if outer in frozen and len(uses) == 1],
        options,
        problems,
    )


class _Planner(plan.Planner):
    def __init__(self, region: Region, constants: Mapping[Node, Any], problems: _Problems) -> None:
        self._problems = problems
        self._items: dict[Node, Sequence[int]] = {}
        super().__init__(region, constants, frozenset())

    def _add_segment(self, region: Region, described: _function.Segment, reads: list[int]) -> Sequence[int]:
        lowerer = described.lowerer
        assert isinstance(lowerer, segment.Lowerer)
        variables = {node for node in region.inputs if not nodes.is_tensor(node)} - region.size_inputs()
        lowerings = Lowerings([[] for _ in {call.kind for call in described.calls}], [])
        reasons: dict[Hashable, str | None] = {}
        for node, call in zip(lowerer.nodes, described.calls, strict=True):
            operands = builder.operands_of(node)
            is_variable = [operand in variables for operand in operands]
            key = (
                call.kind,
                *is_variable,
                *(str(nodes.example(each)) for each in operands if not nodes.is_tensor(each)),
            )
            if key not in reasons:
                try:
                    runs = exploring.explore(
                        node, lowerer.settings, is_variable, call.result_count, lowerings.kinds[call.kind]
                    )
                    reasons[key] = None if runs else "which Wick lacks for these arguments"
                except exploring.PinnedError:
                    reasons[key] = "which Wick has only for fixed sizes"
            if reason := reasons[key]:
                self._problems.add(node, reason)
            lowerings.calls.append((call.kind, _failure_of(node)))
        calls = [call._replace(source=0) for call in described.calls]
        saved = described._replace(lowerer=lowerings, calls=calls, observer=None)  # type: ignore[arg-type]
        return self.description.segment(saved, reads)

    def _emit_call(self, node: Node) -> None:
        if nodes.is_item(node) and nodes.first_input(node) in self._items:
            self._slots[node] = self._items[nodes.first_input(node)][node.args[1]]  # type: ignore[index]
        elif node.target is aten._local_scalar_dense.default:
            self._slots[node] = self._call(Builtin.ITEM, node.args, -1)[0]
        elif operands := _operands(node):
            builtin = {"cond": Builtin.COND, "while_loop": Builtin.WHILE_LOOP}.get(
                _name_of(node), Builtin.SCAN
            )
            first = {Builtin.COND: node.args[:3], Builtin.WHILE_LOOP: node.args[:2]}.get(
                builtin, (node.args[0], *map(len, operands[:2]))
            )
            arguments = (*first, *(each for part in operands for each in part))
            self._items[node] = self._call(builtin, arguments, len(nodes.example(node)))
            self._slots[node] = self.description.constant(Builtin.NOTHING)
        else:
            if not nodes.is_item(node):
                self._problems.add(node, "which Wick lacks")
            self._slots[node] = self.description.constant(Builtin.NOTHING)

    def _call(self, builtin: Builtin, arguments: Sequence[Any], result_count: int) -> Sequence[int]:
        return self.description.call(builtin, [*map(self.real_slot, arguments)], result_count)  # type: ignore[arg-type]


class _LazyPlanner(_Planner):
    def _add_segment(self, region: Region, described: _function.Segment, reads: list[int]) -> Sequence[int]:
        def refuse(node: Node) -> NoReturn:
            raise DeclinedError(f"other sizes for {_name_of(node)}")

        assert isinstance(described.lowerer, segment.Lowerer)
        lowerer = segment.Lowerer(described.lowerer.settings, refuse)
        lowerer.nodes = described.lowerer.nodes
        return self.description.segment(described._replace(lowerer=lowerer, observer=None), reads)


def _failure_of(node: Node) -> str:
    if assertion := next(filter(builder.is_assertion, (node, *node.users)), None):
        return str(assertion.args[1])
    source = sources.own(sources.traced(node))
    place = f" at {os.path.basename(source.file)}:{source.line}" if source.file else ""
    return f"{_name_of(node)}{place} cannot take the sizes that this call gives it"
