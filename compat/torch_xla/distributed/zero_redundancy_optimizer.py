"""ZeRO-1: each replica keeps the optimizer's state for its own rows of each parameter."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torch_xla._collectives import Groups
from torch_xla._slices import Slicer, clip_norm

_COMMUNICATION_HINTS = ("bucket_cap_mb_all_gather", "bucket_cap_mb_reduce_scatter", "use_grad_acc_hook")


class ZeroRedundancyOptimizer(Optimizer):
    """`step` averages the gradients over the replicas, so call it directly and not `xm.optimizer_step`.

    `defaults` go to `optimizer_class`, which works on slices in `optimizer_dtype`.
    """

    def __init__(
        self,
        params: Any,
        optimizer_class: Callable[..., Optimizer],
        optimizer_dtype: torch.dtype | None = None,
        grad_clipping: bool = True,
        max_norm: float | None = None,
        pin_layout: bool = True,
        sharding_groups: Groups = None,
        grad_norm_groups: Groups = None,
        lazy_init: bool = False,
        save_master_weights: bool = False,
        higher_cc_precision: bool = False,
        **defaults: Any,
    ) -> None:
        super().__init__(
            params, {key: value for key, value in defaults.items() if key not in _COMMUNICATION_HINTS}
        )
        self.optimizer_class, self.optimizer_dtype = optimizer_class, optimizer_dtype or torch.float32
        self.grad_clipping, self.max_norm = grad_clipping, 1.0 if max_norm is None else max_norm
        self.sharding_groups, self._grad_norm_groups = sharding_groups, grad_norm_groups
        self.save_master_weights, self.higher_cc_precision = save_master_weights, higher_cc_precision
        self.grad_norm: Tensor | None = None
        self.inited = False
        if not lazy_init:
            self.init_zero()

    def init_zero(self) -> None:
        self._slicer = Slicer(self.sharding_groups)
        groups = [{**group, "params": [*map(self._slice, group["params"])]} for group in self.param_groups]
        self.base_optimizer = self.optimizer_class(groups, **self.defaults)
        _copy_options(self.base_optimizer, self)
        self.inited = True

    def _slice(self, whole: Tensor) -> Tensor:
        return self._slicer.own(whole).to(self.optimizer_dtype).requires_grad_(whole.requires_grad)

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        if not self.inited:
            raise RuntimeError("with lazy_init=True, call init_zero() first")
        for ours, base in zip(self.param_groups, self.base_optimizer.param_groups, strict=True):
            yield from zip(ours["params"], base["params"], strict=True)

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        used = [(whole, own) for whole, own in self._pairs() if whole.grad is not None]
        gradients = []
        with torch.no_grad():
            for whole, own in used:
                assert whole.grad is not None
                sent = whole.grad.to(own.dtype) if self.higher_cc_precision else whole.grad
                own.grad = self._slicer.own_mean(sent).to(own.dtype)
                gradients.append(own.grad)
            if self.grad_clipping and used:
                further = [self._grad_norm_groups] if self._grad_norm_groups else []
                self.grad_norm = clip_norm(gradients, self.max_norm, 2, self.sharding_groups, *further)
            _copy_options(self, self.base_optimizer)
            self.base_optimizer.step(**options)
            self.base_optimizer.zero_grad()
            _copy_options(self.base_optimizer, self)
            for whole, own in used:
                whole.copy_(self._slicer.gather(own.to(whole.dtype), whole.shape))
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Of this replica's slices, so every replica saves its own."""
        state = super().state_dict()
        if self.save_master_weights:
            state["sharded_master_weights"] = dict(enumerate(own.detach() for _, own in self._pairs()))
        return state | {"base_state": self.base_optimizer.state_dict()["state"]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the model first: the slices are taken from it anew, unless master weights were saved."""
        super().load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        self.init_zero()
        base = self.base_optimizer
        base.load_state_dict(base.state_dict() | {"state": state_dict["base_state"]})
        slices = [own for _, own in self._pairs()]
        for number, saved in state_dict.get("sharded_master_weights", {}).items():
            slices[number].detach().copy_(saved)


def _copy_options(source: Optimizer, target: Optimizer) -> None:
    for old, new in zip(source.param_groups, target.param_groups, strict=True):
        new.update({key: value for key, value in old.items() if key != "params"})
