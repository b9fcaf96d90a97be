"""A run of compiled nodes. It becomes a program for each set of shapes and strides that it is called with."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch.fx import Node

from wick import _native, _ops, _stats
from wick import _torch_private as private
from wick._compile import draws, nodes, template
from wick._compile.builder import RefusedError
from wick._compile.call import Call, flags
from wick._compile.frozen import Freezer
from wick._compile.region import Region
from wick._debug import startup
from wick._debug.graphs import note_compile
from wick._ops.lowered import Fresh, Input, Lowered, TensorMeta

Arguments = tuple[Any, ...]
# Returns the outputs; or None, having done nothing, if it was made for other arguments.
Variant = Callable[[Arguments], tuple[Any, ...] | None]


class Segment:
    """`_native.Variants` keeps what this makes, and asks again for arguments that none of that takes."""

    def __init__(
        self, region: Region, device: torch.device, cut_around: Callable[[Node], _native.Plan]
    ) -> None:
        self.region = region
        self.device = device
        frozen = [index for index, node in enumerate(region.inputs) if node in region.frozen]
        self.freezer = Freezer(frozen) if frozen and device.type == "cpu" else None
        self._cut_around = cut_around
        self._cuts: dict[Node, _native.Plan] = {}

    @cached_property
    def template(self) -> tuple[template.Template, list[int]]:
        return template.make(self.region, self.device.type == "cpu")

    def specialize(self, arguments: Arguments) -> tuple[Variant, bytes, int]:
        if any(map(private.is_zero_tensor, arguments)):
            variant, pattern, size = self.specialize(tuple(map(_with_memory, arguments)))
            return (lambda given: variant(tuple(map(_with_memory, given)))), pattern, size
        with _stats.compiling(), private.plain_dispatch():
            try:
                made = _Specializer(self, arguments).variant()
            except RefusedError as refusal:
                return self._cut(refusal.node, arguments)
            if self.device.type == "cpu":  # The device tells of its own.
                note_compile(self.region.nodes, arguments)
        if startup.checks():
            from wick._debug.check import checked

            return partial(checked, self.region, made[0]), *made[1:]
        return made

    def _cut(self, refused: Node, arguments: Arguments) -> tuple[Variant, bytes, int]:
        """For arguments with which PyTorch has to run that node."""
        if refused not in self._cuts:
            self._cuts[refused] = self._cut_around(refused)
        cut, signature = self._cuts[refused], Call(()).signature(arguments)
        pattern = bytes(isinstance(argument, int | float) for argument in arguments)
        return (
            (lambda given: cut(*given) if signature.matches(given) else None),
            pattern,
            _wrapper_bytes(arguments),
        )


def _wrapper_bytes(arguments: Arguments) -> int:
    """About what a variant in Python holds, with its signature."""
    return 1024 + 256 * len(arguments)


def _with_memory(argument: Any) -> Any:
    """Autograd stands for some gradients of zero by a tensor without memory."""
    if not private.is_zero_tensor(argument):
        return argument
    return torch.zeros(argument.shape, dtype=argument.dtype, device=argument.device)


class _Specializer:
    def __init__(self, segment: Segment, arguments: Arguments) -> None:
        self._segment = segment
        self._arguments = arguments
        self._graph = _native.Graph()
        walked, written = segment.template
        outputs, self._limits, self._extras, self._random_count = _native.specialize(
            self._graph, arguments, walked
        )
        region, options = segment.region, segment.region.options
        if for_weights := options.weights or options.precision:
            weights = bytes(for_weights * (node in region.frozen) for node in region.inputs)
            self._graph.reduce_precision(weights + bytes(len(self._extras)), options.precision)
        count = len(segment.region.outputs)
        if None in outputs:  # a result that the rule left out is wanted after all
            raise RefusedError(nodes.strip(segment.region.outputs[outputs.index(None)], nodes.is_item))
        self._writes = {index: output[0] for index, output in zip(written, outputs[count:], strict=True)}
        self._numbers = tuple(output for output in outputs[:count] if type(output) is not tuple)
        self._tensors = [
            (node, value, TensorMeta(_ops.TORCH_DTYPES[dtype], shape, strides))
            for node, (value, dtype, shape, strides) in zip(
                segment.region.outputs, outputs[: count - len(self._numbers)], strict=False
            )
        ]

    def variant(self) -> tuple[Variant, bytes, int]:
        variant, size = self._on_host() if self._segment.device.type == "cpu" else self._on_device()
        pattern = bytearray(
            limits is None and isinstance(argument, int | float)
            for argument, limits in zip(self._arguments, self._limits, strict=True)
        )
        for index in self._segment.freezer.indices if self._segment.freezer else ():
            pattern[index] = True
        return variant, bytes(pattern), size

    def _on_device(self) -> tuple[Variant, int]:
        from wick import _device

        graph, count, numbers = self._graph, len(self._tensors), self._numbers
        for value in (*(value for _, value, _ in self._tensors), *self._writes.values()):
            graph.output(value)
        declared = [Input(leaf, _ops.TORCH_DTYPES[graph.dtype(leaf)]) for leaf in range(len(self._arguments))]
        lowered = Lowered(
            fragment=graph,
            inputs=(*declared, *(Input(source, torch.int64) for source in self._extras)),
            variable_leaves=frozenset(),
            result=tuple(Fresh(index, meta) for index, (_, _, meta) in enumerate(self._tensors)),
            writes=tuple((leaf, count + index) for index, leaf in enumerate(self._writes)),
            random_count=self._random_count,
        )
        signature = Call(self._limits).signature(self._arguments)
        call = _device.compiled(lowered, self._segment.device.index or 0)
        for node in filter(nodes.is_builtin, self._segment.region.nodes):
            _device.count_recorded(nodes.op_of(node).name())

        def variant(arguments: Arguments) -> tuple[Any, ...] | None:
            return (*call(*arguments), *numbers) if signature.matches(arguments) else None

        return variant, graph.bytes() + _wrapper_bytes(self._arguments)

    def _on_host(self) -> tuple[Variant, int]:
        graph, writes, freezer = self._graph, list(self._writes), self._segment.freezer
        drawn = tuple(draws.PHILOX_SEED if source == _ops.SEED else source for source in self._extras)
        in_place = not (writes and _native.overlap(self._arguments, flags(writes, len(self._arguments))))
        allocators = tuple(self._add_output(*output) for output in self._tensors)
        for index, value in self._writes.items():
            graph.output(value, None, index if in_place else -1)
        call = Call(self._limits, writes if in_place else (), allocators, self._numbers)
        examples = self._arguments + tuple(draws.empty(draw.meta) for draw in drawn)
        executable = (
            freezer.executable(call, graph, examples) if freezer else call.executable(graph, examples)
        )
        variant: Variant = partial(_with_draws, executable, drawn) if drawn else executable
        if not in_place:
            variant = partial(_with_copies, variant, len(allocators), writes)
        return variant, executable.compile()

    def _add_output(self, node: Node, value: int, meta: TensorMeta) -> Callable[[], torch.Tensor] | None:
        """Returns what allocates it: PyTorch, where the user may see it and so resize it; else the pool."""
        if node in self._segment.region.any_layout:
            self._graph.output(value)
            return None
        dtype, shape, strides = meta
        self._graph.output(value, strides)
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=self._segment.device)


def _with_draws(
    executable: _native.Executable, drawn: tuple[draws.Draw, ...], arguments: Arguments
) -> tuple[Any, ...] | None:
    return executable((*arguments, *(draw() for draw in drawn))) if executable.matches(arguments) else None


def _with_copies(
    variant: Variant, start: int, written: list[int], arguments: Arguments
) -> tuple[Any, ...] | None:
    """For written inputs whose memory interleaves with another's: the program returns their new values, which
    begin at `start` among its results."""
    results = variant(arguments)
    if results is None:
        return None
    for index, value in zip(written, results[start:], strict=False):
        arguments[index].data.copy_(value)  # the new version is counted elsewhere
    return results[:start] + results[start + len(written) :]
