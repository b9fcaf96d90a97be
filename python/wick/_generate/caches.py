"""Moves keys and values between a session and a cache of Transformers' that the caller gives or gets."""

from typing import Any

import torch
from torch.nn.functional import pad

from wick import _native, _ops
from wick._generate import planes, recording


def load(session: _native.Session, cache: Any, tokens: torch.Tensor, dtype: torch.dtype | None) -> None:
    """`tokens` are those in the cache, as [length, rows, 3]."""
    layers = []
    for layer, window in zip(cache.layers, recording.windows_of(cache), strict=True):
        held = planes.split(layer.keys.cpu(), layer.values.cpu(), dtype) if layer.is_initialized else []
        # A window's layer has only its last tokens.
        whole = [pad(each, (0, 0, 0, 0, len(tokens) - each.shape[1], 0)).contiguous() for each in held]
        layers.append((window, whole))
    session.load(tokens.numpy().tobytes(), tokens.shape[1], layers)


def _read(session: _native.Session, layer: int, length: int) -> list[torch.Tensor]:
    found = filter(None, (session.read(layer, plane, length) for plane in range(4)))
    return [torch.frombuffer(data, dtype=_ops.TORCH_DTYPES[code]).view(shape) for code, shape, data in found]


def store(
    session: _native.Session, cache: Any, layers: range, length: int, dtype: torch.dtype, device: torch.device
) -> None:
    """Gives the cache the session's layers, up to that many tokens."""
    for number, layer in enumerate(layers):
        if held := _read(session, layer, length):
            start = int(cache.get_seq_length(number))
            keys, values = planes.join([each[:, start:] for each in held], dtype)
            cache.update(keys.to(device), values.to(device), number)
