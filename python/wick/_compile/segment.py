"""A run of compiled nodes. It becomes a program for each set of shapes and strides that it is called with."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from wick import _native, _stats
from wick import _torch_private as private
from wick._compile import draws, nodes
from wick._compile.builder import Builder, Number, RefusedError, Value
from wick._compile.call import Call, flags
from wick._compile.frozen import FrozenProgram
from wick._compile.region import Region
from wick._ops.lowered import Fresh, Lowered

Arguments = tuple[Any, ...]
# Returns the outputs; or None, having done nothing, if it was made for other arguments.
Variant = Callable[[Arguments], tuple[Any, ...] | None]
Runner = Callable[[list[Any]], list[Any]]

VARIANT_LIMIT = 128


class Segment:
    def __init__(self, region: Region, device: torch.device, cut_around: Callable[[Node], Runner]) -> None:
        self._region = region
        self._device = device
        self._cut_around = cut_around
        self._cut: Runner | None = None
        self._variants: list[Variant] = []  # the most recently used first; replaced, never changed

    def run(self, arguments: Arguments) -> Sequence[Any]:
        variants = self._variants
        for variant in variants:
            results = variant(arguments)
            if results is not None:
                if variant is not variants[0]:
                    self._put_first(variant)
                return results
        return self._run_unseen(arguments)

    def _put_first(self, variant: Variant) -> None:
        self._variants = [variant, *(other for other in self._variants if other is not variant)][
            :VARIANT_LIMIT
        ]

    def _run_unseen(self, arguments: Arguments) -> Sequence[Any]:
        if any(map(private.is_zero_tensor, arguments)):
            return self.run(tuple(map(_with_memory, arguments)))
        if self._cut is None:
            with _stats.compiling(), private.plain_dispatch():
                variant = self._specialize(arguments)
            if variant is not None:
                self._put_first(variant)
                results = variant(arguments)
                assert results is not None
                return results
        assert self._cut is not None
        return self._cut(list(arguments))

    def _specialize(self, arguments: Arguments) -> Variant | None:
        try:
            return _Specializer(self._region, self._device, arguments).variant()
        except RefusedError as refusal:
            self._cut = self._cut_around(refusal.node)
            return None


def _with_memory(argument: Any) -> Any:
    """Autograd stands for some gradients of zero by a tensor without memory."""
    if not private.is_zero_tensor(argument):
        return argument
    return torch.zeros(argument.shape, dtype=argument.dtype, device=argument.device)


class _Specializer:
    def __init__(self, region: Region, device: torch.device, arguments: Arguments) -> None:
        self._region = region
        self._arguments = arguments
        self._on_cpu = device.type == "cpu"
        self._device = device
        self._builder = builder = Builder(self._on_cpu, region.options.fused_random)
        for node, argument in zip(region.inputs, arguments, strict=True):
            self._declare(node, argument)
        for node in region.nodes:
            builder.add(node)
        self._results = {node: builder.get(node) for node in region.outputs if node}
        self._tensors = {node: value for node, value in self._results.items() if isinstance(value, Value)}
        self._writes = {
            index: builder.get(node) for index, node in enumerate(region.inputs) if node in builder.written
        }

    def variant(self) -> Variant:
        variant = self._on_host() if self._on_cpu else self._on_device()
        numbers = tuple(value for value in self._results.values() if not isinstance(value, Value))
        return partial(_with_numbers, variant, numbers) if numbers else variant

    def _declare(self, node: Node, argument: Any) -> None:
        if not isinstance(argument, torch.Tensor):
            self._builder.declare_number(node, argument)
            return
        meta = nodes.meta_of(argument)
        if node in self._region.any_layout:
            meta = meta._replace(strides=nodes.eager_strides(node, meta.shape))
        self._builder.declare_tensor(node, meta, argument.stride())

    def _limits(self) -> tuple[tuple[float, ...] | None, ...]:
        values = map(self._builder.get, self._region.inputs)
        return tuple(value.limits if isinstance(value, Number) else None for value in values)

    def _on_device(self) -> Variant:
        from wick import _device

        builder, fresh = self._builder, list(self._tensors.values())
        for value in (*fresh, *self._writes.values()):
            builder.graph.output(value.id)
        lowered = Lowered(
            fragment=builder.graph,
            inputs=tuple(builder.inputs),
            variable_leaves=frozenset(),
            result=tuple(Fresh(index, value.meta) for index, value in enumerate(fresh)),
            writes=tuple((leaf, len(fresh) + index) for index, leaf in enumerate(self._writes)),
            random_count=builder.random_count,
        )
        signature, call = Call(self._limits()).signature(self._arguments), _device.compiled(lowered)
        return lambda arguments: call(*arguments) if signature.matches(arguments) else None

    def _on_host(self) -> Variant:
        graph, writes, drawn = self._builder.graph, list(self._writes), tuple(self._builder.draws)
        in_place = not _native.overlap(self._arguments, flags(writes, len(self._arguments)))
        allocators = tuple(self._add_output(node, value) for node, value in self._tensors.items())
        for index, value in self._writes.items():
            graph.output(value.id, None, index if in_place else -1)
        call = Call(self._limits(), writes if in_place else (), allocators)
        examples = self._arguments + tuple(draws.empty(draw.meta) for draw in drawn)
        frozen = [index for index, node in enumerate(self._region.inputs) if node in self._region.frozen]
        variant: Variant = (
            FrozenProgram(call, graph, examples, frozen) if frozen else call.executable(graph, examples)
        )
        if drawn:
            variant = partial(_with_draws, variant, call.signature(examples), drawn)
        return variant if in_place else partial(_with_copies, variant, writes)

    def _add_output(self, node: Node, value: Value) -> Callable[[], torch.Tensor] | None:
        """Returns what allocates it: PyTorch, where the user may see it and so resize it; else the pool."""
        if node in self._region.any_layout:
            self._builder.graph.output(value.id)
            return None
        dtype, shape, strides = value.meta
        self._builder.graph.output(value.id, strides)
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=self._device)


def _with_numbers(variant: Variant, numbers: tuple[Any, ...], arguments: Arguments) -> tuple[Any, ...] | None:
    results = variant(arguments)
    return None if results is None else (*results, *numbers)


def _with_draws(
    variant: Variant, signature: _native.Signature, drawn: tuple[draws.Draw, ...], arguments: Arguments
) -> tuple[Any, ...] | None:
    return variant((*arguments, *(draw() for draw in drawn))) if signature.matches(arguments) else None


def _with_copies(variant: Variant, written: list[int], arguments: Arguments) -> tuple[Any, ...] | None:
    """For written inputs whose memory interleaves with another's: the program returns their new values."""
    results = variant(arguments)
    if results is None:
        return None
    for index, value in zip(written, results[-len(written) :], strict=True):
        arguments[index].data.copy_(value)  # AOTAutograd has counted the new version
    return results[: -len(written)]
