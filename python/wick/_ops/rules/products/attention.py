"""Scaled dot-product attention and its gradient: the tiled primitives, or in float64 their definition."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from wick._ops import ir
from wick._ops.probes import miniature
from wick._ops.registry import lowers
from wick._ops.rules.products.matmul import matmul
from wick._ops.rules.reducing.reductions import masked_softmax
from wick._ops.rules.structural.movement import above_diagonal
from wick._ops.symbols import root
from wick._ops.values import Number, Value, constant, need, node

# Where all scores exist at once, PyTorch's tiled kernel takes over beyond this many.
MOST_SCORES = 1 << 26
# A weight survives dropout if 24 random bits make a number below this many times its chance.
KEEPS_ALL = 1 << 24
_CAUSAL, _MASKED = 1, 2

# Query heads may be a multiple of key heads.
_HEADS = miniature(keeps=(-3,))


@dataclass(frozen=True)
class _Attention:
    """The arguments of `wick::attention`."""

    query: Value
    key: Value
    value: Value
    mask: Value | None
    seeds: Value | None
    kept: int
    is_causal: bool
    given_scale: Number | None

    def __post_init__(self) -> None:
        query, key = self.query, self.key
        need(query.count and key.count and key.shape[:3] == self.value.shape[:3], "a value for each key")
        need(query.shape[0] == key.shape[0] and query.shape[1] % key.shape[1] == 0, "matching heads")

    @property
    def scale(self) -> Number:
        return self.given_scale or Number(1 / root(self.query.shape[-1]))

    def _operands(self) -> list[Value]:
        ones = (1, 1, 1, 1)
        mask = constant(0, torch.float32, ones) if self.mask is None else self.mask.to(torch.float32)
        seeds = constant(0, torch.int64, ones) if self.seeds is None else self.seeds
        mask = ir.reshape(mask, (*ones[mask.rank :], *mask.shape))
        return [self.query, self.key, self.value, mask, self.scale.to(torch.float32), seeds]

    def _tiled(self, name: str, result_count: int, *more: Value) -> tuple[Value, ...]:
        flags = _CAUSAL * self.is_causal | _MASKED * (self.mask is not None)
        first = node(name, *self._operands(), *more, attributes=(flags, self.kept))
        return first, *(node("result", first, attributes=(index,)) for index in range(1, result_count))

    def forward(self) -> tuple[Value, ...]:
        return self._tiled("attention", 2)

    def backward(self, grad: Value, output: Value, totals: Value) -> tuple[Value, ...]:
        grad = grad.widened()
        rows = ir.concatenate([totals, ir.dot(grad, output.widened(), [-1])], -1)
        return self._tiled("attention_grad", 3, grad, rows)

    def stacked(self, x: Value) -> Value:
        """One matrix for each head of the key. The query heads that share it lie one under the other."""
        matrices = math.prod(self.key.shape[:2])
        return ir.reshape(x, (matrices, x.count // (matrices * x.shape[-1]), x.shape[-1]))

    def scores(self) -> Value:
        """All of them, as [batch, head, query, key]."""
        shape = (*self.query.shape[:3], self.key.shape[2])
        need(math.prod(shape) <= MOST_SCORES, "scores that fit in memory")
        products = matmul(self.stacked(self.query), ir.transpose(self.stacked(self.key)))
        scores = ir.reshape(products, shape) * self.scale
        if self.mask is not None:
            scores = scores + ir.expand(self.mask.to(scores.dtype), shape)
        return ir.select(above_diagonal(*shape[2:]) <= 0, scores, -math.inf) if self.is_causal else scores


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
    call = _Attention(query, key, value, mask, None, KEEPS_ALL, is_causal, scale)
    if query.dtype == torch.float64:
        weights, log_total = masked_softmax(call.scores(), -1)
        output = ir.reshape(matmul(call.stacked(weights), call.stacked(value)), query.shape)
    else:
        output, totals = call.forward()
        log_total = ir.narrow(totals, -1, 0, 1) + ir.log(ir.narrow(totals, -1, 1, 1))
    return output, ir.drop(log_total, [3])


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
    call = _Attention(query, key, value, mask, None, KEEPS_ALL, is_causal, scale)
    log_total = ir.unsqueeze(log_total, -1)
    if query.dtype != torch.float64:
        totals = ir.concatenate([log_total, constant(1, log_total.dtype, log_total.shape)], -1)
        return call.backward(grad, output, totals)
    weights, grad = call.stacked(ir.exp(call.scores() - log_total)), call.stacked(grad)
    for_weights = matmul(grad, ir.transpose(call.stacked(value)))
    for_scores = weights * (for_weights - ir.dot(grad, call.stacked(output), [-1])) * call.scale
    return (
        ir.reshape(matmul(for_scores, call.stacked(key)), query.shape),
        ir.reshape(matmul(ir.transpose(for_scores), call.stacked(query)), key.shape),
        ir.reshape(matmul(ir.transpose(weights), grad), value.shape),
    )


@lowers("wick::attention", probe=_HEADS)
def dropped_attention(*arguments: Any) -> tuple[Value, ...]:
    return _Attention(*arguments).forward()


@lowers("wick::attention_backward", probe=_HEADS)
def dropped_attention_backward(grad: Value, output: Value, totals: Value, *rest: Any) -> tuple[Value, ...]:
    return _Attention(*rest).backward(grad, output, totals)
