"""Attention as one op where the CPU makes it one, or with dropout. PyTorch spells it out on other devices."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from wick._ops import dropped_attention
from wick._ops.registry import aten
from wick._torch_private import call_composite, cpu_kernel


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    # A subclass might not know Wick's op. While a graph is traced, `_compile.attention` has had its turn.
    is_plain = all(type(x) in (Tensor, torch.nn.Parameter) for x in arguments[:4] if x is not None)
    if is_plain and (output := dropped_attention.attend(*arguments, **options)) is not None:
        return output
    choice = cpu_kernel(aten("_fused_sdp_choice"))(*arguments, **options)  # reads only metadata
    is_fused = choice == SDPBackend.FLASH_ATTENTION.value
    if (
        is_fused
        and query.dim() == key.dim() == value.dim() == 3
        and (attn_mask is None or attn_mask.dim() <= 3)
    ):
        mask = attn_mask[None] if attn_mask is not None and attn_mask.dim() == 3 else attn_mask
        return attention(query[None], key[None], value[None], mask, dropout_p, is_causal, **options).squeeze(
            0
        )
    if not is_fused or not _is_well_formed(query, key, value, attn_mask):
        return call_composite(aten("scaled_dot_product_attention"), *arguments, **options)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
    fused = aten("_scaled_dot_product_flash_attention_for_cpu")
    return fused(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale"))[0]


def _is_well_formed(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """What the fused op takes on trust. PyTorch's definition handles the rest, or raises its errors."""
    has_valid_mask = mask is None or mask.dtype in (torch.bool, torch.float32, query.dtype)
    is_alike = query.dtype == key.dtype == value.dtype and key.shape == value.shape
    has_batches = query.dim() == key.dim() == 4 and query.shape[0] == key.shape[0]
    return has_valid_mask and is_alike and has_batches and query.numel() > 0
