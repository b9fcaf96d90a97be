"""Non-maximum suppression as a mask, whose size does not depend on data.

Only calls of torchvision's ops become this one, so those exist by the time that it runs.
"""

import torch
from torch import Tensor

_library = torch.library.Library("wick", "FRAGMENT")
_library.define("nms_mask(Tensor boxes, Tensor scores, Tensor? groups, float threshold) -> Tensor")
nms_mask = torch.ops.wick.nms_mask.default


def _in_eager(boxes: Tensor, scores: Tensor, groups: Tensor | None, threshold: float) -> Tensor:
    """Whether each box stays. Those of different groups don't suppress each other."""
    stays = torch.zeros_like(scores, dtype=torch.bool, memory_format=torch.contiguous_format)
    for members in [~stays] if groups is None else (groups == group for group in groups.unique()):
        (places,) = members.nonzero(as_tuple=True)
        stays[places[torch.ops.torchvision.nms(boxes[places], scores[places], threshold)]] = True
    return stays


def _traced(boxes: Tensor, scores: Tensor, groups: Tensor | None, threshold: float) -> Tensor:
    return scores.new_empty(scores.shape, dtype=torch.bool)


_library.impl("nms_mask", _in_eager, "CompositeExplicitAutograd")
_library.impl("nms_mask", _traced, "Meta")
