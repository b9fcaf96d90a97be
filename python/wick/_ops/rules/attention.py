"""Scaled dot-product attention and its gradient, as matrix products and a softmax."""

import math

from wick._ops import ir
from wick._ops.probes import miniature
from wick._ops.registry import lowers
from wick._ops.rules.matmul import matmul
from wick._ops.rules.movement import above_diagonal
from wick._ops.rules.reductions import masked_softmax
from wick._ops.values import Number, Value, need

# All scores exist at once. Beyond this many, PyTorch's tiled kernel saves more memory than fusion saves time.
MOST_SCORES = 1 << 26

# Query heads may be a multiple of key heads.
_HEADS = miniature(keeps=(-3,))


def _stacked(x: Value, key: Value) -> Value:
    """One matrix for each head of the key. The query heads that share it lie one under the other."""
    matrices = key.shape[0] * key.shape[1]
    return ir.reshape(x.widened(), (matrices, x.count // (matrices * x.shape[-1]), x.shape[-1]))


def _scores(query: Value, key: Value, is_causal: bool, mask: Value | None, scale: Number) -> Value:
    """As [batch, head, query, key]."""
    shape = (*query.shape[:3], key.shape[2])
    need(query.count and key.count and math.prod(shape) <= MOST_SCORES, "scores that fit in memory")
    need(query.shape[0] == key.shape[0] and query.shape[1] % key.shape[1] == 0, "matching heads")
    scores = ir.reshape(matmul(_stacked(query, key), ir.transpose(_stacked(key, key))), shape) * scale
    if mask is not None:
        scores = scores + ir.expand(mask.to(scores.dtype), shape)
    return ir.select(above_diagonal(*shape[2:]) <= 0, scores, -math.inf) if is_causal else scores


def _scale(query: Value, scale: Number | None) -> Number:
    return scale or Number(1 / math.sqrt(max(query.shape[-1], 1)))


@lowers("_scaled_dot_product_flash_attention_for_cpu", probe=_HEADS)
def attention(
    query: Value,
    key: Value,
    value: Value,
    dropout: Number,
    is_causal: bool,
    mask: Value | None,
    scale: Number | None,
) -> tuple[Value, Value]:
    need(value.shape == key.shape, "a value for each key")
    weights, log_total = masked_softmax(_scores(query, key, is_causal, mask, _scale(query, scale)), -1)
    return ir.reshape(matmul(_stacked(weights, key), _stacked(value, key)), query.shape), ir.drop(
        log_total, [3]
    )


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward", probe=_HEADS)
def attention_backward(
    grad: Value,
    query: Value,
    key: Value,
    value: Value,
    output: Value,
    log_total: Value,
    dropout: Number,
    is_causal: bool,
    mask: Value | None,
    scale: Number | None,
) -> tuple[Value, ...]:
    scale = _scale(query, scale)
    scores = _scores(query, key, is_causal, mask, scale)
    weights = _stacked(ir.exp(scores - ir.unsqueeze(log_total, -1)), key)
    grad = _stacked(grad, key)
    for_weights = matmul(grad, ir.transpose(_stacked(value, key)))
    for_scores = weights * (for_weights - ir.dot(grad, _stacked(output, key), [-1])) * scale
    return (
        ir.reshape(matmul(for_scores, _stacked(key, key)), query.shape),
        ir.reshape(matmul(ir.transpose(for_scores), _stacked(query, key)), key.shape),
        ir.reshape(matmul(ir.transpose(weights), grad), value.shape),
    )
