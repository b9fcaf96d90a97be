"""What PyTorch runs: single nodes, and whole graphs."""

import time
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from wick import _native, _stats
from wick import _torch_private as private
from wick._compile import cuda, nodes
from wick._compile.cuda.lowering import is_library_call
from wick._compile.random_inputs import draw, is_only_returned
from wick._device import is_device
from wick._reports import events, sources

aten = torch.ops.aten

Body = Callable[..., Sequence[Any]]

# They compute nothing, so running them in Python is no fallback.
_BOOKKEEPING = (
    aten._assert_scalar,
    aten._assert_tensor_metadata,
    aten._local_scalar_dense,
    aten.sym_constrain_range,
    aten.sym_constrain_range_for_size,
    aten.sym_numel,
    aten.sym_size,
    aten.sym_storage_offset,
    aten.sym_stride,
)


# Their kernels only choose among their bodies and call them, and those are compiled.
_BRANCHES = ("cond", "invoke_subgraph")
# These run in C.
_LOOPS = ("while_loop", "while_loop_stack_output", "scan", "map_impl")


def is_control_flow(node: Node) -> bool:
    return isinstance(node.target, private.HigherOrderOperator) and node.target.name() in _BRANCHES + _LOOPS


def _repeat(
    stacks: bool, condition: Body, body: Body, carried: Sequence[Any], others: Sequence[Any], **_: Any
) -> tuple[Any, ...]:
    results = _native.repeat(condition, body, (*carried, *others), len(carried), stacks)
    # A loop that has not run gives copies.
    return tuple(
        (first[None] if stacks else first).clone()
        if (last is first or last is None) and isinstance(first, torch.Tensor)
        else last
        for first, last in zip(carried, results, strict=True)
    )


def _loop(node: Node) -> Callable[..., Any]:
    op = nodes.op_of(node)
    if op.name().startswith("while_loop"):
        return partial(_repeat, op.name() == "while_loop_stack_output")
    output_count, in_pytorch = len(nodes.example(node)), private.plain_kernel(op)

    def scan(body: Body, *groups: Sequence[Any], **_: Any) -> Any:
        carried, arrays, others = ((), *groups)[-3:]  # A map carries nothing.
        if not (arrays and len(arrays[0])):  # Only the shapes of its results are left to find.
            return in_pytorch(body, *groups)
        inputs = *carried, *arrays, *others
        return _native.scan(body, inputs, len(carried), len(arrays), output_count, len(arrays[0]))

    return scan


def function(node: Node) -> Callable[..., Any]:
    if node.target is aten._local_scalar_dense.default:
        return torch.Tensor.item  # how a changing Python float arrives; several times cheaper than the op
    target: Callable[..., Any] = nodes.op_of(node)
    if is_control_flow(node):
        op = nodes.op_of(node)
        target = _loop(node) if op.name() in _LOOPS else private.plain_kernel(op)
    elif private.resizes_storage(node):
        target = _resize_storage
    elif is_only_returned(node):
        return partial(draw, target)
    name = _counted_name(node)
    return partial(_counted, name, target, sources.traced(node)) if name else target


def _resize_storage(tensor: torch.Tensor, size: int) -> None:
    """Unlike the op, the method is safe for a frozen weight."""
    tensor.untyped_storage().resize_(size)


def _counted(
    name: str, target: Callable[..., Any], stack: list[sources.Source], /, *args: Any, **kwargs: Any
) -> Any:
    _stats.count_fallback(name)
    if events.listeners:
        events.tell_fallback(target if isinstance(target, private.OpOverload) else name, args, kwargs, stack)
    start = time.perf_counter_ns()
    with private.profiler_range("wick::fallback"):
        result = target(*args, **kwargs)
    if isinstance(target, private.OpOverload):  # a higher-order op's time is that of its compiled bodies
        _stats.time_fallback(name, start)
    return result


def _counted_name(node: Node) -> str | None:
    """The name under which the node counts as a fallback, if it does. The device counts its own."""
    if isinstance(node.target, private.HigherOrderOperator):
        if is_control_flow(node):
            return None
        wrapped = [argument for argument in node.args if isinstance(argument, private.OpOverload)]
        return str(wrapped[0].name()) if wrapped else f"higher_order::{node.target.name()}"
    if not isinstance(node.target, private.OpOverload) or node.target.namespace == "profiler":
        return None
    devices = [nodes.device_of(other) for other in (node, *node.all_input_nodes)]
    if any(map(is_device, devices)) or nodes.is_view(node) or node.target.overloadpacket in _BOOKKEEPING:
        return None
    if nodes.is_on_gpu(node) and is_library_call(node.target):
        return None
    return str(node.target.name())


def with_eager_strides(node: Node, tensor: torch.Tensor) -> torch.Tensor:
    strides = nodes.eager_strides(node, tensor.shape)
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


_WITH_TANGENTS = "graph in forward-mode differentiation"


def for_whole_graph(module: GraphModule) -> Callable[..., Any] | None:
    """What runs Dynamo's graph, if Wick cannot compile it."""
    # AOTAutograd moves the resizing to the end, and so reads the input while it has no memory.
    if any(private.resizes_storage(node) and node.args[1] != 0 for node in module.graph.nodes):
        return partial(run_graph, module, "graph that allocates a storage")
    examples = [private.dynamo_example(node) for node in module.graph.nodes]
    for device in dict.fromkeys(tensor.device for tensor in nodes.tensors_in(examples)):
        if device.type != "cpu" and not is_device(device) and (reason := cuda.obstacle(device)):
            _warn_once(f"graphs with {device.type} tensors run in PyTorch, uncompiled: {reason}")
            return partial(run_graph, module, f"graph on {device.type}")
    return None


def unless_in_forward_mode(run: Callable[..., Any], module: GraphModule) -> Callable[..., Any]:
    """A program would drop the tangents, and none of Dynamo's guards sees them."""
    is_in_forward_mode = private.is_in_forward_mode

    def call(*arguments: Any) -> Any:
        return run_graph(module, _WITH_TANGENTS, *arguments) if is_in_forward_mode() else run(*arguments)

    return call


def run_graph(graph: Callable[..., Any], reason: str, *arguments: Any) -> Any:
    _stats.count_fallback(reason)
    if events.listeners:
        events.tell_fallback(f"a {reason}", (), {})
    return graph(*arguments)


def run_with_tangents(module: GraphModule, arguments: list[Any], any_layout: Collection[Node]) -> list[Any]:
    """For a backward graph, whose gradients may be dual tensors."""
    given = zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True)
    restored = [with_eager_strides(node, each) if node in any_layout else each for node, each in given]
    return list(run_graph(Interpreter(module).run, _WITH_TANGENTS, *restored))


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)
