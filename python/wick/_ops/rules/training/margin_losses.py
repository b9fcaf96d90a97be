"""The hinge losses over classes, and their gradients."""

import torch

from wick._ops import ir
from wick._ops.lowered import TensorMeta
from wick._ops.registry import lowers
from wick._ops.rules.training.losses import reduced, share
from wick._ops.values import Number, Value, need

# The multi-label loss looks at every pair of classes. With more, PyTorch's walk over the labels is faster.
_MOST_CLASSES = 64


def _rows(x: Value) -> Value:
    need(x.count, "elements")
    return ir.reshape(x.widened(), (1,) * (2 - x.rank) + x.shape)


def _finished(losses: Value, reduction: int, rank: int) -> Value:
    """From one loss for each row. Without a batch, the result has no dimensions."""
    return reduced(ir.reshape(losses, losses.shape[:rank]), reduction)


def _row_gradients(grad: Value, x: Value, reduction: int) -> Value:
    rows = ir.undefined(x.dtype, x.shape[:1])
    return ir.reshape(share(grad.widened(), rows, reduction), (grad.count, 1)) / x.shape[1]


def _violations(x: Value, target: Value, margin: Number, weight: Value | None) -> tuple[Value, Value, Value]:
    """By how much each other class comes too near the label; which class is the label; and its weight."""
    rows, classes = x.shape
    label = ir.reshape(target, (rows, 1))
    label = ir.require(label, (label >= 0) & (label < classes), RuntimeError, "target out of range: {}")
    is_label = ir.iota(classes).eq(label)
    excess = x.peer(margin) - ir.gather(x, label, (rows, 1), (classes, 0)) + x
    factor = x.peer(1) if weight is None else ir.gather(weight.widened(), label, (rows, 1), (0, 0))
    return ir.select((excess > 0) & ~is_label, excess, 0), is_label, factor


@lowers("multi_margin_loss")
def multi_margin(
    x: Value,
    target: Value,
    power: Number,
    margin: Number,
    weight: Value | None,
    reduction: int,
    *,
    eager: TensorMeta,
) -> Value:
    x = _rows(x)
    excess, _, factor = _violations(x, target, margin, weight)
    terms = ir.select(excess > 0, (excess if int(power.fixed()) == 1 else excess * excess) * factor, 0)
    return _finished(ir.total(terms, [1]) / x.shape[1], reduction, len(eager.shape) or int(x.shape[0] > 1))


@lowers("multi_margin_loss_backward")
def multi_margin_backward(
    grad: Value, x: Value, target: Value, power: Number, margin: Number, weight: Value | None, reduction: int
) -> Value:
    rows = _rows(x)
    excess, is_label, factor = _violations(rows, target, margin, weight)
    slopes = ir.select(excess > 0, factor if int(power.fixed()) == 1 else 2 * excess * factor, 0)
    slopes = ir.select(is_label, -ir.total(slopes, [1]), slopes)
    return ir.reshape(slopes * _row_gradients(grad, rows, reduction), x.shape)


def _label_counts(target: Value, x: Value) -> Value:
    """How often each class stands in its row's list of labels, which ends at the first -1."""
    classes = x.shape[1]
    need(classes <= _MOST_CLASSES, "few classes")
    labels, position = ir.reshape(target, x.shape), ir.iota(classes)
    labels = ir.require(
        labels, (labels >= -1) & (labels < classes), RuntimeError, "target {} is out of range"
    )
    end = ir.reduce("amin", ir.select(labels < 0, position, classes), [1])
    listed = ir.select(position < end, labels, -1).to(torch.int32)
    hits = ir.unsqueeze(listed, 1).eq(ir.iota(classes, 1).to(torch.int32))
    return ir.drop(ir.total(hits.to(x.dtype), [2]), [2])


def _pair_violations(x: Value, counts: Value) -> Value:
    """As [row, label, other class]."""
    excess = 1 - ir.unsqueeze(x, 2) + ir.unsqueeze(x, 1)
    is_pair = ir.unsqueeze(counts > 0, 2) & ir.unsqueeze(counts.eq(0), 1)
    return ir.select(is_pair & (excess > 0), excess, 0)


@lowers("multilabel_margin_loss_forward")
def multilabel_margin(x: Value, target: Value, reduction: int) -> tuple[Value, Value]:
    rows = _rows(x)
    counts = _label_counts(target, rows)
    losses = ir.total(_pair_violations(rows, counts) * ir.unsqueeze(counts, 2), [1, 2]) / rows.shape[1]
    return _finished(losses, reduction, int(x.rank == 2)), ir.reshape(counts > 0, target.shape)


@lowers("multilabel_margin_loss_backward")
def multilabel_margin_backward(grad: Value, x: Value, target: Value, reduction: int) -> Value:
    rows = _rows(x)
    counts = _label_counts(target, rows)
    hits = ir.select(_pair_violations(rows, counts) > 0, ir.unsqueeze(counts, 2), 0)
    slopes = ir.drop(ir.total(hits, [1]), [1]) - ir.drop(ir.total(hits, [2]), [2])
    return ir.reshape(slopes * _row_gradients(grad, rows, reduction), x.shape)
