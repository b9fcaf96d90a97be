"""Writes a model file, as docs/internals/format.md describes it."""

import mmap
import os
import struct
import uuid
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

import torch

from wick import _function, _native, _ops
from wick._export.functions import Builtin, Entry, Function, Lowerings
from wick._export.programs import Stored
from wick._export.signature import Port
from wick._ops.symbols import word_of

_ALIGNMENT = 64
ARRAY, NUMBER, BUILTIN, FUNCTION, LOWERER = range(5)
# GGUF's numbers for values, and GGML's for tensors by the IR's dtypes. It has no unsigned bytes.
_U8, _U32, _STRING, _LIST, _U64 = 0, 4, 8, 9, 10
_GGML_TYPES = (24, 24, 24, 25, 26, 27, 1, 30, 0, 28)
_GGML_RANK, _GGML_NAME_BYTES = 4, 63


class Generation(NamedTuple):
    """What lets a file generate."""

    step: Function
    words: list[int]  # all that docs/internals/format.md lists between the step and the texts
    texts: dict[str, str]


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the path's place once it is whole. A model that is open keeps the old one."""
    target = os.path.realpath(path)
    if os.path.isdir(target):
        raise IsADirectoryError(f"wick: {os.fspath(path)} is a folder")
    temporary = os.path.join(os.path.dirname(target), f".{uuid.uuid4().hex}.partial")
    try:
        output = open(temporary, "x+b")  # noqa: SIM115
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with output:
            yield output
            output.flush()
            os.fsync(output.fileno())
        os.replace(temporary, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


class _Table(dict[Any, int]):
    """Numbers its keys as they come."""

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, len(self))


class _TensorNumber(int):
    """In the order that tensors were met in, which is not the file's."""


def _listed(items: Sequence[Iterable[int]]) -> list[int]:
    return [len(items), *(word for item in items for word in item)]


class _Encoder:
    def __init__(self) -> None:
        self.strings, self._ops, self._instructions, self._faults = _Table(), _Table(), _Table(), _Table()
        self._tensors: dict[Hashable, tuple[_TensorNumber, Stored]] = {}
        self._names: set[str] = set()
        self._functions: list[list[int]] = []

    def by_size(self) -> list[tuple[_TensorNumber, Stored]]:
        """Small tensors are never packed, and keep their neighbours' pages in memory."""
        return sorted(self._tensors.values(), key=lambda each: each[1].tensor.nbytes)

    def code(self, entries: Sequence[Entry], generation: Generation | None) -> bytes:
        encoded = _listed([*map(self._entry, entries)])
        if generation:
            texts = [(self.strings[name], self.strings[text]) for name, text in generation.texts.items()]
            encoded += self._add_function(generation.step), *generation.words, *_listed(texts)
        faults = map(_native.fault_text, self._faults)
        words = [
            *_listed([[self.strings[name]] for name in self._ops]),
            *_listed([[self.strings[_native.INSTRUCTIONS[number]]] for number in self._instructions]),
            *_listed([(self.strings[kind], self.strings[text], is_real) for kind, text, is_real in faults]),
        ]
        places = {}
        for place, (number, (name, tensor, is_state)) in enumerate(self.by_size()):
            places[number] = place
            words += (
                self.strings[name],
                _ops.TORCH_DTYPES.index(tensor.dtype),
                tensor.dim(),
                *tensor.shape,
                is_state,
            )
        words += *_listed(self._functions), *encoded
        return _varints(places[word] if isinstance(word, _TensorNumber) else word for word in words)

    def _entry(self, entry: Entry) -> list[int]:
        described = entry.program.signature
        return [
            self.strings[entry.program.name],
            self.strings[described.structure],
            self._add_function(entry.function),
            *_listed([[self._tensor(state)] for state in entry.states]),
            *_listed([*map(self._port, described.inputs.values())]),
            *_listed([*map(self._port, described.output_ports)]),
        ]

    def _port(self, port: Port) -> list[int]:
        sizes = [(self.strings[name], least, most) for name, least, most in port.sizes]
        return [self.strings[port.name], _ops.TORCH_DTYPES.index(port.dtype), *_listed(sizes)]

    def _tensor(self, stored: Stored) -> int:
        if stored.identity not in self._tensors:
            if stored.name in self._names:
                stored = stored._replace(name=f"{stored.name}.{len(self._tensors)}")
            self._names.add(stored.name)
            self._tensors[stored.identity] = _TensorNumber(len(self._tensors)), stored
        return self._tensors[stored.identity][0]

    def _add_function(self, function: Function) -> int:
        self._functions.append(
            [*_listed([*map(self._object, function.objects)]), len(function.words), *function.words]
        )
        return len(self._functions) - 1

    def _object(self, value: Any) -> Sequence[int]:
        if isinstance(value, Stored):
            return ARRAY, self._tensor(value)
        if isinstance(value, Function):
            return FUNCTION, self._add_function(value)
        if isinstance(value, Lowerings):
            kinds = [_listed([*map(self._graph, graphs)]) for graphs in value.kinds]
            return (
                LOWERER,
                *_listed(kinds),
                *_listed([(kind, self.strings[text]) for kind, text in value.calls]),
            )
        if isinstance(value, bool | int | float) and not isinstance(value, Builtin):
            return NUMBER, _ops.TORCH_DTYPES.index(_function.dtype_of(value)), word_of(value)
        # The rest are what only Python needs: a segment's copier, and the owner of its weights.
        return BUILTIN, value if isinstance(value, Builtin) else Builtin.NOTHING

    def _graph(self, graph: _function.CallGraph) -> list[int]:
        tape = [*graph.tape]
        tape[::4] = map(self._instructions.__getitem__, tape[::4])
        nodes = []
        for op, operands, attributes in graph.example.nodes():
            if op == "require":
                number = attributes[0] % _native.FAULT_TEXTS
                attributes = (attributes[0] - number + self._faults[number],)
            nodes.append([self._ops[op], len(operands), *operands, len(attributes), *attributes])
        return [len(tape) // 4, *tape, *_listed(nodes)]


def _varints(words: Iterable[int]) -> bytes:
    encoded = bytearray()
    for word in words:
        bits = word << 1 ^ word >> 63
        while bits >= 128:
            encoded.append(bits & 127 | 128)
            bits >>= 7
        encoded.append(bits)
    return bytes(encoded)


def _string(text: str | bytes) -> bytes:
    data = text.encode(errors="replace") if isinstance(text, str) else text
    return struct.pack("<Q", len(data)) + data


def _key(name: str, kind: int, value: bytes) -> bytes:
    return _string(name) + struct.pack("<I", kind) + value


def _padding(size: int) -> int:
    return -size % _ALIGNMENT


def write(output: BinaryIO, entries: Sequence[Entry], generation: Generation | None = None) -> None:
    encoder = _Encoder()
    code, strings = encoder.code(entries, generation), encoder.strings
    tensors = [stored for _, stored in encoder.by_size()]
    keys = [
        _key("general.architecture", _STRING, _string("wick")),
        _key("general.alignment", _U32, struct.pack("<I", _ALIGNMENT)),
        _key("wick.version", _U32, struct.pack("<I", _native.FORMAT_VERSION)),
        _key(
            "wick.strings", _LIST, struct.pack("<IQ", _STRING, len(strings)) + b"".join(map(_string, strings))
        ),
        _key("wick.code", _LIST, struct.pack("<I", _U8) + _string(code)),
        _key("wick.checksum", _U64, bytes(8)),
    ]
    output.write(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)) + b"".join(keys))
    place, offset = output.tell() - 8, 0
    for number, (name, tensor, _) in enumerate(tensors):
        sizes = (
            tensor.shape if tensor.dim() <= _GGML_RANK else (tensor.shape[:-3].numel(), *tensor.shape[-3:])
        )
        short = name if len(name.encode()) <= _GGML_NAME_BYTES else f"tensor.{number}"
        dimensions = [*reversed(sizes)] or [1]
        output.write(_string(short) + struct.pack(f"<I{len(dimensions)}Q", len(dimensions), *dimensions))
        output.write(struct.pack("<IQ", _GGML_TYPES[_ops.TORCH_DTYPES.index(tensor.dtype)], offset))
        offset += tensor.nbytes + _padding(tensor.nbytes)
    output.write(bytes(_padding(output.tell())))
    for _, tensor, _ in tensors:
        output.write(tensor.detach().cpu().resolve_neg().contiguous().view(-1).view(torch.uint8).numpy().data)
        output.write(bytes(_padding(tensor.nbytes)))
    output.flush()
    with mmap.mmap(output.fileno(), 0, access=mmap.ACCESS_READ) as written:
        checksum = _native.checksum(written, place)
    output.seek(place)
    output.write(struct.pack("<Q", checksum))
