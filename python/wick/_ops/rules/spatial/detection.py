"""torchvision's suppression of boxes and pooling of regions."""

import math

import torch

from wick._ops import ir
from wick._ops.registry import lowers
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


@lowers("torchvision::roi_align", probe=None)
def roi_align(
    x: Value, regions: Value, scale: Number, rows: int, columns: int, samples: int, is_aligned: bool
) -> Value:
    need(x.dtype in _REALS and regions.dtype == x.dtype, "float32 or float64")
    need(x.rank == 4 and regions.rank == 2 and regions.shape[1] == 5, "images, and five numbers a region")
    need(0 not in x.shape[2:], "pixels")
    items = ir.drop(ir.narrow(regions, 1, 0, 1), [1]).to(torch.int64)
    message = "a region names image {} of a batch of {size}"
    items = ir.require(items, (items >= 0) & (items < x.shape[0]), RuntimeError, message, x.shape[0])
    boxes = ir.narrow(regions, 1, 1, 4) * scale.to(x.dtype) - is_aligned / 2
    return node("roi_align", x, items, boxes, attributes=(rows, columns, max(samples, 0), int(is_aligned)))
