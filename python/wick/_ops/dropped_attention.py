"""Attention with dropout as one op, which PyTorch lacks on CPUs: it spells such a call out, scores and all.

`wick::attention` takes a Philox key for each head, so it is a pure function and its gradient finds the same
dropout again. The definitions here run where Wick does not, and give the higher derivatives.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from wick._ops.rules.products.attention import KEEPS_ALL
from wick._torch_private import is_transforming

_WORD = 2**32 - 1
_SETTINGS = "Tensor? mask, Tensor seeds, int kept, bool is_causal, float? scale"

library = torch.library.Library("wick", "FRAGMENT")
library.define(f"attention(Tensor query, Tensor key, Tensor value, {_SETTINGS}) -> (Tensor, Tensor)")
library.define(
    f"attention_backward(Tensor grad, Tensor output, Tensor totals, Tensor query, Tensor key, Tensor value, "
    f"{_SETTINGS}) -> (Tensor, Tensor, Tensor)"
)
OPS = ("wick::attention", "wick::attention_backward")


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """`scaled_dot_product_attention`, or None for a call that is left to PyTorch, as any invalid one is."""
    tensors = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
    if not (
        isinstance(dropout_p, float)
        and 0 < dropout_p < 1
        and isinstance(scale, float | None)
        and torch.backends.cuda.flash_sdp_enabled()  # the CPU's switch too
        and not is_transforming()
        and all(x.device == query.device and x.layout == torch.strided and not x.is_nested for x in tensors)
        and _fit(query, key, value, enable_gqa)
        and (attn_mask is None or (not is_causal and _masks(attn_mask, query, key)))
    ):
        return None
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).float()
    seeds = torch.randint(2**62, (*query.shape[:2], 1, 1), device=query.device)
    kept = round((1 - dropout_p) * KEEPS_ALL)
    output: Tensor = _Attention.apply(query, key, value, attn_mask, seeds, kept, is_causal, scale)
    return output


def _fit(query: Tensor, key: Tensor, value: Tensor, groups: bool) -> bool:
    return (
        query.dtype == key.dtype == value.dtype
        and query.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and all(x.dim() == 4 and x.numel() > 0 for x in (query, key, value))
        and key.shape[:3] == value.shape[:3]
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and (query.shape[1] % key.shape[1] == 0 if groups else query.shape[1] == key.shape[1])
    )


def _masks(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    scores = (*query.shape[:3], key.shape[2])
    return (
        mask.dtype in (torch.bool, torch.float32, query.dtype)
        and not (mask.requires_grad and torch.is_grad_enabled())
        and 2 <= mask.dim() <= 4
        and all(size in (1, whole) for size, whole in zip(mask.shape, scores[-mask.dim() :], strict=True))
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: FunctionCtx, *arguments: Any) -> Tensor:
        results: tuple[Tensor, Tensor] = torch.ops.wick.attention(*arguments)
        output, totals = results
        # A copy, which costs nothing here: eager's caller may change the output in place.
        context.save_for_backward(output.clone(), totals, *arguments[:5])
        context.settings = arguments[5:]  # type: ignore[attr-defined]
        return output

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backward = _backward if torch.is_grad_enabled() else torch.ops.wick.attention_backward
        return *backward(grad, *context.saved_tensors, *context.settings), *[None] * 5


def _philox(seeds: Tensor, counters: Tensor) -> Tensor:
    """The IR's primitive, in int64 arithmetic."""
    zero = torch.zeros_like(seeds)
    words = [counters >> 2 & _WORD, counters >> 34, zero, zero]
    keys = [seeds & _WORD, seeds >> 32 & _WORD]
    for _ in range(10):
        first, second = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        mixed = [second >> 32 ^ words[1] ^ keys[0], second, first >> 32 ^ words[3] ^ keys[1], first]
        words = [word & _WORD for word in mixed]
        keys = [keys[0] + 0x9E3779B9, keys[1] + 0xBB67AE85]
    return torch.stack(words).gather(0, (counters & 3).expand(1, *words[0].shape))[0]


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    return x.float().repeat_interleave(query.shape[1] // x.shape[1], 1)


def _scale(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _weights(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    seeds: Tensor,
    kept: int,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The softmax, what dropout multiplies it by, and the totals."""
    scores = query.float() @ _for_each_head(key, query).mT * _scale(query, scale)
    counters = torch.arange(math.prod(scores.shape[2:]), device=query.device).view(scores.shape[2:])
    if mask is not None:
        scores = scores + mask
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(counters, dtype=torch.bool).triu(1), -math.inf)
    peak = scores.detach().amax(-1, keepdim=True)
    is_empty = peak == -math.inf
    peak = peak.masked_fill(is_empty, 0)
    powers = (scores - peak).exp()
    total = powers.sum(-1, keepdim=True).masked_fill(is_empty, 1)
    passed = ((_philox(seeds, counters) & KEEPS_ALL - 1) < kept).float() * (KEEPS_ALL / max(kept, 1))
    return powers / total, passed, torch.cat([peak, total], -1)


def _forward(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    weights, passed, totals = _weights(query, key, *settings)
    output = (weights * passed) @ _for_each_head(value, query)
    return output.to(query.dtype).contiguous(), totals.contiguous()


def _backward(
    grad: Tensor, output: Tensor, totals: Tensor, query: Tensor, key: Tensor, value: Tensor, *settings: Any
) -> tuple[Tensor, ...]:
    weights, passed, _ = _weights(query, key, *settings)
    slopes = grad.float() @ _for_each_head(value, query).mT * passed
    slopes = weights * (slopes - (weights * slopes).sum(-1, keepdim=True)) * _scale(query, settings[-1])
    by_head = (
        slopes @ _for_each_head(key, query),
        slopes.mT @ query.float(),
        (weights * passed).mT @ grad.float(),
    )
    return tuple(
        part.unflatten(1, (x.shape[1], -1)).sum(2).to(x.dtype).contiguous()
        for part, x in zip(by_head, (query, key, value), strict=True)
    )


def _forward_shapes(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    rows = query.shape[:3]
    return query.new_empty((*rows, value.shape[3])), query.new_empty((*rows, 2), dtype=torch.float32)


def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in arguments[3:6])


for _name, _definition, _shapes in zip(
    OPS, (_forward, _backward), (_forward_shapes, _backward_shapes), strict=True
):
    library.impl(_name, _definition, "CPU")
    library.impl(_name, _shapes, "Meta")
