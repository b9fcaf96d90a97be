"""Making a `wk_function`: its description, and the symbolic graphs of its calls. src/function/function.h and
symbolic.def have the formats."""

import functools
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from wick import _native, _ops
from wick import _torch_private as private
from wick._ops import TensorMeta
from wick._ops.symbols import SymbolicGraph, hint, hints, pinned, real

# (dtype's code, shape, eager's strides), or (number, whether it is an input).
Operand = tuple[Any, ...]
# (value, strides, the input that it goes into or -1)
Output = tuple[int, tuple[int, ...], int]

_INPUT = _native.OPS.index("input")
IS_SIZE, IS_FROZEN, LISTS_AXES, LISTS_STRIDES = 1, 2, 4, 8


def dtype_of(number: bool | int | float) -> torch.dtype:
    return (
        torch.bool if isinstance(number, bool) else torch.int64 if isinstance(number, int) else torch.float64
    )


def operand_of(meta: TensorMeta) -> Operand:
    dtype, shape, strides = meta.stacked()
    return _ops.dtype_code(dtype), shape, strides


def stacked(value: Any) -> Any:
    """What a function takes in place of a value: for a complex tensor, a view of its two parts."""
    if not (isinstance(value, torch.Tensor) and value.is_complex()):
        return value
    return torch.view_as_real(value.detach().resolve_conj().resolve_neg()).movedim(-1, 0)


def unstacked(parts: torch.Tensor) -> torch.Tensor:
    """The reverse of `stacked`."""
    return torch.view_as_complex(parts.movedim(0, -1)).detach()


class CallGraph(SymbolicGraph):
    """The symbolic graph of one call, with its operands and results."""

    def __init__(self) -> None:
        super().__init__()
        self._extras: list[object] = []
        self.native: object = None  # once it is finished

    def _input(self, meta: TensorMeta) -> int:
        return self.example.add(_INPUT, [], [_ops.TORCH_DTYPES.index(meta.dtype), *meta.shape, *meta.strides])

    def tensor(self, index: int, operand: Operand) -> tuple[int, TensorMeta]:
        """The node for that operand, and its sizes and strides as symbols."""
        code, shape, strides = operand
        node = self._input(TensorMeta(_ops.TORCH_DTYPES[code], shape, strides))
        self.emit("tensor", index, node)
        steps = tuple(self.symbol(step, "stride", index, axis) for axis, step in enumerate(strides))
        return node, TensorMeta(_ops.TORCH_DTYPES[code], self.shape(node), steps)

    def number(self, index: int, operand: Operand) -> tuple[int | None, Any]:
        """The node for that operand if it is an input, and its symbol."""
        number, is_input = operand
        dtype = dtype_of(number)
        if not is_input:
            return None, self.symbol(number, "number", index, _ops.dtype_code(dtype))
        node = self._input(TensorMeta(dtype, (), ()))
        return node, self.symbol(number, "variable", index, node)

    def extra(self, source: object, meta: TensorMeta, shared: int = 0) -> int:
        """One more input of the program. Calls with the same `shared`, 1 or 2, have the same one."""
        node = self._input(meta)
        self.emit("extra", node, len(self._extras), shared)
        self._extras.append(source)
        return node

    def add_tensor_result(self, node: int, strides: Sequence[int]) -> None:
        self.emit("result", node)
        for axis, step in enumerate(strides):
            self.emit("result_stride", axis, self.register(step))

    def add_number_result(self, number: Any) -> None:
        self.emit("result_number", self.register(number), _ops.TORCH_DTYPES.index(dtype_of(hint(number))))

    def finish(
        self, limits: Iterable[tuple[int, tuple[Any, Any] | None]] = (), random_count: int = 0
    ) -> object:
        """`limits` has bounds for some operands that are inputs, or None for one that is fixed."""
        last: list[Any] = [
            ("fix", index)
            if bounds is None
            else ("bound", index, *(self.register(real(each)) for each in bounds))
            for index, bounds in limits
        ]
        for instruction in (*last, ("randomize", self.register(random_count))):
            self.emit(*instruction)
        self.native = _native.symbolic_graph(self.example, array("q", self.tape).tobytes(), *self._extras)
        return self.native


class Parameter(NamedTuple):
    flags: int = 0
    precision: int = 0
    layout: Sequence[int] = ()


class Call(NamedTuple):
    kind: int
    source: int
    result_count: int
    operands: Sequence[int]


class Lowerer(Protocol):
    def lower(self, call: int, operands: tuple[Operand, ...], /) -> object:
        """What `CallGraph.finish` gives; or a function that stands for the segment on these arguments."""


class Segment(NamedTuple):
    """Terms count the parameters, and then each call's results in turn."""

    lowerer: Lowerer
    parameters: Sequence[Parameter]
    calls: Sequence[Call]
    results: Sequence[tuple[int, bool]]  # a term, and whether it may lie in any layout
    writes: Sequence[tuple[int, int]] = ()  # a parameter, and the term that is its new value
    precision: int = 0
    observer: Callable[..., object] | None = None
    # A dict from a frozen tensor's id to its Weight, whose method `renew` makes one.
    weights: dict[int, _native.Weight] | None = None
    # Takes a graph, its outputs, the sources of its extra inputs and its count of random values, and gives a
    # function that runs it. Without one, the segment runs on the CPU.
    delegate: (
        Callable[[_native.Graph, tuple[Output, ...], tuple[Any, ...], int], Callable[..., Any]] | None
    ) = None


class Description:
    """Steps read slots, and fill new ones."""

    def __init__(self, input_count: int) -> None:
        self.slot_count = self._input_count = input_count
        self.objects: list[object] = []
        self._steps: list[list[int]] = []

    def _object(self, value: object) -> int:
        self.objects.append(value)
        return len(self.objects) - 1

    def _optional(self, value: object) -> int:
        return -1 if value is None else self._object(value)

    def constant(self, value: object) -> int:
        """What a step reads in place of a slot."""
        return ~self._object(value)

    def _step(self, reads: Sequence[int], result_count: int, rest: Iterable[int]) -> range:
        self._steps.append([len(reads), *reads, result_count, *rest])
        self.slot_count += abs(result_count)
        return range(self.slot_count - abs(result_count), self.slot_count)

    def call(self, callee: Callable[..., Any], reads: Sequence[int], result_count: int = -1) -> range:
        """Gives the slot of its answer, or with a count, those of the answer's items."""
        return self._step(reads, result_count, [self._object(callee)])

    def segment(self, segment: Segment, reads: Sequence[int]) -> range:
        words = [-1, self._object(segment.lowerer), self._object(_copy)]
        words += map(self._optional, (segment.observer, segment.weights, segment.delegate))
        words += segment.precision, 1 + max((call.kind for call in segment.calls), default=-1)
        for flags, precision, layout in segment.parameters:
            words += flags, precision, len(layout), *layout
        words.append(len(segment.calls))
        for *head, operands in segment.calls:
            words += *head, len(operands), *operands
        words += (word for result in segment.results for word in result)
        words += len(segment.writes), *(word for write in segment.writes for word in write)
        return self._step(reads, len(segment.results), words)

    def words(self, outputs: Sequence[int]) -> list[int]:
        steps = (word for step in self._steps for word in step)
        return [self._input_count, len(self._steps), *steps, len(outputs), *outputs]

    def finish(self, outputs: Sequence[int]) -> _native.Function:
        start_host()
        return _native.Function(array("q", self.words(outputs)).tobytes(), self.objects)


def of_segment(segment: Segment) -> _native.Function:
    description = Description(len(segment.parameters))
    return description.finish(description.segment(segment, range(len(segment.parameters))))


class _WholeGraph(NamedTuple):
    graph: _native.Graph
    strides: Sequence[Sequence[int] | None]

    def lower(self, call: int, operands: tuple[Operand, ...]) -> object:
        graph, inputs = CallGraph(), []
        for index, operand in enumerate(operands):
            node, facts = graph.number(index, operand) if len(operand) == 2 else graph.tensor(index, operand)
            for size in facts.shape if isinstance(facts, TensorMeta) else ():
                pinned(size)
            inputs.append(node)
        for node, strides in zip(graph.inline(self.graph, hints(inputs)), self.strides, strict=True):
            graph.add_tensor_result(node, strides or ())
        return graph.finish()


def of_graph(
    graph: _native.Graph,
    input_count: int,
    results: Sequence[Sequence[int] | None],
    written: Sequence[int] = (),
    **options: Any,
) -> _native.Function:
    """For a graph without symbols. Its first outputs are the results, each with the given strides or with
    any. The others are the new values of the inputs that are `written`. `options` are `Segment`'s."""
    count = len(results)
    lowerer = _WholeGraph(graph, [*results, *[None] * len(written)])
    return of_segment(
        Segment(
            lowerer,
            [Parameter()] * input_count,
            [Call(0, 0, count + len(written), range(input_count))],
            [(input_count + index, strides is None) for index, strides in enumerate(results)],
            [(parameter, input_count + count + index) for index, parameter in enumerate(written)],
            **options,
        )
    )


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    target.data.copy_(source)  # the new version is counted elsewhere


def _with_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd stands for some gradients of zero by a tensor without memory."""
    if not private.is_zero_tensor(tensor):
        raise RuntimeError("wick: a tensor has elements, but its storage has no memory")
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)


@functools.cache
def start_host() -> None:
    _native.start_host(
        torch.get_num_threads, private.empty_strided_on_cpu, tuple(_ops.TORCH_DTYPES), _with_memory
    )
