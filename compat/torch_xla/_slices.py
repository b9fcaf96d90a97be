"""Tensors that replicas hold one slice each of, by rows, for FSDP and ZeRO."""

import torch
from torch import Tensor

from torch_xla import _collectives, runtime
from torch_xla._collectives import Groups


class Slicer:
    """Rows are padded with zeros, so that every slice has the same multiple of `multiple` of them."""

    def __init__(self, groups: Groups, multiple: int = 1) -> None:
        members = _collectives.members_of(groups)
        self.groups, self.count, self.rank = groups, len(members), members.index(runtime.global_ordinal())
        self._multiple = multiple

    def _padded(self, whole: Tensor) -> Tensor:
        rows = torch.atleast_1d(whole)
        missing = -len(rows) % (self.count * self._multiple)
        return torch.cat([rows, rows.new_zeros((missing, *rows.shape[1:]))]) if missing else rows

    def own(self, whole: Tensor) -> Tensor:
        return self._padded(whole.detach()).tensor_split(self.count)[self.rank].clone()

    def own_mean(self, whole: Tensor) -> Tensor:
        """This replica's slice of the mean over the replicas."""
        padded, count = self._padded(whole), self.count
        mean: Tensor = _collectives.reduce_scatter("sum", padded, 1 / count, 0, count, self.groups)
        return mean

    def gather(self, own: Tensor, shape: torch.Size) -> Tensor:
        whole: Tensor = _collectives.all_gather(own, 0, self.groups)
        return whole[: shape[0] if shape else 1].reshape(shape)


def clip_norm(gradients: list[Tensor], limit: float, order: float, *groups: Groups) -> Tensor:
    """Scales slices of gradients as `clip_grad_norm_` would the whole, which each of `groups` adds to."""
    norm = torch.nn.utils.get_total_norm(gradients, order)
    for each in groups:
        if order == torch.inf:
            norm = _collectives.all_reduce("max", norm, groups=each)
        else:
            norm = _collectives.all_reduce("sum", norm**order, groups=each) ** (1 / order)
    for gradient in gradients:
        gradient.mul_((limit / (norm + 1e-6)).clamp(max=1))
    return norm
