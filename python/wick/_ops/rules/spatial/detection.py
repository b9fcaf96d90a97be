"""torchvision's suppression of boxes and pooling of regions."""

import math

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.rules.reducing.nonzero import hits
from wick._ops.rules.reducing.reductions import count_nonzero
from wick._ops.rules.reducing.sorting import sort
from wick._ops.values import Number, Value, need, node

_REALS = (torch.float32, torch.float64)


def _rounded_down(number: Value, dtype: torch.dtype) -> Value:
    """Whatever has that dtype is above the result if it is above the number."""
    near = number.to(dtype)
    return ir.select(near.to(number.dtype) > number, node("nextafter", near, near.peer(-math.inf)), near)


@lowers("wick::nms_mask", probe=None)
def nms_mask(boxes: Value, scores: Value, groups: Value | None, threshold: Number) -> Value:
    need(boxes.dtype in _REALS and scores.dtype == boxes.dtype, "float32 or float64")
    need(scores.rank == 1 and boxes.shape == (*scores.shape, 4), "a box for each score")
    _, order = sort(scores, True, 0, True)
    if groups is None:
        groups = ir.zeros(torch.int64, scores.shape)
    else:
        need(groups.shape == scores.shape and not groups.is_float, "an integer group for each score")
        groups, places = sort(ir.take_slices(groups.to(torch.int64), 0, order), True, 0, False)
        order = ir.take_slices(order, 0, places)
    limit = _rounded_down(threshold.to(torch.float64), boxes.dtype)
    stays = node("nms", limit, groups, ir.take_slices(boxes, 0, order))
    return ir.put_slices(ir.zeros(torch.bool, scores.shape), 0, order, stays, accumulate=False)


@lowers("wick::nms_padded", probe=None)
def nms_padded(boxes: Value, scores: Value, threshold: Number) -> tuple[Value, Value]:
    stays, (_, order) = nms_mask(boxes, scores, None, threshold), sort(scores, True, 0, True)
    places = hits(ir.take_slices(stays, 0, order), order.count)
    return ir.select(places < 0, -1, ir.take_slices(order, 0, ir.maximum(places, 0))), count_nonzero(
        stays, None
    )


def _regions(x: Value, regions: Value, scale: Number, batch: int, is_aligned: bool) -> tuple[Value, Value]:
    """The image that each region lies on, and its box in pixels."""
    need(x.dtype in _REALS and regions.dtype == x.dtype, "float32 or float64")
    need(x.rank == 4 and regions.rank == 2 and regions.shape[1] == 5, "images, and five numbers a region")
    items = ir.drop(ir.narrow(regions, 1, 0, 1), [1]).to(torch.int64)
    message = "a region names image {} of a batch of {size}"
    items = ir.require(items, (items >= 0) & (items < batch), RuntimeError, message, batch)
    return items, ir.narrow(regions, 1, 1, 4) * scale.to(x.dtype) - is_aligned / 2


@lowers("torchvision::roi_align", probe=None)
def roi_align(
    x: Value, regions: Value, scale: Number, rows: int, columns: int, samples: int, is_aligned: bool
) -> Value:
    need(x.rank and 0 not in x.shape[2:], "pixels")
    attributes = rows, columns, max(samples, 0), int(is_aligned)
    return node("roi_align", x, *_regions(x, regions, scale, x.shape[0], is_aligned), attributes=attributes)


@lowers("torchvision::_roi_align_backward", probe=None)
def roi_align_backward(grad: Value, regions: Value, scale: Number, *numbers: int) -> Value:
    rows, columns, batch, channels, height, width, samples, is_aligned = numbers
    need(grad.shape[1:] == (channels, rows, columns), "a gradient for each bin")
    operands = _regions(grad, regions, scale, batch, bool(is_aligned))
    attributes = batch, height, width, max(samples, 0), int(is_aligned)
    return node("roi_align_grad", grad, *operands, attributes=attributes)
