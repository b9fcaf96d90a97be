"""Replays a steady call as one CUDA graph, where nobody can tell.

A recording stands for calls with the same shapes, strides, numbers and addresses; inputs whose addresses
change are copied. What the user gets is copied out, so it stays valid. What only the backward pass gets is
lent, and while that is alive the function runs without its recording.
"""

import collections
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from wick import _native, _stats
from wick import _torch_private as private
from wick._compile import nodes
from wick._compile.cuda import lowering
from wick._compile.cuda.outputs import Outputs, UnrecordableError, copy_all
from wick._reports import events

Boxed = Callable[[list[Any]], list[Any]]

# So many calls in a row must be alike. A backward pass waits until its forward pass has settled.
STEADY_CALLS = 3
_MOST_COPIED_BYTES = 64 << 20
_FEWEST_KERNELS = 4
# A recording keeps its memory, so there is none once PyTorch holds this much of the GPU's.
_MOST_RESERVED_SHARE = 0.5
# Beside library calls and element-wise ops: those that neither wait for the GPU nor check values on it.
_CAPTURED = frozenset(
    [
        *("_to_copy", "_unsafe_view", "copy_", "empty", "empty_like", "empty_strided", "new_empty_strided"),
        *("argmax", "argmin", "cumsum", "max", "min", "sort", "topk"),
        *("bernoulli", "native_dropout", "rand", "rand_like", "randint", "randn", "randn_like"),
        *(
            name + end
            for name in (
                "_adaptive_avg_pool2d",
                "avg_pool2d",
                "max_pool2d_with_indices",
                "upsample_bilinear2d",
                "upsample_nearest2d",
            )
            for end in ("", "_backward")
        ),
    ]
)


class Replayer:
    def __init__(
        self, run: Boxed, device: torch.device, written: Collection[int], visible_count: int, patience: int
    ) -> None:
        """The outputs after the first `visible_count` are for the backward pass."""
        self._run, self._device, self._written, self._visible_count = run, device, written, visible_count
        self._patience: float = patience
        self._lock = threading.Lock()
        self._recording: _Recording | None = None
        self._signature: object = None  # of the latest calls, of which there were...
        self._streak = 0  # ...so many
        self._addresses = collections.deque[list[int]](maxlen=STEADY_CALLS)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        is_watched = events.listeners or private.has_dispatch_mode()
        if is_watched or self._patience == float("inf") or not self._lock.acquire(blocking=False):
            return self._run(arguments)
        try:
            with torch.cuda.device(self._device):
                return (
                    self._run(arguments)
                    if torch.cuda.is_current_stream_capturing()
                    else self._call(arguments)
                )
        finally:
            self._lock.release()

    def _call(self, arguments: list[Any]) -> list[Any]:
        recording = self._recording
        if recording and recording.signature == _signature(arguments, self._device, recording.moves):
            self._streak = 0
            results = recording.replay(arguments) if recording.is_free() else None
            return self._run(arguments) if results is None else results
        signature = _signature(arguments, self._device, b"\1" * len(arguments))
        self._streak = self._streak + 1 if signature and signature == self._signature else 1
        self._signature = signature
        if signature and self._streak + STEADY_CALLS > self._patience:
            self._addresses.append([x.data_ptr() if _is_on_gpu(x) else 0 for x in arguments])
        return (
            self._record(arguments) if signature and self._streak >= self._patience else self._run(arguments)
        )

    def _record(self, arguments: list[Any]) -> list[Any]:
        """The call itself runs as any other does, and shows what a capture would hold."""
        self._streak, self._recording = 0, None
        self._patience *= 2
        moves = bytes(len(set(addresses)) > 1 for addresses in zip(*self._addresses, strict=True))
        if not (self._can_copy(arguments, moves) and _has_room(self._device)):
            return self._run(arguments)
        survey = _Survey(self._device)
        results = survey.of(self._run, [*arguments])
        if survey.is_safe and survey.kernel_count >= _FEWEST_KERNELS:
            with suppress(UnrecordableError, torch.OutOfMemoryError):
                self._recording = _Recording(
                    self._run, arguments, self._device, moves, self._visible_count, survey.fallbacks
                )
        # A write must not follow a check that has failed, but a replay cannot stop.
        if not self._recording or (self._written and self._recording.checks):
            self._recording, self._patience = None, float("inf")
        elif not _has_room(self._device):
            self._recording = None
        return results

    def _can_copy(self, arguments: Sequence[Any], moves: bytes) -> bool:
        moving = [arguments[index] for index, flag in enumerate(moves) if flag]
        return (
            all(_is_on_gpu(arguments[index]) and not moves[index] for index in self._written)
            and all(
                nodes.is_dense(nodes.meta_of(x)) and x.data_ptr() % _native.CUDA_ALIGNMENT == 0
                for x in moving
            )
            and sum(x.nbytes for x in moving) <= _MOST_COPIED_BYTES
        )


def _is_on_gpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda


def _signature(arguments: list[Any], device: torch.device, moves: bytes) -> tuple[Any, ...] | None:
    """With the settings that choose PyTorch's kernels, and that Dynamo does not guard for every graph."""
    spelled = _native.cuda_signature(arguments, device.index, moves)
    return spelled and (spelled, torch.is_inference_mode_enabled(), *private.cuda_kernel_settings())  # type: ignore[return-value]


def _has_room(device: torch.device) -> bool:
    total = torch.cuda.get_device_properties(device).total_memory
    return bool(torch.cuda.memory_reserved(device) <= _MOST_RESERVED_SHARE * total)


class _Survey:
    """Watches the ops that PyTorch runs in a call."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.is_safe, self.kernel_count = True, 0
        self.fallbacks = collections.Counter[str]()

    def of(self, run: Boxed, arguments: list[Any]) -> list[Any]:
        launches, fallbacks, names = _launches(), _stats.fallbacks(), set[str]()

        def note(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            result = op(*args, **kwargs)
            names.add(op.name())
            self.is_safe &= self._can_capture(op, args, nodes.tensors_in([*args, *kwargs.values(), result]))
            self.kernel_count += lowering.is_library_call(op)
            return result

        with private.watched(note):
            results = run(arguments)
        self.kernel_count += _launches() - launches
        counted = collections.Counter(_stats.fallbacks()) - collections.Counter(fallbacks)
        self.fallbacks.update({name: count for name, count in counted.items() if name in names})
        return results

    def _can_capture(self, op: Any, args: Sequence[Any], tensors: list[torch.Tensor]) -> bool:
        # `as_strided` reads its operand's storage, of which a copy has only a part.
        if op.namespace != "aten" or (name := op.overloadpacket.__name__).startswith("as_strided"):
            return False
        elsewhere = [tensor for tensor in tensors if tensor.device != self._device]
        if not all(tensor.is_cpu for tensor in elsewhere):
            return False
        if len(elsewhere) == len(tensors):  # It follows from the scalars, which the signature has.
            return torch.Tag.nondeterministic_seeded not in op.tags
        if name.startswith("_scaled_dot_product_efficient_attention"):
            # With dropout, a capture changes where its seed lies, which the other pass need not expect.
            return not any(isinstance(argument, float) and argument > 0 for argument in args)
        if torch.Tag.pointwise in op.tags:
            return all(tensor.dim() == 0 for tensor in elsewhere)
        return not elsewhere and bool(op.is_view or name in _CAPTURED or lowering.is_library_call(op))


def _launches() -> int:
    return _native.counters()["cuda_launches"]


_capturing = threading.Lock()
_spare_streams = collections.defaultdict[torch.device, list[Any]](list)


class _Graph:
    """A CUDA graph with a stream of its own for the capture. cuBLAS's workspace belongs to that stream, but
    lies in the graph's memory, so it must not serve another graph."""

    def __init__(self, device: torch.device) -> None:
        with _capturing:
            spare = _spare_streams[device]
            stream = (
                spare.pop()
                if spare
                else torch.cuda.ExternalStream(_native.cuda_new_stream(device.index), device)
            )
        self._stream, self._graph = stream, torch.cuda.CUDAGraph()
        self.replay = self._graph.replay
        weakref.finalize(self, self._release, self._graph, spare, stream).atexit = False

    @staticmethod
    def _release(graph: torch.cuda.CUDAGraph, spare: list[Any], stream: Any) -> None:
        graph.reset()
        spare.append(stream)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """A collection could free another graph, which would spoil the capture."""
        current, collects = torch.cuda.current_stream(), gc.isenabled()
        with _capturing, torch.cuda.stream(self._stream):
            self._stream.wait_stream(current)
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                gc.disable()
                yield
            finally:
                if collects:
                    gc.enable()
                self._graph.capture_end()
                current.wait_stream(self._stream)


class _Recording:
    def __init__(
        self,
        run: Boxed,
        arguments: list[Any],
        device: torch.device,
        moves: bytes,
        visible_count: int,
        fallbacks: collections.Counter[str],
    ) -> None:
        self.moves, self.signature = moves, _signature(arguments, device, moves)
        self._fallbacks, self._stream = fallbacks, torch.cuda.current_stream(device)
        self._copies = {
            index: arguments[index].new_empty_strided(arguments[index].shape, arguments[index].stride())
            for index, flag in enumerate(moves)
            if flag
        }
        inputs = [self._copies.get(index, argument) for index, argument in enumerate(arguments)]
        self._graph, self._report = _Graph(device), _native.CudaReport(device.index)
        with self._graph.capturing(), _stats.not_counting_fallbacks():
            outputs = self._report.call(functools.partial(run, [*inputs]))
        self.checks = self._report.is_used()
        self._outputs = Outputs(inputs, outputs, visible_count)
        del outputs
        self._idle_counts = self._outputs.use_counts()

    def is_free(self) -> bool:
        return self._outputs.use_counts() == self._idle_counts

    def replay(self, arguments: list[Any]) -> list[Any] | None:
        """None if a check fails. The call has then changed nothing, and running it names the cause."""
        with torch.no_grad():
            copy_all([*self._copies.values()], [arguments[index] for index in self._copies])
            self._graph.replay()
            _stats.count("cuda_graph_replays")
            for name in self._fallbacks.elements():
                _stats.count_fallback(name)
            results = self._outputs.make(arguments)
        if self.checks:
            self._stream.synchronize()
            if self._report.clear():
                return None
        arguments.clear()
        return results
