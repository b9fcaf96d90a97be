"""`ctc_loss` with its lengths as data. PyTorch's op reads them, and so ends a program or a trace.

`wick::ctc` gives each sequence's loss and that loss's gradient, from one walk over the alignments.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from wick._ops.registry import aten
from wick._torch_private import is_plain_or_traced, is_transforming

library = torch.library.Library("wick", "FRAGMENT")
library.define(
    "ctc(Tensor scores, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank, "
    "bool zero_infinity) -> (Tensor, Tensor)"
)
OPS = ("wick::ctc",)

_MEAN, _SUM = 1, 2
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _loss(
    otherwise: Callable[..., Any],
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Any:
    scores = log_probs.unsqueeze(1) if log_probs.dim() == 2 else log_probs
    lengths = [
        each if isinstance(each, Tensor) else torch.tensor(each, dtype=torch.int64, device="cpu")
        for each in (input_lengths, target_lengths)
    ]
    if is_transforming() or not _fit(scores, targets, lengths, blank):
        return otherwise(log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity)
    lengths = [(each if each.dim() == 1 else each.reshape(-1)).to(scores.device) for each in lengths]
    losses: Tensor = _Losses.apply(scores, targets.to(scores.device), *lengths, blank, zero_infinity)[0]
    if reduction == _MEAN:
        return (losses / lengths[1].clamp_min(1)).mean()
    return losses.sum() if reduction == _SUM else losses.squeeze(0) if log_probs.dim() == 2 else losses


COMPOSITES = {"ctc_loss.IntList": _loss, "ctc_loss.Tensor": _loss}


def _fit(scores: Tensor, targets: Tensor, lengths: Sequence[Tensor], blank: int) -> bool:
    """Any invalid call is left to PyTorch, if that shows without running a program."""
    is_readable = type(lengths[1]) is Tensor and lengths[1].is_cpu and type(scores) is Tensor
    return (
        all(map(is_plain_or_traced, (scores, targets, *lengths)))
        and scores.dtype in (torch.float32, torch.float64)
        and scores.dim() == 3
        and scores.numel() > 0
        and 0 <= blank < scores.shape[2]
        and all(each.dtype in _INTEGERS and each.numel() == scores.shape[1] for each in lengths)
        and not targets.is_complex()
        and (targets.dim() == 1 or (targets.dim() == 2 and targets.shape[0] == scores.shape[1]))
        and not (targets.dim() == 1 and is_readable and int(lengths[1].sum()) != len(targets))
    )


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        losses, slopes = aten("wick::ctc")(*arguments)
        context.save_for_backward(slopes)
        context.set_materialize_grads(False)
        return losses, slopes

    @staticmethod
    def backward(context: Any, grad: Tensor | None, for_slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        if for_slopes is not None:
            raise NotImplementedError("derivative for aten::_ctc_loss_backward is not implemented")
        (slopes,) = context.saved_tensors
        # The steps past a sequence's end have no gradient, even if its loss has one that is not finite.
        return None if grad is None else torch.where(slopes == 0, 0, slopes * grad.unsqueeze(1)), *[None] * 5


def _definition(scores: Tensor, targets: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *lengths, blank, zero_infinity = rest
    call = scores.detach(), targets.long(), *lengths
    losses, paths = aten("_ctc_loss.Tensor")(*call, blank, zero_infinity)
    ones = torch.ones_like(losses)
    slopes = aten("_ctc_loss_backward.Tensor")(ones, *call, losses, paths, blank, zero_infinity)
    return losses.masked_fill(losses == torch.inf, 0) if zero_infinity else losses, slopes.contiguous()


def _shapes(scores: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return scores.new_empty(scores.shape[1:2]), scores.new_empty(scores.shape)


library.impl("ctc", _definition, "CPU")
library.impl("ctc", _shapes, "Meta")
