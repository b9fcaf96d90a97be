"""Questions about the nodes of AOTAutograd's FX graphs, each of which has a fake tensor as its example."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from wick import _native, _ops
from wick import _torch_private as private
from wick._ops.lowered import TensorMeta
from wick._ops.values import at_least_one
from wick._ops.values import row_major as row_major

aten = torch.ops.aten

NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)

# Their schemas hide that they alias their argument.
_UNDECLARED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
# Stands in for a size that depends on data.
_GUESSED_SIZE = 256


class NoHintError(Exception):
    """A number depends on data, so the trace has no example of it."""


def example(node: Node) -> Any:
    return node.meta.get("val")


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def is_tensor(node: Node) -> bool:
    return isinstance(example(node), torch.Tensor)


def is_number(node: Node) -> bool:
    return isinstance(example(node), NUMBERS)


def is_item(node: Node) -> bool:
    """Whether the node picks one of an op's several results."""
    return node.target is operator.getitem


def is_builtin(node: Node) -> bool:
    op = node.target
    return isinstance(op, private.OpOverload) and (op.namespace in ("aten", "prims") or _ops.has_rule(op))


def op_of(node: Node) -> Any:
    """The node's target, for callers that know it to be an op."""
    return node.target


def first_input(node: Node) -> Node:
    return node.all_input_nodes[0]


def takes_flat_arguments(node: Node) -> bool:
    """Whether each argument is positional, and is a node or holds none."""
    others = [argument for argument in node.args if not isinstance(argument, Node)]
    nested: list[Node] = []
    map_arg(others, nested.append)
    return not (nested or node.kwargs)


def as_function(node: Node, target: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `target` with the node's arguments, given the values of its `all_input_nodes`."""
    places = {source: index for index, source in enumerate(node.all_input_nodes)}
    arguments = node.args, node.kwargs

    def call(*values: Any) -> Any:
        args, kwargs = map_arg(arguments, lambda source: values[places[source]])
        return target(*args, **kwargs)

    return call


def is_view(node: Node) -> bool:
    """Whether the result shares the memory of the first argument."""
    if is_item(node):
        return is_view(first_input(node))
    if not (is_builtin(node) and (op_of(node).is_view or op_of(node).overloadpacket in _UNDECLARED_VIEWS)):
        return False
    # PyTorch's formulas also take views of Python numbers, such as a complex factor's conjugate.
    viewed = node.args[0] if node.args else node.kwargs.get("self")
    return isinstance(viewed, Node) and not is_number(viewed)


def strip(node: Node, condition: Callable[[Node], bool]) -> Node:
    """Follows first arguments for as long as the condition holds."""
    while condition(node):
        node = first_input(node)
    return node


def owner(node: Node) -> Node:
    """The node that made the memory which `node` shows."""
    return strip(node, is_view)


def is_write(node: Node) -> bool:
    """Whether it stores an input's new value: the form in which AOTAutograd keeps a mutation."""
    return node.target is aten.copy_.default and first_input(node).op == "placeholder"


def mutates(node: Node) -> bool:
    if isinstance(node.target, private.OpOverload):
        # Some schemas hide it, as that of Inductor's op which frees a storage does.
        schema = private.schema_of(node.target)
        return schema.is_mutable or (schema.name.endswith("_") and not schema.returns)
    return isinstance(node.target, private.HigherOrderOperator)


def is_random(node: Node) -> bool:
    return is_builtin(node) and torch.Tag.nondeterministic_seeded in op_of(node).tags


def shape_depends_on_data(node: Node) -> bool:
    return bool(node.meta.get("unbacked_bindings"))


def device_of(node: Node) -> torch.device:
    tensors = tensors_in(example(node))
    return tensors[0].device if tensors else torch.device("cpu")


def is_on_gpu(node: Node) -> bool:
    return device_of(node).type == "cuda"


def is_plain(tensor: torch.Tensor, signed: bool = False) -> bool:
    """Whether a program can take or make such a tensor; with `signed`, have it as a view of another."""
    return (
        tensor.layout == torch.strided
        and _ops.is_lowered(tensor.dtype)
        and tensor.dim() + tensor.is_complex() <= _native.MAX_RANK
        and not (tensor.is_nested or (tensor.is_neg() and not signed))
    )


def is_complex(node: Node) -> bool:
    return is_tensor(node) and example(node).is_complex()


def is_addressable(tensor: torch.Tensor) -> bool:
    """Whether its strides and its storage tell where its elements are."""
    is_strided = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_strided and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def is_ordinary(tensor: torch.Tensor) -> bool:
    return is_addressable(tensor) and is_plain(tensor)


def hands_on_symbolic_sizes(module: GraphModule) -> bool:
    """AOTAutograd marks such results, which saves Dynamo a trace of the next graph with static sizes."""
    outputs = [private.dynamo_example(node) for node in module.graph.output_node().all_input_nodes]
    return private.graph_break_of(module) is not None and not all(map(is_static, tensors_in(outputs)))


def hint(number: Any) -> Any:
    """The value that a number, symbolic or not, had in the traced call."""
    value = number if isinstance(number, bool | int | float) else private.symbol_hint(number)
    if value is None:
        raise NoHintError
    return value


def has_hint(number: Any) -> bool:
    return isinstance(number, bool | int | float) or private.symbol_hint(number) is not None


def is_same_number(first: Any, second: Any) -> bool:
    """Whether two integers are equal in every call. Asking adds no guard."""
    return bool(private.expression_of(first) == private.expression_of(second))


def meta_of(tensor: torch.Tensor) -> TensorMeta:
    return TensorMeta(tensor.dtype, tuple(map(hint, tensor.shape)), tuple(map(hint, tensor.stride())))


def layout_of(example: torch.Tensor) -> tuple[Any, ...]:
    """Can be hashed, and compared without adding a guard."""
    numbers = (*example.shape, *example.stride(), example.storage_offset())
    return example.dtype, example.is_conj(), *map(private.expression_of, numbers)


def is_static(tensor: torch.Tensor) -> bool:
    return all(isinstance(number, int) for number in (*tensor.shape, *tensor.stride()))


def size_symbols(every: Iterable[Node]) -> set[object]:
    """The variables on which the shapes of these nodes depend."""
    return private.symbols_in(size for tensor in tensors_in([*map(example, every)]) for size in tensor.shape)


def byte_count(node: Node) -> int:
    """About how large the node's result is."""
    return sum(
        tensor.element_size() * math.prod(map(size_or_guess, tensor.shape))
        for tensor in tensors_in(example(node))
    )


def size_or_guess(size: int | torch.SymInt) -> int:
    return int(hint(size)) if has_hint(size) else _GUESSED_SIZE


def dense_strides(shape: Sequence[int], order: Iterable[int]) -> tuple[int, ...]:
    """The strides without gaps whose axes are in that order, the fastest first."""
    strides = [0] * len(shape)
    step = 1
    for axis in order:
        strides[axis] = step
        step *= at_least_one(shape[axis])
    return tuple(strides)


def axis_order(meta: TensorMeta) -> list[int]:
    """The axes, the fastest first."""
    return sorted(range(len(meta.shape)), key=lambda axis: (meta.strides[axis], meta.shape[axis], -axis))


def is_dense(meta: TensorMeta) -> bool:
    dense = dense_strides(meta.shape, axis_order(meta))
    return all(size == 1 or a == b for size, a, b in zip(meta.shape, meta.strides, dense, strict=True))


def fills_storage(tensor: torch.Tensor) -> bool:
    """Whether real elements lie side by side from the start of the storage, as far as the trace can tell."""
    try:
        is_real = is_plain(tensor) and not tensor.is_complex()
        return is_real and hint(tensor.storage_offset()) == 0 and is_dense(meta_of(tensor))
    except NoHintError:
        return False


def free_layouts(candidates: Iterable[Node]) -> frozenset[Node]:
    """Those that a program may lay out as it likes, since `eager_strides` can restore them."""
    return frozenset(node for node in candidates if is_tensor(node) and fills_storage(example(node)))


def eager_strides(node: Node, shape: Sequence[int]) -> tuple[int, ...]:
    """What eager's strides are when the node, whose example fills its storage, has that shape."""
    tensor = example(node)
    if is_static(tensor):
        return tuple(tensor.stride())
    return dense_strides(shape, axis_order(meta_of(tensor)))


def emit(like: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """Adds a call to the graph of `like`, whose metadata it takes, with an example of its own."""
    node = like.graph.call_function(op, args, kwargs)
    with tensors_in(example(like))[0].fake_mode:  # type: ignore[attr-defined]
        value = op(*map_arg(args, example), **kwargs)
    node.meta = {**like.meta, "val": value}
    return node


def replace_if_alike(node: Node, new: Node) -> None:
    """Later views depend on the strides, which two forms of one op may choose differently."""
    if meta_of(example(new)) == meta_of(example(node)):
        node.replace_all_uses_with(new)
        node.graph.erase_node(node)


def readers(node: Node) -> list[Node]:
    """The users of the node and of its views."""
    return [reader for user in node.users for reader in (user, *(readers(user) if is_view(user) else ()))]


def is_mutated(node: Node) -> bool:
    """For an input: whether the graph writes to it."""
    writers = [user for user in node.users if isinstance(user.target, private.OpOverload) and mutates(user)]
    return any(first_input(writer) is node for writer in writers)
