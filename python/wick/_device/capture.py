"""Pending work as a graph: to show it, or to run it again on other inputs."""

import hashlib
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from wick import _function, _native, _ops
from wick._device import generator, instrumentation, lowered_calls
from wick._device.identity import is_device
from wick._ops.probes import meta_of

_HELD_BY_GENERATOR = -1  # as in src/trace/inspect.h
_GRAPHS_KEPT = 1024

_graphs: OrderedDict[str, "Replay"] = OrderedDict()
_lock = threading.Lock()


def _describe(tensor: torch.Tensor) -> tuple[int, bool, bool]:
    if not is_device(tensor.device):
        raise RuntimeError(f"expected a tensor on the lazy device, but got one on {tensor.device}")
    return _native.device_describe(tensor.untyped_storage().data_ptr())


def tensor_id(tensor: torch.Tensor) -> int:
    """A number that the tensor shares with its views alone, and that no later tensor gets."""
    return _describe(tensor)[0]


def is_pending(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and is_device(tensor.device) and _describe(tensor)[1]


class Source(NamedTuple):
    node: int
    holder: int  # the id of the first tensor that had the value; 0 for a number
    tensor: torch.Tensor


class Record(NamedTuple):
    name: str
    operands: list[int]
    outputs: list[int]


class Capture:
    """What those tensors have pending, or else all that is. Nothing runs."""

    def __init__(self, tensors: Iterable[torch.Tensor] | None = None) -> None:
        self.graph = _native.Graph()
        self.results = [*{id(tensor): tensor for tensor in tensors or ()}.values()]
        plain = (tuple(tensor.detach().resolve_neg() for tensor in self.results),)
        sources, records, self.outputs = _native.device_capture(
            self.graph, *(() if tensors is None else plain)
        )
        self.sources = [Source(*source) for source in sources]
        self.records = [Record(*record) for record in records]

    def _type(self, node: int) -> str:
        return f"{_native.DTYPES[self.graph.dtype(node)]}[{','.join(map(str, self.graph.shape(node)))}]"

    def _steps(self) -> list[tuple[Record, str]]:
        inputs = [Record("wick::device_data", [], [source.node]) for source in self.sources]
        return [
            (
                record._replace(name=instrumentation.family(record.name)),
                ", ".join(map(self._type, record.outputs)),
            )
            for record in (*inputs, *self.records)
        ]

    def outline(self) -> tuple[str, ...]:
        """The ops that the program called, with their results' types; values and layouts are left out."""
        return tuple(
            f"{types} {step.name}" for step, types in self._steps() if step.name.startswith("aten::")
        )

    def text(self) -> str:
        lines = []
        for step, types in self._steps():
            names, operands = (
                ", ".join(f"%{node}" for node in part) for part in (step.outputs, step.operands)
            )
            roots = "".join(
                f", ROOT={root}" for root, node in enumerate(self.outputs) if node in step.outputs
            )
            lines.append(f"  {names} = {types} {step.name}({operands}){roots}\n")
        return f"IR {{\n{''.join(lines)}}}\n"

    def dot(self) -> str:
        lines, makers = [], dict[int, int]()
        for number, (step, types) in enumerate(self._steps()):
            lines.append(f'  node{number} [label="{step.name}\\n{types}"]\n')
            lines += [f"  node{makers[operand]} -> node{number}\n" for operand in step.operands]
            makers |= dict.fromkeys(step.outputs, number)
        return f"digraph G {{\n{''.join(lines)}}}\n"

    def keep(self) -> str:
        """Returns a hash of the graph, under which `replay` finds it."""
        replay = Replay(self)
        key = hashlib.blake2b(f"{self.graph.text()}{replay.traits}".encode(), digest_size=16).hexdigest()
        with _lock:
            _graphs.setdefault(key, replay)
            _graphs.move_to_end(key)
            if len(_graphs) > _GRAPHS_KEPT:
                _graphs.popitem(last=False)
        return key


class Replay:
    """Runs a captured graph. It holds none of the capture's tensors.

    The capture's last `write_count` results are tensors that the pending ops update in place. A call does not
    return their new values, but writes them to the inputs that stand for their earlier ones.
    """

    def __init__(self, capture: Capture, write_count: int = 0) -> None:
        sources = capture.sources
        self._graph = capture.graph
        self._dtypes = [source.tensor.dtype for source in sources]
        count = len(capture.results) - write_count
        self._metas = [meta_of(result) for result in capture.results[:count]]
        self._written = [_source_of(tensor, sources) for tensor in capture.results[count:]]
        self._seeds = [index for index, source in enumerate(sources) if source.holder == _HELD_BY_GENERATOR]
        inputs = {(source.node, source.holder): index for index, source in enumerate(sources)}
        # For each result, the input that it still is.
        self.unchanged = [
            inputs.get((node, tensor_id(result)))
            for node, result in zip(capture.outputs, capture.results, strict=True)
        ]
        self.traits = self._metas, self._seeds, self.unchanged
        self._run: Callable[..., Any] | None = None

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if len(inputs) != len(self._dtypes):
            raise RuntimeError(f"the graph takes {len(self._dtypes)} inputs, but got {len(inputs)}")
        arguments: list[Any] = list(inputs)
        if self._seeds:  # each run has random numbers of its own
            seed = generator.draw_seed(generator.split_off())
            arguments = [seed if index in self._seeds else given for index, given in enumerate(inputs)]
        if self._run is None:
            strides = [torch.empty_like(_on_meta(meta)).stride() for meta in self._metas]
            delegate = partial(lowered_calls.delegate, len(inputs), 0)
            self._run = _function.of_graph(
                self._graph, len(inputs), strides, self._written, delegate=delegate
            )
        return list(self._run(*arguments))


def _source_of(tensor: torch.Tensor, sources: Sequence[Source]) -> int:
    holder = tensor_id(tensor)
    found = [index for index, source in enumerate(sources) if source.holder == holder]
    if len(found) != 1 or meta_of(sources[found[0]].tensor) != meta_of(tensor):
        raise RuntimeError(
            "a written tensor must be contiguous and whole, and the graph must read its old value"
        )
    return found[0]


def _on_meta(meta: _ops.TensorMeta) -> torch.Tensor:
    return torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device="meta")


def replay(key: str) -> Replay:
    with _lock:
        if key not in _graphs:
            raise RuntimeError(f"no graph with the hash {key!r} is cached")
        _graphs.move_to_end(key)
        return _graphs[key]


def describe_frames() -> list[str]:
    """The Python calls under way, the innermost first."""
    frames, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        frames.append(f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{frame.f_lineno})")
    return frames


def append_pending(path: str) -> None:
    """Adds all pending work to a file, with the calls that have led here."""
    if _native.device_pending():
        frames = "".join(f"  {frame}\n" for frame in describe_frames()[1:])
        with open(path, "a") as file:
            file.write(f"Python Stacktrace:\n{frames}\n## BEGIN_GRAPH\n{Capture().text()}\n## END_GRAPH\n\n")
