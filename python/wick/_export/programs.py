"""Makes the graph of an `ExportedProgram` stand alone: functional, with its writes and the checks of its
sizes in it, and with no op that only serves PyTorch."""

import math
import operator
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node

from wick import _ops
from wick import _torch_private as private
from wick._compile import builder, composites, nodes, resizing, writes
from wick._export import pairs, signature
from wick._ops import registry
from wick._ops.rules.decomposed import DECOMPOSED
from wick._ops.symbols import larger
from wick._patches import Patch

aten = torch.ops.aten

_NEEDLESS = (aten._assert_tensor_metadata, aten.sym_constrain_range, aten.sym_constrain_range_for_size)
_ON_SYMBOLS = {
    each.__name__: builder.ON_SYMBOLS[each]
    for each in (torch.sym_max, torch.sym_min, torch.sym_float, torch.sym_int)
}
_WRITES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
_TENSORS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


class Stored(NamedTuple):
    name: str
    tensor: torch.Tensor
    is_state: bool

    @property
    def identity(self) -> Hashable:
        return _identity(self.tensor)


class Program(NamedTuple):
    """The graph's placeholders are those in `stored`, and the inputs of `signature`."""

    name: str
    module: GraphModule
    stored: dict[Node, Stored]
    signature: signature.Signature


def _identity(tensor: torch.Tensor) -> Hashable:
    memory = tensor.data_ptr() if tensor.numel() else id(tensor)
    return memory, tensor.dtype, tensor.shape, tensor.stride()


def trace(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    with torch.no_grad(), composites.replaced():
        return _exported(model, args, kwargs, dynamic_shapes=dynamic_shapes)


def _root(original: Callable[[Any], float], number: Any) -> Any:
    return torch.sym_sqrt(number) if isinstance(number, torch.SymInt | torch.SymFloat) else original(number)


def _exported(*arguments: Any, **options: Any) -> ExportedProgram:
    try:
        with Patch.ROOTS.set_meanwhile(math, "sqrt", update_wrapper(partial(_root, math.sqrt), math.sqrt)):
            return torch.export.export(*arguments, **options)
    except RuntimeError as error:
        if not (found := re.match(r"Found <class '(.+?)'> in output", str(error))):
            raise
        raise TypeError(
            f"wick: the model's result holds a {found[1]}, which no file can give. Return its tensors, or "
            'leave it out: for a Transformers model, pass kwargs={"use_cache": False}'
        ) from error


def prepare(named: Mapping[str, ExportedProgram], dimensions: Sequence[Any]) -> list[Program]:
    """`dimensions` has each argument's part of `dynamic_shapes`, where that is known."""
    table = _decompositions(named.values())
    functional = {name: _functional(program, table) for name, program in named.items()}
    written = {
        _identity(_tensor(named[name], spec.target))
        for name, program in functional.items()
        for spec in program.graph_signature.output_specs
        if spec.kind in _WRITES
    }
    prepared = [_prepare(name, named[name], functional[name], written, dimensions) for name in named]
    _check_apart([each for program in prepared for node, each in program.stored.items() if node.users])
    return prepared


def _check_apart(stored: Sequence[Stored]) -> None:
    """The file gives each tensor memory of its own, where a write to one would be lost on the other."""
    distinct = [*{each.identity: each for each in stored}.values()]
    tensors = tuple(each.tensor for each in distinct)
    for state in distinct:
        if state.is_state and writes.overlap(tensors, tuple(each is state for each in distinct)):
            raise ValueError(
                f"wick: the model writes to {state.name!r}, which shares memory with another tensor"
            )


def _decompositions(programs: Iterable[ExportedProgram]) -> dict[Any, Callable[..., Any]]:
    """Wick's rules take their ops whole. The others become simpler ops, as far as PyTorch knows how."""
    table = {op: each for op, each in torch.export.default_decompositions().items() if not _ops.has_rule(op)}
    parts = (part for program in programs for part in program.graph_module.modules())
    calls = [node for part in parts if isinstance(part, GraphModule) for node in part.graph.nodes]
    with resizing.kept_whole(), composites.replaced():
        for op in {node.target for node in calls}:
            if isinstance(op, private.OpOverload) and private.is_composite(op) and not _ops.has_rule(op):
                table[op] = private.composite_kernel(op)
    # The rules that trace a decomposition need plain sizes, and PyTorch's tracer does not.
    if not all(nodes.is_static(nodes.example(node)) for node in calls if nodes.is_tensor(node)):
        prims = [getattr(torch.ops.prims, name).default for name in torch.ops.prims]
        traced = [*map(registry.aten, DECOMPOSED.split()), *(op for op in prims if hasattr(op, "impl_aten"))]
        table |= {
            op: private.decomposition_of(op) for op in traced if op not in prims or not _ops.has_rule(op)
        }
    return table


def _functional(program: ExportedProgram, table: Mapping[Any, Callable[..., Any]]) -> ExportedProgram:
    """PyTorch refuses writes to any tensor of the model's but a buffer, so the others pass for buffers."""
    constants = [
        each for each in program.graph_signature.input_specs if each.kind == InputKind.CONSTANT_TENSOR
    ]
    try:
        for spec in constants:
            spec.kind, spec.persistent = InputKind.BUFFER, False
        with torch.no_grad(), composites.replaced():
            functional: ExportedProgram = program.run_decompositions(dict(table))
        return functional
    finally:
        for spec in constants:
            spec.kind, spec.persistent = InputKind.CONSTANT_TENSOR, None


def _tensor(program: ExportedProgram, target: Any) -> torch.Tensor:
    tensor: torch.Tensor = (
        program.state_dict[target] if target in program.state_dict else program.constants[target]
    )
    return tensor


def _prepare(
    name: str,
    original: ExportedProgram,
    program: ExportedProgram,
    written: set[Hashable],
    dimensions: Sequence[Any],
) -> Program:
    graph, specs = program.graph, program.graph_signature
    pairs.at_edges(graph)
    stored: dict[Node, Stored] = {}
    by_target: dict[Any, Node] = {}
    given: list[tuple[Node, Any]] = []
    for node, spec in zip(graph.find_nodes(op="placeholder"), specs.input_specs, strict=True):
        if spec.kind in _TENSORS:
            has_it = spec.target in original.state_dict or spec.target in original.constants
            tensor = _tensor(original if has_it else program, spec.target)
            stored[node] = Stored(str(spec.target), pairs.of_tensor(tensor), _identity(tensor) in written)
            by_target[spec.target] = node
        elif spec.kind == InputKind.USER_INPUT:
            given.append((node, spec.arg))
        elif spec.kind != InputKind.TOKEN:
            raise TypeError(f"wick: the model's input {spec.arg.name!r} is an object, which no file can hold")
    results, updates = [], []
    for value, spec in zip(graph.output_node().args[0], specs.output_specs, strict=True):
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            raise ValueError(
                f"wick: the model writes to its argument {spec.target!r}; "
                "keep such state in a buffer, or return the new value"
            )
        if spec.kind in _WRITES:
            updates.append((by_target[spec.target], value))
        elif spec.kind == OutputKind.USER_OUTPUT:
            results.append(value)

    described = signature.describe(program, given, results, dimensions)
    for node, _ in given:
        if not (nodes.is_tensor(node) or node in described.inputs):
            node.meta["val"] = None
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        _check_sizes(original, described, [node for node, _ in given])
    with graph.inserting_before(graph.output_node()):
        outputs = [dense(_as_tensor(value)) for value in described.outputs]
        # Each new value is complete before any state changes.
        for target, value in [(target, dense(value)) for target, value in updates]:
            emit(graph, aten.copy_.default, (target, value), nodes.example(target))
    graph.output_node().args = (outputs,)
    return Program(name, program.graph_module, stored, described)


def emit(graph: Graph, target: Any, args: tuple[Any, ...], example: Any, **kwargs: Any) -> Node:
    node = graph.call_function(target, args, kwargs)
    node.meta["val"] = example
    return node


def dense(node: Node) -> Node:
    """A row-major copy, which costs nothing where the node is computed for it."""
    return emit(
        node.graph,
        aten.clone.default,
        (node,),
        _like(node, nodes.example(node).shape, nodes.example(node).dtype),
        memory_format=torch.contiguous_format,
    )


def _like(node: Node, shape: Any, dtype: torch.dtype) -> torch.Tensor:
    with private.fake_mode_of(node.graph):
        return torch.empty(shape, dtype=dtype, device="cpu")


def _as_tensor(node: Node) -> Node:
    if nodes.is_tensor(node):
        return node
    dtype = signature.dtype_of_number(nodes.example(node))
    return emit(node.graph, aten.scalar_tensor.default, (node,), _like(node, (), dtype), dtype=dtype)


def item(node: Node, example: Any) -> Node:
    """The file reads a scalar only in the type that Python would give it."""
    dtype = signature.dtype_of_number(example)
    wide = emit(
        node.graph, aten._to_copy.default, (node,), _like(node, nodes.example(node).shape, dtype), dtype=dtype
    )
    return emit(node.graph, aten._local_scalar_dense.default, (wide,), example)


def as_array_input(number: Node) -> Node:
    """A new placeholder, whose one element takes the place of that placeholder's number."""
    graph, example = number.graph, nodes.example(number)
    with graph.inserting_after(number):
        array = graph.placeholder(f"{number.name}_array")
    array.meta["val"] = _like(number, (), signature.dtype_of_number(example))
    number.replace_all_uses_with(emit(graph, aten._local_scalar_dense.default, (array,), example))
    return array


def tidy(graph: Graph) -> None:
    """Leaves only steps that a file can take. A branch or a loop gets its tensors whole and dense."""
    for node in [*graph.nodes]:
        packet = getattr(node.target, "overloadpacket", None)
        with graph.inserting_before(node):
            if packet is aten._local_scalar_dense:
                read = item(nodes.first_input(node), nodes.example(node))
                read.meta = node.meta
                node.replace_all_uses_with(read)
            elif packet is aten._assert_async:
                message = node.args[1] if len(node.args) > 1 else "an assertion of the model's has failed"
                emit(graph, aten._assert_scalar.default, (item(nodes.first_input(node), True), message), None)
            elif isinstance(node.target, private.HigherOrderOperator):
                for source in filter(nodes.is_tensor, node.all_input_nodes):
                    if source.op != "placeholder" or node.target.name() in ("scan", "map_impl"):
                        node.replace_input_with(source, dense(source))
        if packet in (*_NEEDLESS, aten._local_scalar_dense, aten._assert_async):
            graph.erase_node(node)


# Checks of the inputs' sizes, beyond their ranges


def _check(graph: Graph, holds: Callable[..., Any], sizes: tuple[Node, ...], message: str) -> None:
    condition = emit(graph, lambda *numbers: bool(holds(*numbers)), sizes, True)
    condition.meta["takes_symbols"] = True
    emit(graph, aten._assert_scalar.default, (condition, message), None)


def _check_sizes(program: ExportedProgram, described: signature.Signature, given: list[Node]) -> None:
    """Sizes that the trace has related must be so in each call."""
    sizes: dict[tuple[Node, int], Node] = {}
    for node in described.inputs:
        if not nodes.is_tensor(node):
            continue
        for axis, size in enumerate(nodes.example(node).shape):
            if not isinstance(private.expression_of(size), int):
                sizes[node, axis] = emit(node.graph, aten.sym_size.int, (node, axis), size)
    known: dict[Any, tuple[Node, int]] = {}
    for place, size in sorted(
        sizes.items(), key=lambda each: not private.expression_of(nodes.example(each[1])).is_Symbol
    ):
        formula = private.expression_of(nodes.example(size))
        parts = [part for part in known if part.free_symbols & formula.free_symbols]
        if not formula.is_Symbol or formula in known:
            holds = partial(_fits, formula, parts)
            others = " and ".join(f"dimension {known[part][1]} of '{known[part][0].name}'" for part in parts)
            message = (
                f"dimension {place[1]} of the input '{place[0].name}' must be {described.text_of(formula)}"
            )
            _check(
                size.graph,
                holds,
                (size, *(sizes[known[part]] for part in parts)),
                f"{message}, to fit {others}" if parts else message,
            )
        known.setdefault(formula, place)
    numbers = [node for node in described.inputs if not nodes.is_tensor(node)]
    for text, check in private.export_guards(program, _ON_SYMBOLS).items() if sizes or numbers else ():
        holds = partial(_passes, check, given, [*sizes, *numbers])
        if text.endswith((" >= 2", " != 1")) and not numbers:
            holds = partial(_passes_from_two, holds)
        _check(given[0].graph, holds, (*sizes.values(), *numbers), f"the sizes must satisfy {text}")


def _fits(formula: Any, parts: list[Any], size: Any, *others: Any) -> Any:
    """Whether `size` is the formula's value where the parts have the other values."""
    values = dict(zip(parts, others, strict=True))
    for part, value in [*values.items(), (formula, size)]:
        unknown = part.free_symbols - values.keys()
        if len(unknown) == 1 and part.diff(symbol := unknown.pop()).is_Integer:  # as in 2 * n + 1
            rest = part.subs(symbol, 0)
            values[symbol] = (value - builder.size_of(int(rest) if rest.is_Integer else rest, values)) // int(
                part.diff(symbol)
            )
    return operator.eq(size, builder.size_of(formula, values))


class _Sized:
    """What PyTorch's guards see of a tensor."""

    def __init__(self, shape: tuple[Any, ...]) -> None:
        self.shape = shape

    def size(self) -> tuple[Any, ...]:
        return self.shape

    def stride(self) -> tuple[Any, ...]:
        return nodes.row_major(self.shape)

    def storage_offset(self) -> int:
        return 0


def _passes(check: Callable[..., Any], given: list[Node], places: list[Any], *numbers: Any) -> Any:
    values = dict(zip(places, numbers, strict=True))

    def stand_in(node: Node) -> Any:
        if not nodes.is_tensor(node):
            return values.get(node, node.meta.get("constant"))
        shape = enumerate(nodes.example(node).shape)
        return _Sized(tuple(values.get((node, axis), private.expression_of(size)) for axis, size in shape))

    return check(*map(stand_in, given))


def _passes_from_two(holds: Callable[..., Any], *sizes: Any) -> Any:
    """The trace takes each size to be 2 or more, and guards what follows from that if it cannot prove it."""
    return holds(*sizes) or holds(*(larger(size, 2) for size in sizes))
