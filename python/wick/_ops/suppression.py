"""Forms of non-maximum suppression whose sizes do not depend on data.

Only calls of torchvision's ops become these, so those exist by the time that it runs.
"""

import torch
from torch import Tensor

library = torch.library.Library("wick", "FRAGMENT")
library.define("nms_mask(Tensor boxes, Tensor scores, Tensor? groups, float threshold) -> Tensor")
library.define("nms_padded(Tensor boxes, Tensor scores, float threshold) -> (Tensor, Tensor)")
OPS = ("wick::nms_mask", "wick::nms_padded")
nms_mask, nms_padded = torch.ops.wick.nms_mask.default, torch.ops.wick.nms_padded.default


def _in_eager(boxes: Tensor, scores: Tensor, groups: Tensor | None, threshold: float) -> Tensor:
    """Whether each box stays. Those of different groups don't suppress each other."""
    stays = torch.zeros_like(scores, dtype=torch.bool, memory_format=torch.contiguous_format)
    for members in [~stays] if groups is None else (groups == group for group in groups.unique()):
        (places,) = members.nonzero(as_tuple=True)
        stays[places[torch.ops.torchvision.nms(boxes[places], scores[places], threshold)]] = True
    return stays


def _padded_in_eager(boxes: Tensor, scores: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """torchvision's result, with -1 for each box that is gone; and its length."""
    kept = torch.ops.torchvision.nms(boxes, scores, threshold)
    return torch.nn.functional.pad(kept, (0, len(scores) - len(kept)), value=-1), torch.tensor(len(kept))


def _traced(boxes: Tensor, scores: Tensor, groups: Tensor | None, threshold: float) -> Tensor:
    return scores.new_empty(scores.shape, dtype=torch.bool)


library.impl("nms_padded", _padded_in_eager, "CPU")
library.impl("nms_mask", _in_eager, "CompositeExplicitAutograd")
library.impl("nms_mask", _traced, "Meta")
