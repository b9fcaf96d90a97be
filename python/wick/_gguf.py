"""`wick.load_gguf`: a Transformers model from a GGUF file, whose quantized weights keep their numbers.

Their bytes are only put in another order, that of src/ir/formats.h. Transformers reads the rest of the file,
and knows each architecture's names and its order of rows.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from wick import _native, _quantized
from wick._patches import Patch

Bytes = NDArray[np.uint8]

_STRIP_COLUMNS = 16
_ROW_NUMBERS = 2**32  # for each tensor


def _across(lists: Bytes, size: int) -> Bytes:
    """From [columns, ..., numbers of that size] to [strips, ..., those numbers, a strip's columns]."""
    parts = lists.reshape(-1, _STRIP_COLUMNS, *lists.shape[1:-1], lists.shape[-1] // size, size)
    return np.moveaxis(parts, 1, -2).reshape(len(parts), *lists.shape[1:-1], -1)


def _fields(data: Bytes, width: int) -> Bytes:
    """Splits each byte into fields of that many bits, along a new axis before the last."""
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    return (data[..., None, :] >> shifts & (1 << width) - 1).astype(np.uint8, copy=False)


def _low_lines(runs: Bytes) -> Bytes:
    return (runs[..., :16] & 15 | runs[..., 16:] << 4).astype(np.uint8, copy=False)


def _blocks_of_runs(header: Bytes, scales: Bytes, lines: Bytes) -> list[Bytes]:
    runs = np.concatenate([_across(scales, 1), _across(lines, 4)], -1)
    return [_across(header, 2), runs.reshape(*runs.shape[:2], -1)]


def _q8_0(blocks: Bytes) -> list[Bytes]:
    return [_across(blocks[..., :2], 2), _across(blocks[..., 2:] ^ np.uint8(128), 4)]


def _q4_0(blocks: Bytes) -> list[Bytes]:
    return [_across(blocks[..., :2], 2), _across(blocks[..., 2:], 4)]


def _q4_k(blocks: Bytes) -> list[Bytes]:
    shape = blocks.shape[:2]
    # The first four runs' scales and minimums have a byte each, whose spare bits top the other runs' nibbles.
    early = blocks[..., 4:12].reshape(*shape, 2, 4)
    late = _fields(blocks[..., 12:16], 4) | early >> 6 << 4
    scales = np.concatenate([early & 63, late], -1).swapaxes(-1, -2).astype(np.uint8)
    runs = _fields(blocks[..., 16:].reshape(*shape, 4, 32), 4).reshape(*shape, 8, 32)
    return _blocks_of_runs(blocks[..., :4], scales, _low_lines(runs))


def _q6_k(blocks: Bytes) -> list[Bytes]:
    shape = blocks.shape[:2]
    low = _fields(blocks[..., :128].reshape(*shape, 2, 64), 4).reshape(*shape, 8, 32)
    quads = _fields(blocks[..., 128:192].reshape(*shape, 2, 32), 2).reshape(*shape, 8, 2, 4, 4)
    upper = np.bitwise_or.reduce(quads << np.arange(0, 8, 2, dtype=np.uint8)[:, None], -2)
    lines = np.concatenate([_low_lines(low), upper.reshape(*shape, 8, 8)], -1)
    return _blocks_of_runs(blocks[..., 208:], blocks[..., 192:208].reshape(*shape, 8, 2), lines)


class _Format(NamedTuple):
    block_channels: int
    block_bytes: int
    parts: Callable[[Bytes], list[Bytes]]  # from [columns, blocks, bytes] to some [strips, blocks, bytes]


_FORMATS = {
    "q8_0": _Format(32, 34, _q8_0),
    "q4_0": _Format(32, 18, _q4_0),
    "q4_k": _Format(256, 144, _q4_k),
    "q6_k": _Format(256, 210, _q6_k),
}


class Weight(NamedTuple):
    data: nn.Parameter
    format: int
    columns: int
    channels: int


def reordered(name: str, rows: Bytes) -> Weight:
    """Of GGUF's rows of blocks in the format of that name."""
    format = _FORMATS[name]
    blocks = np.pad(rows, ((0, -len(rows) % _STRIP_COLUMNS), (0, 0)))
    blocks = blocks.reshape(len(blocks), -1, format.block_bytes)
    data = torch.from_numpy(np.concatenate(format.parts(blocks), -1).reshape(1, -1))
    channels = blocks.shape[1] * format.block_channels
    return Weight(nn.Parameter(data, requires_grad=False), _native.FORMATS.index(name), len(rows), channels)


class _Quantized(nn.Module):
    def __init__(self, weight: Weight) -> None:
        nn.Module.__init__(self)  # not nn.Linear's, which makes floats
        self.weight, self.format, self.columns, self.channels = weight

    def extra_repr(self) -> str:
        return f"{_native.FORMATS[self.format]}[{self.columns}, {self.channels}]"


class QuantizedLinear(_Quantized, nn.Linear):  # type: ignore[misc]
    """It is an nn.Linear so that peft gives it adapters."""

    def __init__(self, weight: Weight, bias: Tensor | None) -> None:
        super().__init__(weight)
        self.in_features, self.out_features = self.channels, self.columns
        self.bias = bias  # type: ignore[assignment]

    def forward(self, x: Tensor) -> Any:
        return _quantized.differentiable_linear(x, self.weight, self.bias, self.format, self.columns)


class QuantizedEmbedding(_Quantized):
    def __init__(self, weight: Weight, scale: Tensor | None) -> None:
        super().__init__(weight)
        self.register_buffer("scale", scale, persistent=False)

    def forward(self, index: Tensor) -> Any:
        shape = self.columns, self.channels
        rows = _quantized.embedding(index, self.weight, self.format, *shape, torch.float32)
        return rows if self.scale is None else rows * self.scale


def _read(path: str, model: nn.Module) -> tuple[dict[str, Tensor], list[tuple[Any, Bytes]]]:
    """By the model's names. In place of a quantized matrix stands a column of the numbers of its rows, in
    float64, which also tell its place in the list."""
    import gguf
    from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

    held: list[tuple[Any, Bytes]] = []
    widen = gguf.dequantize

    def numbered(data: Any, kind: Any) -> Any:
        if kind.name.lower() not in _FORMATS or data.ndim != 2:
            return widen(data, kind).astype(np.float32)
        held.append((kind, data))
        return np.arange(len(data), dtype=np.float64)[:, None] + (len(held) - 1) * _ROW_NUMBERS

    with Patch.GGUF.set_meanwhile(gguf, "dequantize", numbered):
        return load_gguf_checkpoint(path, return_tensors=True, model_to_load=model)["tensors"], held


def _replacement(module: nn.Module, weight: Weight) -> nn.Module | None:
    """Transformers has a linear layer that is stored transposed, and tables that scale their rows."""
    if type(module) is nn.Linear or type(module).__name__ == "Conv1D":
        return QuantizedLinear(weight, module.bias)  # type: ignore[arg-type]
    if type(module) is nn.Embedding or type(module).__name__.endswith("ScaledWordEmbedding"):
        scale = getattr(module, "embed_scale", None)
        return QuantizedEmbedding(weight, None if scale is None else torch.as_tensor(scale))
    return None


def load_gguf(path: str | os.PathLike[str]) -> Any:
    """The causal language model in a GGUF file, on the CPU and in float32, with frozen weights.

    Its Q8_0, Q4_0, Q4_K and Q6_K matrices are not widened, and run on Wick's kernels wherever the model runs.
    """
    import gguf
    from accelerate import init_empty_weights
    from transformers import AutoConfig, AutoModelForCausalLM

    path = os.path.abspath(path)
    os.stat(path)  # Transformers would take a missing file's name for one on the hub.
    config = AutoConfig.from_pretrained(os.path.dirname(path), gguf_file=os.path.basename(path))
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    tensors, held = _read(path, model)
    for target, source in model.all_tied_weights_keys.items():
        if source in tensors:
            tensors.setdefault(target, tensors[source])
    made: dict[int, Weight] = {}
    floats: dict[int, nn.Parameter] = {}
    given = [*tensors.items()]  # which keeps their identities apart
    for name, tensor in given:
        owner, identity = name.removesuffix(".weight"), id(tensor)
        if tensor.dtype == torch.float64:
            numbers = tensor.long().flatten().numpy()
            kind, rows = held[numbers[0] // _ROW_NUMBERS]
            rows = rows[numbers % _ROW_NUMBERS]
            made[identity] = made.get(identity) or reordered(kind.name.lower(), rows)
            if owner != name and (module := _replacement(model.get_submodule(owner), made[identity])):
                model.set_submodule(owner, module)
                tensors[name] = made[identity].data
                continue
            wide = torch.from_numpy(gguf.dequantize(rows, kind))
            tensor = wide if tensor.shape[1] == 1 else wide.T
        tensors[name] = floats.setdefault(identity, nn.Parameter(tensor))
    if missing := model.load_state_dict(tensors, strict=False, assign=True).missing_keys:
        raise ValueError(f"wick: {path} lacks the weights {', '.join(missing)}")
    return model.eval().requires_grad_(False)
