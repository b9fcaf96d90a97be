"""Turns Dynamo's graph into a functional graph of aten ops without AOTAutograd, where that is simple.

AOTAutograd runs a whole graph on fake tensors twice. A graph that records no gradient and writes to no input
needs one run, and only of its distinct calls: the other layers of a model replay what the first recorded.
Anything else, from a write through a view to a custom op, is declined and goes to AOTAutograd.

Gradients, autocast, tensor subclasses, device tensors, changing floats and dependence on data are declined
too.
"""

import functools
import operator
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from wick import _torch_private as private
from wick._compile import nodes, recording, resizing
from wick._compile.recording import DeclinedError, Op, Recording, Ref, require

# Their functions have no effect but through aten ops.
_PURE_MODULES = frozenset(
    [
        "_operator",
        "math",
        "torch",
        "torch.functional",
        "torch.nn.functional",
        "torch._tensor",
        "torch._ops.aten",
        "torch._C._nn",
        "torch._C._linalg",
        "torch._C._special",
    ]
)
_PURE_ATTRIBUTES = ("T", "mT", "H", "mH")
_MEASURING_METHODS = ("size", "stride", "numel", "dim", "storage_offset")


class Trace(NamedTuple):
    graph: Graph
    constants: dict[Node, Any]
    state_inputs: list[int]  # the parameters and buffers among the inputs


def trace(module: GraphModule) -> Trace | None:
    tracer = Tracer()
    try:
        examples = _check(module)
        with private.faking(examples[0]), resizing.kept_whole():
            for node in module.graph.nodes:
                tracer.add(node)
    except Exception:  # AOTAutograd either copes with it, or reports it as it does for every backend
        return None
    for node in reversed(tracer.graph.nodes):
        if node.op == "call_function" and not node.users and not nodes.is_random(node):
            tracer.graph.erase_node(node)
    inputs = module.graph.find_nodes(op="placeholder")
    return Trace(
        tracer.graph, tracer.constants, [i for i, node in enumerate(inputs) if private.is_state(node)]
    )


def _check(module: GraphModule) -> list[torch.Tensor]:
    """Declines what Dynamo's own examples show to be out of reach, before any work. Gives those."""
    require(not (torch.is_autocast_enabled("cpu") or private.is_transforming()), "plain execution")
    require(not nodes.hands_on_symbolic_sizes(module), "static sizes before a graph break")
    *body, output = module.graph.nodes
    for node in body:
        example = private.dynamo_example(node)
        require(example is not None and not nodes.shape_depends_on_data(node), f"a plain value for {node}")
        require(node.op == "placeholder" or _is_pure(node, bool(nodes.tensors_in(example))), f"a pure {node}")
    examples = nodes.tensors_in([private.dynamo_example(node) for node in body])
    require(examples and all(map(recording.is_ordinary, examples)), "ordinary tensors")
    outputs = nodes.tensors_in([private.dynamo_example(node) for node in output.all_input_nodes])
    require(
        not any(x.requires_grad for x in (examples if torch.is_grad_enabled() else outputs)), "no gradient"
    )
    return examples


def _is_pure(node: Node, makes_tensors: bool) -> bool:
    if node.op == "call_method":
        return makes_tensors or node.target in _MEASURING_METHODS
    if node.target is getattr:
        return node.args[1] in _PURE_ATTRIBUTES
    return node.op == "call_function" and getattr(node.target, "__module__", None) in _PURE_MODULES


@dataclass(eq=False)
class _Memory:
    is_input: bool = False
    version: int = 0


@dataclass(eq=False)
class Traced:
    """One tensor object of eager's. Its node is its value until another tensor on its memory is written."""

    node: Node
    memory: _Memory
    version: int = 0
    source: "tuple[Traced, Node] | None" = None  # of a view that writes through: its base, and the call

    def read(self) -> Node:
        require(self.version == self.memory.version, "no write that shows through a view")
        return self.node


class Tracer:
    def __init__(self, scatters: Mapping[Any, Any] | None = None) -> None:
        """`scatters` has the views whose writes reach their base, with the op that does it."""
        self._scatters = scatters or {}
        self.graph = Graph()
        self._origin: dict[str, Any] = {}  # where the user's code makes the node that is being added
        self.constants: dict[Node, Any] = {}
        self._values: dict[Node, Any] = {}  # for Dynamo's nodes: trees of Traced and of numbers
        self._integers: dict[Hashable, Node] = {}  # by expression
        self._recordings: dict[Hashable, Recording] = {}
        self._codes: dict[Hashable, int] = {}
        self._example_codes: dict[int, tuple[int, torch.Tensor]] = {}

    def add(self, node: Node) -> None:
        example = private.dynamo_example(node)
        self._origin = {key: node.meta.get(key) for key in ("stack_trace", "nn_module_stack")}
        if node.op == "output":
            self.graph.output(map_aggregate(map_arg(node.args[0], self._values.__getitem__), self._argument))
        elif node.op == "placeholder":
            self._values[node] = self.input(node.name, example)
        elif not nodes.tensors_in(example):
            self._values[node] = tuple(example) if isinstance(example, torch.Size) else example
        elif nodes.is_item(node) and isinstance(self._values[nodes.first_input(node)], list | tuple):
            self._values[node] = self._values[nodes.first_input(node)][node.args[1]]
        else:
            function = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
            self._values[node] = self.call(
                function, map_arg((node.args, node.kwargs), self._values.__getitem__)
            )

    def input(self, name: str, example: Any) -> Any:
        node = self.graph.placeholder(name)
        node.meta["val"] = example
        if isinstance(example, torch.Tensor):
            return Traced(node, _Memory(is_input=True))
        require(isinstance(example, torch.SymInt), "tensors and integers as inputs")
        self._integers.setdefault(private.expression_of(example), node)
        return example

    def measure(self, tensor: Traced) -> None:
        """Lets an input tell those of its sizes that no other does."""
        for axis, size in enumerate(nodes.example(tensor.node).shape):
            if isinstance(size, torch.SymInt) and private.expression_of(size) not in self._integers:
                node = self._emit(torch.ops.aten.sym_size.int, (tensor.node, axis), {}, size)
                self._integers[private.expression_of(size)] = node

    def opaque(self, target: Any, args: tuple[Any, ...], example: torch.Tensor) -> Traced:
        """Adds a node as it is."""
        return Traced(self._emit(target, args, {}, example), _Memory())

    def call(self, function: Any, arguments: Any) -> Any:
        """`arguments` are (args, kwargs), with a Traced for each tensor, as is the result."""
        operands: dict[Traced, int] = {}

        def spell(leaf: Any) -> Any:
            """No argument is a range or a set."""
            if isinstance(leaf, Traced):
                return range(
                    operands.setdefault(leaf, len(operands)), self._code_of(nodes.example(leaf.node))
                )
            require(not isinstance(leaf, torch.SymFloat | torch.SymBool), "no variables but integers")
            return {self._code(private.expression_of(leaf))} if isinstance(leaf, torch.SymInt) else leaf

        key = function, repr(map_aggregate(arguments, spell))
        if key not in self._recordings:
            self._recordings[key] = _record(function, arguments, list(operands))
        ops, result = self._recordings[key]
        tensors = list(operands)
        for op in ops:
            self._replay(op, tensors)
        return map_aggregate(result, lambda leaf: tensors[leaf.index] if isinstance(leaf, Ref) else leaf)

    def _code(self, key: Hashable) -> int:
        return self._codes.setdefault(key, len(self._codes))

    def _code_of(self, example: torch.Tensor) -> int:
        if id(example) not in self._example_codes:
            code = self._code((nodes.layout_of(example), example.requires_grad))
            self._example_codes[id(example)] = code, example
        return self._example_codes[id(example)][0]

    def _replay(self, op: Op, tensors: list[Traced]) -> None:
        read: list[Traced] = []

        def argument(leaf: Any) -> Any:
            if isinstance(leaf, Ref):
                read.append(leaf := tensors[leaf.index])
            return self._argument(leaf)

        node = self._emit(op.target, *map_aggregate((op.args, op.kwargs), argument), op.example)
        if op.overwrites:
            target, *others = read
            require(not target.memory.is_input, "no write to an input")
            require(all(x is target or x.memory is not target.memory for x in others), "no overlap")
            target.memory.version += 1
            target.node, target.version = node, target.memory.version
            while target.source and target.source[0].version == target.version - 1:
                base, view = target.source
                operands = base.node, target.node, *view.args[1:]
                base.node = self._emit(self._scatters[view.target], operands, {}, nodes.example(base.node))
                base.version, target = target.version, base
            return
        results = [node]
        if isinstance(op.example, list | tuple):
            results = [self._emit(operator.getitem, (node, i), {}, item) for i, item in enumerate(op.example)]
        for result in results:
            memory = read[0].memory if nodes.is_view(node) else _Memory()
            source = (read[0], node) if op.target in self._scatters else None
            tensors.append(Traced(result, memory, memory.version, source))

    def _emit(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], example: Any) -> Node:
        node = self.graph.create_node("call_function", target, args, kwargs, name="value")
        node.meta.update(self._origin, val=example)
        return node

    def _argument(self, leaf: Any) -> Any:
        if isinstance(leaf, Traced):
            return leaf.read()
        if isinstance(leaf, torch.Tensor):
            node = self.graph.create_node("get_attr", "constant")
            self.constants[node] = leaf
            return node
        require(not isinstance(leaf, torch.SymFloat | torch.SymBool), "no variables but integers")
        return self._integer(private.expression_of(leaf)) if isinstance(leaf, torch.SymInt) else leaf

    def _integer(self, expression: Any) -> Node | int:
        if isinstance(expression, int):
            return expression
        if expression not in self._integers:
            parts = private.take_apart(expression)
            if parts is None:
                raise DeclinedError(f"simpler arithmetic than {expression}")
            function, operands = parts

            def apply(*pair: Any) -> Node:
                return self._emit(function, pair, {}, function(*map_arg(pair, nodes.example)))

            self._integers[expression] = functools.reduce(apply, map(self._integer, operands))  # type: ignore[assignment]
        return self._integers[expression]


def _record(function: Any, arguments: Any, operands: list[Traced]) -> Recording:
    examples: dict[Traced, torch.Tensor] = {}
    for operand in operands:
        example = nodes.example(operand.node)
        # Replayed calls share their examples, but a recording tells tensors apart by identity.
        examples[operand] = example.detach() if any(example is x for x in examples.values()) else example
    args, kwargs = map_aggregate(arguments, lambda leaf: examples[leaf] if isinstance(leaf, Traced) else leaf)
    found = recording.record(lambda: function(*args, **kwargs), list(examples.values()))
    # Such as requires_grad_, which changes a tensor behind the dispatcher's back.
    name = getattr(function, "__name__", "")
    require(found.ops or name == "__getitem__" or not name.endswith("_"), f"aten ops for {name}")
    return found
