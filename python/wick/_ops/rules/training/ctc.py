"""The loss of connectionist temporal classification."""

import math

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.values import Value, node


def _lengths(lengths: Value, what: str, most: int) -> Value:
    lengths = lengths.to(torch.int64)
    message = f"Expected {what} to have value at least 0 and at most {{size}}, but got value {{}}"
    return ir.require(lengths, (lengths >= 0) & (lengths <= most), RuntimeError, message, most)


def _labels(targets: Value, lengths: Value, classes: int) -> Value:
    if targets.count == 0:
        return ir.zeros(torch.int64, (1,))
    labels = targets.to(torch.int64)
    is_valid = (labels >= 0) & (labels < classes)
    if labels.rank == 2:
        is_valid |= ir.iota(labels.shape[1]) >= ir.unsqueeze(lengths, 1)
    return ir.require(labels, is_valid, RuntimeError, "the label {} is not one of {size} classes", classes)


@lowers("wick::ctc", probe=None)
def ctc(
    scores: Value,
    targets: Value,
    input_lengths: Value,
    target_lengths: Value,
    blank: int,
    zero_infinity: bool,
) -> tuple[Value, Value]:
    steps, _, classes = scores.shape
    input_lengths = _lengths(input_lengths, "input_lengths", steps)
    target_lengths = _lengths(target_lengths, "target_lengths", targets.shape[-1])
    if targets.rank == 1:
        total, message = (
            ir.total(target_lengths, [0]),
            "target_lengths sum to {}, but there are {size} labels",
        )
        total = ir.require(total, total.eq(targets.count), RuntimeError, message, targets.count)
        target_lengths = ir.minimum(target_lengths, total)
    labels = _labels(targets, target_lengths, classes)
    losses = node("ctc", scores, labels, input_lengths, target_lengths, attributes=(blank,))
    # As in eager, this is the gradient of the logits that a log_softmax has made the scores of.
    slopes = ir.exp(scores) - node("result", losses, attributes=(1,))
    slopes = ir.select((abs(ir.unsqueeze(losses, 1)) < math.inf) & (scores > -math.inf), slopes, math.nan)
    counts = ir.along(ir.iota(steps), 0, 3) < ir.unsqueeze(input_lengths, 1)
    if zero_infinity:
        counts &= ir.unsqueeze(losses.ne(math.inf), 1)
        losses = ir.select(losses.eq(math.inf), 0, losses)
    return losses, ir.select(counts, slopes, 0)
