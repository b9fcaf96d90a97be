"""What stands in for torchvision's functions while a model is traced. Theirs branch on how many boxes there
are, which `torch.export` refuses, or fix the image's size; these give the same results for any."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod, reduce
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from wick import _torch_private as private
from wick._compile import nodes
from wick._patches import Patch


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Any:
    """torchvision shifts the groups apart, or for many boxes takes each alone. The two ways round
    differently, and order equal scores differently. This code runs with torchvision's globals."""
    is_many = torch.full((), boxes.shape[0], dtype=torch.int64) > 1000
    largest = torch.cat([boxes.flatten(), boxes.new_full((1,), -torch.inf)]).amax()
    shifted = boxes + (idxs.to(boxes) * (largest + 1))[:, None]
    groups = torch.searchsorted(idxs.sort().values, idxs) if idxs.is_floating_point() else idxs
    stays = torch.ops.wick.nms_mask(
        torch.where(is_many, boxes, shifted), scores, groups * is_many, iou_threshold
    )
    (kept,) = stays.nonzero(as_tuple=True)
    orders = (scores[kept].sort(descending=True, stable=stable).indices for stable in (False, True))
    return kept[torch.where(is_many, *orders)]


def _length(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, Tensor) and sized.dim() else len(sized)


def _batch_images(
    original: Callable[..., Tensor], transform: Any, images: list[Tensor], size_divisible: int = 32
) -> Tensor:
    """Pads by indexing, since the trace of a slice guards on whether it is the whole."""
    if all(map(nodes.is_static, images)):
        return original(transform, images, size_divisible)
    for dim in (1, 2):
        sizes: list[Any] = [image.shape[dim] for image in images]
        largest = reduce(torch.sym_max, sizes)
        places = torch.arange((largest + size_divisible - 1) // size_divisible * size_divisible)
        images = [
            image.index_select(dim, places.clamp(max=image.shape[dim] - 1)).where(
                (places < image.shape[dim]).view(-1, *[1] * (2 - dim)), 0
            )
            for image in images
        ]
    return torch.stack(images)


def _decode(original: Callable[..., Tensor], coder: Any, codes: Tensor, boxes: list[Tensor]) -> Tensor:
    if all(nodes.has_hint(each.shape[0]) for each in boxes):
        return original(coder, codes, boxes)
    decoded: Tensor = coder.decode_single(codes.flatten(1), torch.cat(boxes)).unflatten(1, (-1, 4))
    return decoded


def _infer_scale(original: Callable[..., float], feature: Tensor, size: list[int]) -> float:
    """The example decides it, as the first call does in eager."""
    example = SimpleNamespace(shape=[*map(nodes.hint, feature.shape[-2:])])
    return original(example, [*map(nodes.hint, size)])


def _stand_ins() -> Iterator[tuple[object, str, object]]:
    torchvision = sys.modules["torchvision"]
    ops, detection = torchvision.ops, torchvision.models.detection
    coder = detection._utils.BoxCoder
    yield ops.batched_nms, "__code__", _batched_nms.__code__  # Models may have imported it by name.
    yield ops.poolers, "len", _length
    yield ops.poolers, "_infer_scale", partial(_infer_scale, ops.poolers._infer_scale)
    yield coder, "decode", partialmethod(partial(_decode, coder.decode))
    transform = detection.transform.GeneralizedRCNNTransform
    yield transform, "batch_images", partialmethod(partial(_batch_images, transform.batch_images))


@contextmanager
def traceable() -> Iterator[None]:
    with ExitStack() as stack, private.counts_from_zero():
        for stand_in in _stand_ins() if "torchvision" in sys.modules else ():
            stack.enter_context(Patch.DETECTORS.set_meanwhile(*stand_in))
        yield
