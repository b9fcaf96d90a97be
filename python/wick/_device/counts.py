"""Ops whose result's size depends on data: nonzero, masks, unique, repeats and non-maximum suppression.

Each records a count, reads it, and records the op's form that is told its size. A function here gives None
for a call that it leaves to the fallback, as it does those that eager refuses.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from wick import _native, _ops
from wick._device import transfers
from wick._ops import runs, suppression


def _read(count: Tensor) -> int:
    return int(transfers.readable(count))


def _is_lowered(x: Tensor) -> bool:
    return _ops.is_lowered(x.dtype) and x.dim() + x.is_complex() <= _native.MAX_RANK


def _hits(x: Tensor) -> Tensor:
    return torch.nonzero_static(x, size=_read(torch.count_nonzero(x)))


def nonzero(x: Tensor) -> Tensor | None:
    if not _is_lowered(x):
        return None
    count = _read(torch.count_nonzero(x))
    room = transfers.empty(torch.int64, (count, x.dim()), (1, count), x.device)  # as eager lays it out
    return room.copy_(torch.nonzero_static(x, size=count)) if room.numel() else room


def without_masks(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None] | None:
    """The same indices as integers, if there are masks among them."""
    masks = [index is not None and index.dtype == torch.bool and index.dim() > 0 for index in indices]
    if not (any(masks) and _is_lowered(x)):
        return None
    expanded: list[Tensor | None] = []
    for index, is_mask in zip(indices, masks, strict=True):
        if index is None or not is_mask:
            expanded.append(index)
        elif index.shape == x.shape[len(expanded) :][: index.dim()]:
            expanded += _hits(index).unbind(1)
        else:
            return None
    return expanded


def masked_select(x: Tensor, mask: Tensor) -> Tensor | None:
    if not _is_lowered(x) or mask.dtype != torch.bool or mask.device != x.device:
        return None
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


def repeated_positions(repeats: Tensor, output_size: int | None = None) -> Any:
    if output_size is not None or repeats.dtype not in (torch.int32, torch.int64):
        return None
    total = _read(repeats.sum())
    return torch.repeat_interleave(repeats, output_size=total) if total > 0 else None


def find_unique(x: Tensor, sorts: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The values, the inverse and the counts."""
    ordered, starts, inverse = runs.find_runs(x, sorts)
    values, counts = runs.collapse_runs(ordered, starts, _read(torch.count_nonzero(starts)))
    return values, inverse, counts


def _unique(x: Tensor, sorts: bool, gives_inverse: bool, gives_counts: bool) -> tuple[Tensor, ...] | None:
    if not _is_lowered(x) or x.is_complex():
        return None
    values, *others = find_unique(x, sorts)
    wanted = zip(others, (gives_inverse, gives_counts), strict=True)
    return values, *(each if is_wanted else each.new_empty(0) for each, is_wanted in wanted)


def unique(x: Tensor, _: bool = True, gives_inverse: bool = False, gives_counts: bool = False) -> Any:
    """The CPU's kernel sorts even if it need not."""
    return _unique(x, True, gives_inverse, gives_counts)


def unique_consecutive(
    x: Tensor, gives_inverse: bool = False, gives_counts: bool = False, dim: int | None = None
) -> Any:
    return _unique(x, False, gives_inverse, gives_counts) if dim is None else None


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor | None:
    fits = scores.dim() == 1 and boxes.shape == (*scores.shape, 4) and boxes.device == scores.device
    if not (fits and boxes.dtype == scores.dtype and boxes.dtype in (torch.float32, torch.float64)):
        return None
    kept, count = suppression.nms_padded(boxes.detach(), scores.detach(), threshold)
    return kept.narrow(0, 0, _read(count))  # type: ignore[no-any-return]


KERNELS: dict[str, Callable[..., Any]] = {
    "nonzero": nonzero,
    "masked_select": masked_select,
    "repeat_interleave.Tensor": repeated_positions,
    "_unique2": unique,
    "_unique": lambda *args: (found := unique(*args)) and found[:2],
    "unique_consecutive": unique_consecutive,
    "torchvision::nms": nms,
}
