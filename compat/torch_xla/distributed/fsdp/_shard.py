"""One replica's slice of some of a module's parameters, and their whole values while they are needed."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from torch_xla._slices import Slicer
from wick import _device


@dataclass
class Member:
    """A parameter that was taken out of its modules."""

    name: str
    shape: torch.Size
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)


class Shard:
    """The modules compute with views of `_whole`. Its storage is emptied and filled again, so the views that
    autograd has saved hold no memory in between."""

    def __init__(
        self,
        members: list[Member],
        value: Tensor,
        slicer: Slicer,
        dtype: torch.dtype,
        reduced_dtype: torch.dtype,
    ) -> None:
        """`value` has the members' elements, in order."""
        self.members, self._slicer, self._reduced_dtype = members, slicer, reduced_dtype
        self.own = nn.Parameter(slicer.own(value).to(_device.register()), value.requires_grad)
        self._whole = torch.empty(value.shape, dtype=dtype, device=self.own.device, requires_grad=True)
        self._whole.register_post_accumulate_grad_hook(self._reduce)
        self._lend()
        self.free()

    def _lend(self) -> None:
        whole = self._whole if self.own.requires_grad else self._whole.detach()
        parts = whole.view(-1).split([member.shape.numel() for member in self.members])
        for member, part in zip(self.members, parts, strict=True):
            for module, name in member.owners:
                setattr(module, name, part.view(member.shape))

    def free(self) -> None:
        self._whole.untyped_storage().resize_(0)

    def _gather(self) -> None:
        if not self._whole.untyped_storage().nbytes():
            self._whole.untyped_storage().resize_(self._whole.nbytes)
        # Through `.data`, since the values are those that autograd saved.
        self._whole.data.copy_(
            self._slicer.gather(self.own.detach().to(self._whole.dtype), self._whole.shape)
        )

    def before_forward(self) -> None:
        self._gather()
        self._lend()

    def before_backward(self, *_: Any) -> None:
        if not self._whole.untyped_storage().nbytes():
            self._gather()

    def _reduce(self, whole: Tensor) -> None:
        assert whole.grad is not None
        mean = self._slicer.own_mean(whole.grad.to(self._reduced_dtype)).to(self.own.dtype)
        self.own.grad = mean if self.own.grad is None else self.own.grad + mean
        whole.grad = None
        self.free()
