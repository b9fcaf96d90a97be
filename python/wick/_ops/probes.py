"""Asking eager PyTorch about a call: whether it is valid, and its results' dtypes and strides.

A probe runs the real CPU kernel on dummies. Unlike fake tensors, that makes all of eager's checks and imports
nothing. To make it cheap, most ops get miniatures: sizes 0 and 1 stay, and the others become 2, 3, 4... in
order. Equal sizes stay equal, so the miniature broadcasts, or fails to, as the call does, and its results are
laid out alike. The true shapes come from the rule. Calls that differ in a length mostly have the same
miniature, so eager's answers are remembered.

With symbols, a probe guards which sizes are 0 or 1, and the order and density of the strides. It also guards
that equal sizes stay equal, and their order, unless eager answers alike without that. Other relations between
sizes are for the rule to check, or have been checked by the trace that the symbols come from.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from wick._ops.lowered import Argument, Fresh, TensorMeta
from wick._ops.memo import key_of, remembered
from wick._ops.symbols import hint, hints, is_symbolic, pinned
from wick._ops.values import Number, Shape, Unsupported, Value, row_major
from wick._torch_private import OpOverload

Arguments = Mapping[str, Any]
# Gives the op's result, with a TensorMeta for each tensor.
Probe = Callable[[OpOverload, Arguments], Any]


def is_sequence(tree: object) -> bool:
    return isinstance(tree, (list, tuple)) and not isinstance(tree, (TensorMeta, Fresh, Argument))


def leaves(tree: Any) -> Iterator[Any]:
    for branch in tree if is_sequence(tree) else [tree]:
        if is_sequence(branch):
            yield from leaves(branch)
        else:
            yield branch


def numbered_leaves(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """A call's leaves, as an `Input` counts them."""
    found: list[Any] = []
    for leaf in leaves([*args, *kwargs.values()]):
        found += (leaf.real, leaf.imag) if isinstance(leaf, complex) else (leaf,)
    return found


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: map_tree(function, branch) for name, branch in tree.items()}
    if not is_sequence(tree):
        return function(tree)
    mapped = [map_tree(function, branch) for branch in tree]
    return mapped if isinstance(tree, list) else tuple(mapped)


def meta_of(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return TensorMeta(result.dtype, tuple(result.shape), result.stride())
    return result


def has_symbols(leaf: Any) -> bool:
    if isinstance(leaf, Value | TensorMeta):
        return is_symbolic((*leaf.shape, *(leaf.strides or ())))
    return is_symbolic([leaf.symbol if isinstance(leaf, Number) else leaf])


def as_traced(leaf: Any) -> Any:
    """With this call's values for the symbols, and no guard."""
    if isinstance(leaf, TensorMeta):
        return TensorMeta(leaf.dtype, hints(leaf.shape), hints(leaf.strides))
    return hint(leaf)


def restride(like: TensorMeta, shape: Shape) -> Shape:
    """Strides for `shape` with the order, ties, zeros and gaps that those of `like` have."""
    if is_symbolic((*like.shape, *like.strides, *shape)):
        return _restride.__wrapped__(like, shape)
    return like.strides if like.shape == shape else _restride(as_traced(like), hints(shape))


@functools.lru_cache(maxsize=256)
def _restride(like: TensorMeta, shape: Shape) -> Shape:
    strides = [0] * len(shape)
    last, like_last, extent, like_extent = 0, 0, 1, 1
    for dim in sorted(range(len(shape)), key=lambda d: (like.strides[d], like.shape[d])):
        if like.strides[dim] != like_last:
            like_last = like.strides[dim]
            is_dense = like_last == like_extent or (like_last < like_extent and like.shape[dim] == 1)
            last = extent if is_dense else max(extent, last) + 1
        strides[dim] = last
        if like.shape[dim] > 1 and last:
            extent, like_extent = last * shape[dim], like_last * like.shape[dim]
    return tuple(strides)


def _dummy(meta: TensorMeta, integer: int | None) -> torch.Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(meta.shape, meta.strides, strict=True))
    memory = torch.empty(span if math.prod(meta.shape) else 0, dtype=meta.dtype)
    if integer is not None:
        memory.fill_(1 if meta.dtype.to_real().is_floating_point else integer)
    return memory.as_strided(meta.shape, meta.strides)


def _run(op: OpOverload, arguments: Arguments, resize: Callable[[Shape], Shape], integer: int | None) -> Any:
    def describe(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return leaf.example if isinstance(leaf, Number) else hint(leaf)
        meta, shape = leaf.meta, resize(leaf.shape)
        for size in meta.shape:
            if not size > 1:
                pinned(size)
        strides = restride(meta, shape)
        return TensorMeta(leaf.dtype, shape, hints(meta.strides) if shape == hints(meta.shape) else strides)

    def realise(leaf: Any) -> Any:
        return _dummy(leaf, integer) if isinstance(leaf, TensorMeta) else leaf

    def ask() -> Any:
        try:
            real = dict(zip(arguments, map_tree(realise, described), strict=True))
            if "generator" in real:
                real["generator"] = torch.Generator()
            return map_tree(meta_of, op(**real))
        except Exception as error:
            raise Unsupported(f"eager refuses it: {error}") from error

    described = map_tree(describe, list(arguments.values()))
    return remembered((_run, op, key_of(described), integer, torch.get_default_dtype()), ask)


def _name(size: Any) -> object:
    """Tells sizes apart without a guard."""
    return (size.register,) if is_symbolic([size]) else hint(size)


def _are_alike(first: Any, second: Any) -> bool:
    if not isinstance(first, TensorMeta):
        return first is second is None
    return bool(first.dtype == second.dtype and restride(second, first.shape) == first.strides)


def miniature(*sizes: str, keeps: Sequence[int] = (), integer: int = 0, **overrides: Any) -> Probe:
    """A probe on miniatures.

    `sizes` names the arguments that are shapes. `keeps` lists dimensions whose true sizes matter, as an
    image's do to a window. Integer dummies hold `integer`, and `overrides` replace arguments.
    """

    def probe(op: OpOverload, arguments: Arguments) -> Any:
        named = [name for name in sizes if arguments.get(name) is not None]
        shapes = [leaf.shape for leaf in leaves(list(arguments.values())) if isinstance(leaf, Value)]
        shapes += [arguments[name] for name in named]
        kept = {
            _name(shape[dim]): hint(shape[dim])
            for shape in shapes
            for dim in keeps
            if -len(shape) <= dim < len(shape)
        }
        large = {_name(size): size for shape in shapes for size in shape if size > 1}
        ordered = sorted((size for name, size in large.items() if name not in kept), key=hint)

        def ask(groups: Iterable[Iterable[int]]) -> Any:
            free = (size for size in itertools.count(2) if size not in kept.values())
            small = {_name(size): new for group, new in zip(groups, free, strict=False) for size in group}

            def resize(shape: Shape) -> Shape:
                return tuple(small.get(_name(size), hint(size)) for size in shape)

            changed = {name: resize(arguments[name]) for name in named}
            changed |= {name: value for name, value in overrides.items() if name in arguments}
            return _run(op, {**arguments, **changed}, resize, integer)

        if not is_symbolic(ordered):
            return ask(zip(ordered))
        by_value = [[*group] for _, group in itertools.groupby(ordered, hint)]
        for groups in ([[size] for size in ordered], by_value):
            with suppress(Unsupported):
                answer, other = ask(groups), ask(reversed(groups))
                is_alike = all(map(_are_alike, leaves(answer), leaves(other)))
                if is_alike and all(size == group[0] for group in groups for size in group[1:]):
                    return answer
        return ask(group for _, group in itertools.groupby(sorted(ordered)))

    return probe


def full_size(op: OpOverload, arguments: Arguments) -> Any:
    """For ops whose validity depends on arithmetic between sizes. Costs one eager call."""
    return _run(op, arguments, hints, integer=0)


def unfilled(op: OpOverload, arguments: Arguments) -> Any:
    """For ops that read no element, such as views."""
    return _run(op, arguments, hints, integer=None)


def contiguous_meta(dtype: torch.dtype, shape: Sequence[int]) -> TensorMeta:
    return TensorMeta(dtype, tuple(shape), row_major(shape))
