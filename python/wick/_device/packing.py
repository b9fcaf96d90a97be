"""Packing and padding sequences, each as one lookup of rows.

PyTorch's definitions copy a slice for each distinct length, so that every batch would be another program.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wick._ops.registry import aten
from wick._torch_private import call_composite, cpu_kernel


def _falling(counts: Tensor) -> list[int]:
    """The lengths of sequences or the sizes of steps; or none, if they are not valid or are only traced."""
    if not (type(counts) is Tensor and counts.is_cpu and counts.dtype == torch.int64 and counts.dim() == 1):
        return []
    numbers = counts.tolist()
    return numbers if numbers and numbers[-1] > 0 and numbers == sorted(numbers, reverse=True) else []


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    numbers = _falling(lengths)
    steps, batch = (x.shape[1::-1] if batch_first else x.shape[:2]) if x.dim() >= 2 else (0, 0)
    if not (numbers and x.numel() and len(numbers) == batch and numbers[0] <= steps):
        return cpu_kernel(aten("_pack_padded_sequence"))(x, lengths, batch_first)
    is_used = torch.arange(numbers[0], device="cpu").unsqueeze(1) < lengths
    step, sequence = is_used.nonzero(as_tuple=True)
    rows = step.add(sequence, alpha=steps) if batch_first else sequence.add(step, alpha=batch)
    table, rows = x.flatten(0, 1), rows.to(x.device)
    # An embedding's gradient is one op to lower for each new count of rows, where index_select's is two.
    is_table = table.dim() == 2 and table.is_floating_point()
    return torch.embedding(table, rows) if is_table else table.index_select(0, rows), is_used.sum(1)


def _pad(data: Tensor, sizes: Tensor, batch_first: bool, filler: Any, total_length: int) -> Any:
    numbers = _falling(sizes)
    steps = total_length if total_length > 0 else len(numbers)
    if not (numbers and data.shape[:1] == (sum(numbers),) and len(numbers) <= steps):
        return call_composite(aten("_pad_packed_sequence"), data, sizes, batch_first, filler, total_length)
    is_used = torch.arange(numbers[0], device="cpu") < sizes.unsqueeze(1)
    rows = is_used.flatten().nonzero().flatten().to(data.device)
    padded = data.new_full((steps * numbers[0], *data.shape[1:]), filler).index_copy(0, rows, data)
    padded = padded.unflatten(0, (steps, numbers[0]))
    return padded.transpose(0, 1) if batch_first else padded, is_used.sum(0)


KERNELS: dict[str, Callable[..., Any]] = {"_pack_padded_sequence": _pack, "_pad_packed_sequence": _pad}
