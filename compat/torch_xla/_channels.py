"""`xm.send` and `xm.recv`. A channel's number names no replica, so its messages wait in the job's store."""

import io

import torch
from torch import Tensor

from torch_xla import _collectives, _processes

_PART_BYTES = 4 << 20  # a TCPStore refuses values of twice that


def _next_key(channel: int, end: str) -> str:
    number = _processes.store(_processes.timeout()).add(f"torch_xla/channel {channel}/{end}", 1)
    return f"torch_xla/channel {channel}/message {number}"


def send(value: Tensor, channel_id: int) -> Tensor:
    """Returns the value, without waiting for a receiver. A channel's messages arrive in order."""
    with _collectives.by_necessity():
        torch.save(value.detach().to("cpu", copy=True), buffer := io.BytesIO())
    store, key, data = (
        _processes.store(_processes.timeout()),
        _next_key(channel_id, "sent"),
        buffer.getvalue(),
    )
    starts = range(0, len(data), _PART_BYTES)
    for number, start in enumerate(starts):
        store.set(f"{key}/{number}", data[start : start + _PART_BYTES])  # type: ignore[arg-type]
    store.set(key, str(len(starts)))
    return value


def recv(output: Tensor, channel_id: int) -> Tensor:
    """Waits for the channel's next message, and writes it to `output`."""
    store, key = _processes.store(_processes.timeout()), _next_key(channel_id, "received")
    parts = [f"{key}/{number}" for number in range(int(store.get(key)))]
    value = torch.load(io.BytesIO(b"".join(map(store.get, parts))))
    for each in (key, *parts):
        store.delete_key(each)
    if (value.dtype, value.shape) != (output.dtype, output.shape):
        raise ValueError(
            f"channel {channel_id} brought {value.dtype} of shape {tuple(value.shape)}, "
            f"but the output is {output.dtype} of shape {tuple(output.shape)}"
        )
    output.detach().copy_(value)
    return output
