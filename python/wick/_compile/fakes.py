"""Gives fake tensors eager's strides while a graph is traced for Wick.

PyTorch's shape functions lay some results out otherwise than its CPU kernels do, if an operand is not
contiguous. Tracing acts on those strides: it drops a `contiguous()`, makes a `reshape` a view, and builds
`stride()` into the graph. So they are corrected where they arise, in Dynamo's trace too.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from wick import _ops
from wick import _torch_private as private
from wick._compile import nodes
from wick._ops import TensorMeta
from wick._ops.probes import leaves, map_tree, meta_of
from wick._ops.registry import functional_form, is_in_place

aten = torch.ops.aten

# Such an op must not be traced twice.
_UNREPEATABLE = {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape}


class _Tracing(threading.local):
    is_in_backend = False
    is_in_op = False


_tracing = _Tracing()


def is_tracing_for(backend: Callable[..., Any]) -> bool:
    return _tracing.is_in_backend or private.backend_traced_for() is backend


def correct_for(backend: Callable[..., Any]) -> None:
    """From now on. Traces for other backends stay as they are."""

    def dispatch(run: Callable[[], Any], op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if _tracing.is_in_op or not is_tracing_for(backend):
            return run()
        if isinstance(op, private.OpOverload) and op.namespace == "torchvision":
            with private.counts_from_zero():
                return run()
        if not _may_need_correcting(op):
            return run()
        _tracing.is_in_op = True
        try:
            return _corrected(run(), op, args, kwargs)
        finally:
            _tracing.is_in_op = False

    private.wrap_fake_dispatch(dispatch)


@contextmanager
def corrected() -> Iterator[None]:
    """For the backend's own trace, since Dynamo may know only a function that calls the backend."""
    before, _tracing.is_in_backend = _tracing.is_in_backend, True
    try:
        with private.functionalization_wrapped(_write_keeping_layout):
            yield
    finally:
        _tracing.is_in_backend = before


def _write_keeping_layout(
    dispatch: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """AOTAutograd puts a functional op in place of a write, and the target takes on that result's strides."""
    is_write = _tracing.is_in_backend and op.namespace == "aten" and private.schema_of(op).is_mutable
    target: Any = kwargs.get("out", args[0] if args and is_in_place(op) else None) if is_write else None
    functional = _functional_form(op) if isinstance(target, torch.Tensor) else None
    if functional and _may_be_relaid(target, functional, nodes.tensors_in([*args, *kwargs.values()])):
        result = dispatch(functional, args, {name: value for name, value in kwargs.items() if name != "out"})
        if result is NotImplemented:  # a tensor subclass goes first
            return result
        made, wanted = nodes.meta_of(result), nodes.meta_of(target)
        if made[:2] == wanted[:2] and not _lie_alike(made, wanted):
            return dispatch(aten.copy_.default, (target, result), {})
    return dispatch(op, args, kwargs)


def _functional_form(op: private.OpOverload) -> private.OpOverload | None:
    """For an op without a rule, the overload of the same name."""
    name, _, overload = op.name().removeprefix("aten::").partition(".")
    if _ops.has_rule(op) or not is_in_place(op) or torch.Tag.inplace_view in op.tags:
        return functional_form(op)
    return getattr(getattr(aten, name[:-1], None), overload or "default", None)


def _may_be_relaid(target: Any, functional: private.OpOverload, operands: list[torch.Tensor]) -> bool:
    """A target with gaps is a view, and is made anew from its base."""
    if functional is aten.copy.default or _UNREPEATABLE.intersection(functional.tags):
        return False
    try:
        return _any_is_unusual(operands) and nodes.is_dense(nodes.meta_of(target))
    except nodes.NoHintError:
        return False


def _any_is_unusual(tensors: list[torch.Tensor]) -> bool:
    """Whether all are strided, and not all contiguous."""
    return all(x.layout == torch.strided and not x.is_nested for x in tensors) and any(
        meta.strides != nodes.row_major(meta.shape) for meta in map(nodes.meta_of, tensors)
    )


def _lie_alike(first: TensorMeta, second: TensorMeta) -> bool:
    axes = zip(first.shape, first.strides, second.strides, strict=True)
    return all(size == 1 or a == b for size, a, b in axes)


def _may_need_correcting(op: Any) -> bool:
    """A composite's parts are corrected instead, and a fake convolution asks eager's own dispatcher."""
    return (
        isinstance(op, private.OpOverload)
        and op.namespace == "aten"
        and op.overloadpacket not in (aten.convolution, aten.convolution_backward)
        and not any(result.alias_info for result in private.schema_of(op).returns)
        and not private.is_composite(op)
    )


def _is_laid_out_as_on_cpu(op: private.OpOverload) -> bool:
    """Whether CUDA shares the code that chooses the op's strides."""
    return _ops.has_rule(op) and (torch.Tag.pointwise in op.tags or not private.has_cuda_kernel(op))


def _corrected(result: Any, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    operands, results = nodes.tensors_in([*args, *kwargs.values()]), nodes.tensors_in(result)
    try:
        if not (results and all(map(private.is_fake, operands + results)) and _any_is_unusual(operands)):
            return result
        if any(tensor.is_cuda for tensor in results) and not _is_laid_out_as_on_cpu(op):
            return result
        named = {name: map_tree(_as_traced, value) for name, value in kwargs.items() if name != "device"}
        eager = iter(_eager_results(op, map_tree(_as_traced, args), named))
        return map_tree(lambda fake: _restrided(fake, next(eager, None)), result)
    except nodes.NoHintError:
        return result


def _as_traced(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return nodes.meta_of(leaf)
    return nodes.hint(leaf) if isinstance(leaf, nodes.NUMBERS) else leaf


def _eager_results(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """A rule asks eager about a miniature of the call. For an op without one, eager runs on blanks."""
    if _ops.has_rule(op) and (lowered := _ops.lower(op, args, kwargs, variable_scalars=False)):
        return [each.meta if isinstance(each, _ops.Fresh) else None for each in leaves(lowered.result)]
    metas = [leaf for leaf in leaves([*args, *kwargs.values()]) if isinstance(leaf, TensorMeta)]
    # LAPACK's pivots have this dtype, and it does not check them.
    if "generator" in kwargs or any(meta.dtype == torch.int32 for meta in metas):
        return []
    with private.plain_dispatch(), torch.random.fork_rng([]):
        try:
            return [*map(meta_of, leaves(op(*map_tree(_blank, args), **map_tree(_blank, kwargs))))]
        except (RuntimeError, ValueError, TypeError, IndexError):
            return []


def _blank(leaf: Any) -> Any:
    if not isinstance(leaf, TensorMeta):
        return leaf
    last = sum(max(size - 1, 0) * stride for size, stride in zip(leaf.shape, leaf.strides, strict=True))
    return torch.zeros(last + 1, dtype=leaf.dtype).as_strided(leaf.shape, leaf.strides)


def _restrided(fake: Any, eager: Any) -> Any:
    if not (
        isinstance(fake, torch.Tensor) and isinstance(eager, TensorMeta) and fake.layout == torch.strided
    ):
        return fake
    traced = nodes.meta_of(fake)
    if traced.shape != eager.shape or _lie_alike(traced, eager) or not nodes.is_dense(eager):
        return fake
    return fake.new_empty_strided(fake.shape, nodes.dense_strides(fake.shape, nodes.axis_order(eager)))
