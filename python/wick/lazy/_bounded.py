"""Symbolic-shape mode, in which `nonzero` runs nothing, and reports the most rows that it could have.

Only the Python functions are replaced. PyTorch's own calls of the op, as for a mask, need its true size.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from wick._device.identity import is_device
from wick._ops.probes import leaves
from wick._patches import Patch

_exact = torch.nonzero
_exact_method = torch.Tensor.nonzero

_METADATA: frozenset[Callable[..., Any]] = frozenset(
    {
        *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.numel),
        *(
            getattr(torch.Tensor, name).__get__
            for name in ("shape", "ndim", "dtype", "device", "requires_grad")
        ),
    }
)


class _Bounded(torch.Tensor):
    """Any use but a look at its metadata turns it into a plain tensor of its true size."""

    _source: torch.Tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _METADATA:
            return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        for leaf in leaves([*args, *kwargs.values()]):
            if isinstance(leaf, _Bounded):
                leaf._resolve()
        return function(*args, **kwargs)

    def _resolve(self) -> None:
        exact = _exact(self._source)
        del self._source
        self.__class__ = torch.Tensor  # type: ignore[assignment]
        self.data = exact


def _nonzero(input: torch.Tensor, **options: Any) -> Any:
    is_plain = type(input) in (torch.Tensor, torch.nn.Parameter) and options in ({}, {"as_tuple": False})
    if not (is_plain and is_device(input.device)):
        return _exact(input, **options)
    bounded = input.new_empty((input.numel(), input.dim()), dtype=torch.int64).as_subclass(_Bounded)
    bounded._source = input.detach().clone()  # shares the value, and keeps it from later writes
    return bounded


def is_enabled() -> bool:
    return torch.nonzero is _nonzero


def set_enabled(enabled: bool) -> None:
    if enabled != is_enabled():
        Patch.NONZERO.set(torch, "nonzero", _nonzero if enabled else _exact)
        Patch.NONZERO.set(torch.Tensor, "nonzero", _nonzero if enabled else _exact_method)
