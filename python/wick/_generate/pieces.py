"""Cuts a recording at its requests to the cache, and makes functions of the pieces.

No piece but the one that makes the masks depends on the cache's length. Pieces that differ only in their
weights are one function, so a new size compiles about three small programs, however deep the model is.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from wick import _function, _quantized
from wick import _torch_private as private
from wick._compile import nodes
from wick._compile.options import Options
from wick._compile.recording import require
from wick._export import functions, programs
from wick._export.functions import Builtin, Function
from wick._export.programs import Stored
from wick._export.weights import Quantizer
from wick._generate.recording import Recording, Request, cache_request, grouped_product
from wick._precision import Precision

aten = torch.ops.aten


class Decoder(NamedTuple):
    """As wk_decoder."""

    step: Function
    start: Function | None
    layer_count: int
    key_multiple: int
    most_keys: int


def make(recording: Recording, options: Options, quantizer: Quantizer | None) -> Decoder:
    """With a quantizer, the decoder is for a file. Any other lowers its calls when they are met."""
    if quantizer:
        quantizer.rewrite(recording.graph, recording.weights, options.precision)
    cutter = _Cutter(recording, options, quantizer)
    appends = [node for node in recording.graph.nodes if _is_append(node)]
    own = [node for node in appends if node.args[1] < recording.layer_count]
    crossing = [node for node in appends if node not in own]
    step = cutter.function([*recording.inputs, *recording.context], own, [recording.logits])
    start = cutter.function(recording.context, crossing, []) if recording.context else None
    return Decoder(step, start, recording.layer_count, recording.key_multiple, recording.most_keys)


def _is_append(node: Node) -> bool:
    return node.target is cache_request and node.args[0] is Request.APPEND


def _is_cut(node: Node) -> bool:
    return node.target is cache_request or node.target is grouped_product


def _draws(node: Node) -> bool:
    is_attention = node.target is aten._scaled_dot_product_flash_attention_for_cpu.default  # has no dropout
    return nodes.is_random(node) and not is_attention


class _Cutter:
    def __init__(self, recording: Recording, options: Options, quantizer: Quantizer | None) -> None:
        self._recording, self._options, self._quantizer = recording, options, quantizer
        self._weights = recording.weights
        self._kinds: dict[Node, Hashable] = {}  # what a node does to its operands
        self._pieces: dict[Hashable, Function] = {}
        # Sizes and views of weights cost nothing, so each piece that needs one makes its own.
        self._free: set[Node] = set()
        self._merge_equal_nodes()
        self._order = {node: place for place, node in enumerate(recording.graph.nodes)}

    def _merge_equal_nodes(self) -> None:
        """So what each layer does to the mask is done once, in the first piece."""
        first: dict[Hashable, Node] = {}
        for node in self._recording.graph.nodes:
            if node in self._weights:
                key: Hashable = id(self._weights[node].tensor)
            elif node.op == "call_function":
                require(not _draws(node), f"no random op such as {node.target}")
                operands = node.all_input_nodes
                places = {operand: slice(index) for index, operand in enumerate(operands)}
                self._kinds[node] = node.target, repr(map_arg((node.args, node.kwargs), places.__getitem__))
                key = self._kinds[node], *operands
                is_weight = nodes.is_view(node) and nodes.owner(node) in self._weights
                if is_weight or nodes.is_number(node):
                    self._free.add(node)
            else:
                continue
            if first.setdefault(key, node) is not node and node is not self._recording.logits:
                node.replace_all_uses_with(first[key])

    def function(self, inputs: Sequence[Node], appends: Sequence[Node], results: Sequence[Node]) -> Function:
        """It takes the cache first."""
        self._description = _function.Description(1 + len(inputs))
        self._slots = {node: 1 + slot for slot, node in enumerate(inputs)}
        self._live = _ancestors([*appends, *results])
        self._results = results
        waiting: dict[Any, Node] = {}  # A layer's append waits for its first use, which saves a piece.
        members: list[Node] = []
        for node in sorted(self._live, key=self._order.__getitem__):
            if _is_append(node):
                waiting[node.args[1]] = node
            elif _is_cut(node):
                self._add_piece(members)
                members = []
                if node.target is grouped_product:
                    self._add_groups(node)
                    continue
                for request in filter(None, (waiting.pop(node.args[1], None), node)):
                    self._add_request(request)
            elif node.op == "call_function" and node not in self._free:
                members.append(node)
        self._add_piece(members)
        for request in waiting.values():
            self._add_request(request)
        return Function(self._description.objects, self._description.words([*map(self._slot, results)]))

    def _slot(self, value: Any) -> int:
        if not isinstance(value, Node):
            return self._description.constant(int(value) if isinstance(value, Request) else value)
        if value not in self._slots:
            require(
                value in self._weights, "cross-attention's keys and values from the encoder's result alone"
            )
            self._slots[value] = self._description.constant(self._weights[value])
        return self._slots[value]

    def _call(self, builtin: Builtin, reads: Sequence[int], results: Sequence[Node]) -> None:
        slots = self._description.call(builtin, reads, len(results))  # type: ignore[arg-type]
        self._slots.update(zip(results, slots, strict=True))

    def _add_request(self, node: Node) -> None:
        self._call(Builtin.CALL, [0, *map(self._slot, node.args)], [] if _is_append(node) else [node])

    def _add_piece(self, members: list[Node]) -> None:
        if not members:
            return
        terms: dict[Node, Any] = {}  # in order: an input's layout, or a node's kind and operands
        numbers: dict[Node, int] = {}
        inside = set(members)

        def number(node: Node) -> int:
            if node not in numbers:
                if node in inside or node in self._free:
                    terms[node] = self._kinds[node], *map(number, node.all_input_nodes)
                else:
                    require(nodes.is_tensor(node), "an op's results on one side of attention")
                    example = nodes.example(node)
                    terms[node] = (
                        node in self._weights,
                        example.dtype,
                        *map(private.expression_of, example.shape),
                    )
                numbers[node] = len(numbers)
            return numbers[node]

        for node in members:
            number(node)
        inputs = [node for node in terms if node not in inside and node not in self._free]
        outputs = [
            node
            for node in members
            if node in self._results or any(user in self._live and user not in inside for user in node.users)
        ]
        key = (*terms.values(), *map(number, outputs))
        if key not in self._pieces:
            self._pieces[key] = self._plan([*terms], inputs, outputs)
        self._call(Builtin.CALL, [*map(self._slot, [self._pieces[key], *inputs])], outputs)

    def _plan(self, members: list[Node], inputs: list[Node], outputs: list[Node]) -> Function:
        graph, copies = Graph(), dict[Node, Node]()
        for node in inputs:
            copies[node] = _placeholder(graph, nodes.example(node))
        for node in members:
            if node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        frozen = [copies[node] for node in inputs if node in self._weights]
        return self._finish(graph, [copies[node] for node in outputs], frozen)

    def _finish(self, graph: Graph, outputs: list[Node], frozen: list[Node]) -> Function:
        graph.output([*map(programs.dense, outputs)])
        return functions.of_graph(graph, frozen, self._options, is_saved=bool(self._quantizer))

    def _add_groups(self, node: Node) -> None:
        """Each expert's weight is one of its own, which is packed or quantized as any other."""
        rows, stacked, ends = node.all_input_nodes
        axes: Any = stacked.args[1:]
        is_transposed = stacked.target is aten.transpose.int and {each % 3 for each in axes} == {1, 2}
        stacked = nodes.first_input(stacked) if is_transposed else stacked
        require(stacked in self._weights, "experts whose weights are parameters")
        name, tensor, _ = self._weights[stacked]
        experts = [Stored(f"{name}.{index}", each, False) for index, each in enumerate(tensor.detach())]
        quantizer = self._quantizer or Quantizer(Precision.FULL)
        quantized = [
            quantizer.made(title, (each if is_transposed else each.T)[None]) for title, each, _ in experts
        ]
        experts = [made[1] if made else plain for made, plain in zip(quantized, experts, strict=True)]
        key = grouped_product, is_transposed, tensor.dtype, tensor.shape[1:]
        if key not in self._pieces:
            graph, example, first = Graph(), nodes.example(rows), experts[0].tensor
            with private.faking(example):
                given = example.new_empty(self._recording.group_rows, example.shape[1])
                left = _placeholder(graph, given)
                weight = _placeholder(graph, given.new_empty(first.shape, dtype=first.dtype))
                if made := quantized[0]:
                    columns = nodes.example(node).shape[1]
                    product = nodes.emit(left, _quantized.linear, left, weight, None, made[0], columns)
                else:
                    right = nodes.emit(weight, aten.t.default, weight) if is_transposed else weight
                    product = nodes.emit(left, aten.mm.default, left, right)
            self._pieces[key] = self._finish(graph, [product], [weight])
        self._call(Builtin.GROUPED, [*map(self._slot, [self._pieces[key], rows, ends, *experts])], [node])


def _placeholder(graph: Graph, example: torch.Tensor) -> Node:
    node = graph.placeholder("input")
    with private.faking(example):
        node.meta["val"] = example.new_empty(example.shape)
    return node


def _ancestors(roots: Iterable[Node]) -> set[Node]:
    found, pending = set(), [*roots]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found
