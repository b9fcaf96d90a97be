"""Which nodes a program for the GPU takes. The rules ask the CPU's kernels about dtypes and strides, so the
trace has the last word on those."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from wick import _native, _ops
from wick import _torch_private as private
from wick._compile import nodes
from wick._ops import TensorMeta

aten = torch.ops.aten

_ATTENTION = ("flash", "efficient", "cudnn")
# cuBLAS, cuDNN and PyTorch's attention are to run these, so they are no fallbacks.
_LIBRARY_CALLS = frozenset(
    [
        *("addbmm", "addmm", "addmv", "baddbmm", "bmm", "dot", "mm", "mv", "vdot", "_int_mm", "_scaled_mm"),
        *("convolution", "convolution_backward"),
        *(f"_scaled_dot_product_{kind}_attention{end}" for kind in _ATTENTION for end in ("", "_backward")),
    ]
)
# For 16-bit floats, CUDA's kernels of these take or give float32 where the CPU's do not.
_MIXED = (
    aten._log_softmax,
    aten._log_softmax_backward_data,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten._softmax,
    aten._softmax_backward_data,
    aten.native_batch_norm,
    aten.native_batch_norm_backward,
    aten.native_group_norm,
    aten.native_group_norm_backward,
    aten.native_layer_norm,
    aten.native_layer_norm_backward,
)
_HALVES = (torch.float16, torch.bfloat16)


def _decomposed(op: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return private.decomposition_of(op)(x, *args, **kwargs) if x.is_cuda else NotImplemented


# Only CUDA has kernels of these, and so no rule takes them whole.
DECOMPOSITIONS = {
    op: partial(_decomposed, op)
    for op in (aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default)
}


def is_library_call(op: Any) -> bool:
    return op.namespace == "aten" and op.overloadpacket.__name__ in _LIBRARY_CALLS


def runs(graph: _native.Graph) -> bool:
    """Whether a program can have all of a call's graph. A scatter adds floats in no fixed order."""
    if _native.cuda_lacked_op(graph):
        return False
    return not torch.are_deterministic_algorithms_enabled() or not any(
        op == "scatter" and attributes[0] and _ops.TORCH_DTYPES[graph.dtype(node)].is_floating_point
        for node, (op, _, attributes) in enumerate(graph.nodes())
    )


def as_traced(meta: TensorMeta, example: torch.Tensor, is_view: bool) -> TensorMeta | None:
    """A result with the trace's strides, which later views rely on. None if it differs in more than those."""
    if meta.dtype != example.dtype or len(meta.shape) != example.dim():
        return None
    if any(
        isinstance(size, int) and size != own for size, own in zip(example.shape, meta.shape, strict=True)
    ):
        return None
    if is_view or not nodes.fills_storage(example):
        return meta
    if nodes.is_static(example):
        return meta._replace(strides=tuple(example.stride()))
    return meta._replace(strides=nodes.dense_strides(meta.shape, nodes.axis_order(nodes.meta_of(example))))


def widen_mixed_ops(graph: Graph) -> None:
    """Gives them float32 alone, between casts that fuse with them."""
    for node in [*graph.nodes]:
        if (
            nodes.is_builtin(node)
            and nodes.op_of(node).overloadpacket in _MIXED
            and nodes.is_on_gpu(node)
            and not (nodes.mutates(node) or node.kwargs or _updates_statistics(node))
            and any(map(_is_half, [*node.args]))
        ):
            _widen(node)


def _updates_statistics(node: Node) -> bool:
    """Its schema does not say so."""
    return node.target is aten.native_batch_norm.default and bool(node.args[5]) and node.args[3] is not None


def _is_half(argument: Any) -> bool:
    is_tensor = isinstance(argument, Node) and nodes.is_tensor(argument)
    return (nodes.example(argument).dtype if is_tensor else argument) in _HALVES


def _widen(node: Node) -> None:
    results: Sequence[Node] = [node] if nodes.is_tensor(node) else [*filter(nodes.is_tensor, node.users)]
    added: list[Node] = []

    def emit(op: Any, *args: Any, **kwargs: Any) -> Node:
        added.append(nodes.emit(node, op, *args, **kwargs))
        return added[-1]

    def widened(argument: Any) -> Any:
        if not _is_half(argument):
            return argument
        return (
            emit(aten._to_copy.default, argument, dtype=torch.float32)
            if isinstance(argument, Node)
            else torch.float32
        )

    with node.graph.inserting_before(node):
        arguments = [*map(widened, node.args)]
        if node.target in (aten._softmax.default, aten._log_softmax.default):
            arguments[2] = False  # half_to_float
        wide = emit(node.target, *arguments)
        narrowed = []
        for old in results:
            new = wide if old is node else emit(old.target, wide, old.args[1])
            dtype = nodes.example(old).dtype
            narrowed.append(
                new if nodes.example(new).dtype == dtype else emit(aten._to_copy.default, new, dtype=dtype)
            )
    is_alike = all(
        nodes.layout_of(nodes.example(old)) == nodes.layout_of(nodes.example(new))
        for old, new in zip(results, narrowed, strict=True)
    )
    if is_alike:
        for old, new in zip(results, narrowed, strict=True):
            old.replace_all_uses_with(new)
    for unused in (*node.users, node, *reversed(added)):
        if not unused.users and unused.op != "output" and (is_alike or unused in added):
            node.graph.erase_node(unused)
