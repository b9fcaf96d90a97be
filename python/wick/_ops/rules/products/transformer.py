"""The whole-layer ops that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call in inference."""

import math
from typing import Any

import torch

from wick._ops import ir
from wick._ops.probes import full_size
from wick._ops.registry import lowers
from wick._ops.rules.products.attention import MOST_SCORES
from wick._ops.rules.products.matmul import matmul
from wick._ops.rules.reducing.reductions import softmax
from wick._ops.rules.training.layer_norm import layer_norm
from wick._ops.values import Value, need, node

_PADDING_MASK = 1


def _linear(x: Value, weight: Value, bias: Value) -> Value:
    rows = ir.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return matmul(rows, ir.transpose(weight)) + bias.widened()


@lowers("_native_multi_head_attention", probe=full_size)
def multi_head_attention(
    query: Value,
    key: Value,
    value: Value,
    width: int,
    heads: int,
    in_weight: Value,
    in_bias: Value,
    out_weight: Value,
    out_bias: Value,
    mask: Value | None,
    returns_weights: bool,
    averages_weights: bool,
    mask_type: int | None,
) -> tuple[Value, Value]:
    batch, length, _ = query.shape
    # The compiler makes tiled attention of what follows, unless the weights are a result.
    is_tiled = not returns_weights and query.dtype != torch.float64
    need(query.count and (is_tiled or batch * heads * length**2 <= MOST_SCORES), "scores that fit in memory")

    def projected(x: Value, part: int) -> Value:
        weight, bias = (ir.narrow(each, 0, part * width, width) for each in (in_weight, in_bias))
        split = ir.reshape(_linear(x, weight, bias), (batch, length, heads, width // heads))
        return ir.reshape(ir.permute(split, (0, 2, 1, 3)), (batch * heads, length, width // heads))

    scores = matmul(projected(query, 0) * (1 / math.sqrt(width // heads)), ir.transpose(projected(key, 1)))
    scores = ir.reshape(scores, (batch, heads, length, length))
    if mask is not None:
        is_padding = mask_type == _PADDING_MASK and mask.rank == 2
        hidden = (ir.reshape(mask, (batch, 1, 1, length)) if is_padding else mask).to(torch.bool)
        scores = ir.select(ir.expand(hidden, scores.shape), -math.inf, scores)
    weights = softmax(scores, -1)
    mixed = matmul(ir.reshape(weights, (batch * heads, length, length)), projected(value, 2))
    merged = ir.permute(ir.reshape(mixed, (batch, heads, length, width // heads)), (0, 2, 1, 3))
    output = ir.reshape(_linear(ir.reshape(merged, query.shape), out_weight, out_bias), query.shape)
    return output, ir.drop(ir.mean(weights, [1]), [1]) if averages_weights else weights


@lowers("_transformer_encoder_layer_fwd", probe=full_size)
def encoder_layer(x: Value, width: int, heads: int, *rest: Any) -> Value:
    projections, (uses_gelu, normalises_first, eps), norms = rest[:4], rest[4:7], rest[7:11]
    (up_weight, up_bias, down_weight, down_bias), (mask, mask_type) = rest[11:15], rest[15:]

    def attend(x: Value) -> Value:
        in_weight, in_bias, out_weight, out_bias = projections
        return multi_head_attention(
            x, x, x, width, heads, in_weight, in_bias, out_weight, out_bias, mask, False, False, mask_type
        )[0]

    def feed_forward(x: Value) -> Value:
        hidden = _linear(x, up_weight, up_bias)
        hidden = node("gelu", hidden) if uses_gelu else ir.clamp(hidden, 0, math.inf)
        return ir.reshape(_linear(hidden, down_weight, down_bias), x.shape)

    x = x.widened()
    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if normalises_first:
            x = x + block(layer_norm(x, [width], weight, bias, eps)[0])
        else:
            x = layer_norm(x + block(x), [width], weight, bias, eps)[0]
    return x
