"""Lowering calls into the form that C replays."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from wick import _native, _ops, _stats
from wick._device.identity import exists, is_device
from wick._function import Output
from wick._ops import Argument, Fresh, Lowered, Result, TensorMeta
from wick._ops.probes import leaves, map_tree, meta_of, numbered_leaves
from wick._ops.registry import aten, functional_form, parameters
from wick._torch_private import OpOverload, is_in_backward

_joins_backward_passes = False

# Like the element-wise ops, these may have a tensor that they read as their target.
_MAY_WRITE_AN_OPERAND = frozenset({"copy_", "addmm.out", "addmv.out", "addbmm.out", "baddbmm.out"})
# Most layers' numbers of parameters divide the length of a part.
_LONGEST_LIST, _PART = 512, 144


def _native_call(lowered: Lowered, allow_equal: bool, index: int, name: str) -> _native.LoweredCall:
    targets: list[tuple[int, int, tuple[int, ...], bool]] = []

    def form(result: Result) -> Any:
        if isinstance(result, Fresh):
            targets.append((result.output, -1, result.meta.stacked().strides, result.meta.dtype.is_complex))
            return len(targets) - 1
        if isinstance(result, Argument):
            return ~result.leaf
        return None if result is None else type(result)(map(form, result))

    result = form(lowered.result)
    targets += [(output, leaf, (), False) for leaf, output in lowered.writes]
    inputs = [(source.leaf, source.limits) for source in lowered.inputs]
    return _native.LoweredCall(
        lowered.fragment, inputs, targets, result, lowered.random_count, allow_equal, index, name
    )


def lower_call(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[_native.LoweredCall | None, bytes]:
    """A kernel's `lower`: it sees each signature once."""
    op = aten(name)
    flat = numbered_leaves(args, kwargs)
    with _stats.compiling():
        index = _index_of_result(flat, kwargs.get("device"))
        lowered = None if index is None or has_long_lists(name, args) else _lower(op, args, kwargs)
        if (
            index is None
            or lowered is None
            or not all(is_device(flat[leaf].device) for leaf, _ in lowered.writes)
        ):
            return None, bytes(len(flat))
        allow_equal = torch.Tag.pointwise in op.tags or name in _MAY_WRITE_AN_OPERAND
        return _native_call(lowered, allow_equal, index, op.name()), _pattern(lowered, flat)


def has_long_lists(name: str, args: Sequence[Any]) -> bool:
    """Whether the call is a `_foreach_` op that is better lowered in parts, most of which are then alike."""
    if not name.startswith("_foreach_") or name.endswith("out") or not _ops.has_rule(aten(name)):
        return False
    lengths = {len(each) for each in args if isinstance(each, list)}
    return len(lengths) == 1 and lengths.pop() > _LONGEST_LIST


def call_in_parts(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any] | None:
    length = next(len(each) for each in args if isinstance(each, list))
    results = [
        op(*(each[start : start + _PART] if isinstance(each, list) else each for each in args), **kwargs)
        for start in range(0, length, _PART)
    ]
    return None if results[0] is None else [*itertools.chain.from_iterable(results)]


def _index_of_result(flat: Sequence[Any], target: torch.device | None) -> int | None:
    """None if the call mixes devices, or names one that isn't there."""
    indices = {leaf.device.index for leaf in flat if isinstance(leaf, torch.Tensor) and not leaf.is_cpu}
    if target is not None:
        return (target.index or 0) if exists(target) and len(indices) <= 1 else None
    return indices.pop() if len(indices) == 1 else None if indices else 0


def _pattern(lowered: Lowered, flat: Sequence[Any]) -> bytes:
    """Marks the numbers that are data, and the strides of leading size-1 dimensions that no result has."""
    fresh = [result.meta.strides for result in leaves(lowered.result) if isinstance(result, Fresh)]
    largest = max(itertools.chain((1,), *fresh))
    return bytes(
        item.shape[:1] == (1,) and item.stride(0) > largest
        if isinstance(item, torch.Tensor)
        else leaf in lowered.variable_leaves
        for leaf, item in enumerate(flat)
    )


def _lower(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Lowered | None:
    named: dict[str, TensorMeta] = {name: map_tree(meta_of, value) for name, value in kwargs.items()}
    return _ops.lower(op, map_tree(meta_of, args), named, variable_scalars=True)


def size_empty_outs(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Gives `out=` tensors without elements the results' sizes, so that the call can be recorded.

    That is how many of PyTorch's composite ops get their results. Says whether any size has changed.
    """
    outs = [kwargs.get(p.name) for p in parameters(op) if p.is_out]
    tensors = [out for out in outs if isinstance(out, torch.Tensor) and is_device(out.device)]
    functional = functional_form(op) if outs and len(tensors) == len(outs) else None
    if functional is None or any(out.numel() for out in tensors):
        return False
    given = {"dtype": tensors[0].dtype, **kwargs}
    options = {p.name: given[p.name] for p in parameters(functional) if p.is_keyword and p.name in given}
    with _stats.compiling():
        lowered = _lower(functional, args, options)
    metas = [result.meta for result in leaves(lowered and lowered.result) if isinstance(result, Fresh)]
    if len(metas) != len(tensors):
        return False
    misfits = [(out, meta) for out, meta in zip(tensors, metas, strict=True) if out.shape != meta.shape]
    for out, meta in misfits:
        out.resize_(meta.shape).as_strided_(meta.shape, meta.strides)
    return bool(misfits)


def join_backward_passes(joins: bool) -> None:
    """Where there are several devices, a compiled backward pass stays pending. The marks of the weights'
    gradients, which autograd applies after it, then belong to its program, so that none is ever whole."""
    global _joins_backward_passes
    _joins_backward_passes = joins


def bound_compiled_call(objects: Iterable[object]) -> None:
    """The barrier before and after a compiled call, on its arguments or its results."""
    if not (_joins_backward_passes and is_in_backward()):
        _native.device_compute(tuple(objects), False)


def delegate(
    argument_count: int,
    index: int,
    graph: _native.Graph,
    outputs: Sequence[Output],
    extras: Sequence[int],
    random_count: int,
) -> Callable[..., Any]:
    """Runs a function's segment on the device: what its arguments have pending, and then the graph as a
    program of its own."""
    inputs = [(leaf, None) for leaf in (*range(argument_count), *extras)]
    targets = [(output, leaf, strides, False) for output, (_, strides, leaf) in enumerate(outputs)]
    written = [leaf for _, leaf, *_ in targets if leaf >= 0]
    results = tuple(range(len(targets) - len(written)))
    call = _native.LoweredCall(
        graph, [*inputs], targets, results, random_count, True, index, "wick::compiled"
    )

    def run(*arguments: Any) -> Any:
        bound_compiled_call(arguments)
        result = call(*arguments)
        bound_compiled_call((*result, *(arguments[leaf] for leaf in written)))
        return result

    return run
