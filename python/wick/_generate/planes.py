"""Keys and values as the cache takes them: planes [rows, tokens, heads, width], of which 8 bits have two more
for the scales. These functions serve traced tensors and real ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "int8": torch.int8}


def split(keys: Tensor, values: Tensor, dtype: torch.dtype | None) -> list[Tensor]:
    """Of [rows, heads, tokens, width], as models have them. Without a dtype they keep theirs."""
    pair = [keys.transpose(1, 2), values.transpose(1, 2)]
    if dtype is not torch.int8:
        return [each.to(dtype or keys.dtype) for each in pair]
    scales = [(each.float().abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30) for each in pair]
    return [*((each / scale).round().to(dtype) for each, scale in zip(pair, scales, strict=True)), *scales]


def join(planes: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    keys, values, *scales = planes
    if scales:
        keys, values = keys * scales[0], values * scales[1]
    return keys.to(dtype).transpose(1, 2), values.to(dtype).transpose(1, 2)
