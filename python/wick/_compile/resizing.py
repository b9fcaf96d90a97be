"""Keeps `interpolate` whole while a graph is traced.

PyTorch's tracer would replace it with a gather for each corner, whatever the backend asks for. That is many
times slower than Wick's rule, and rounds positions otherwise than eager does.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from wick import _torch_private as private

_NAMES = [
    *(f"{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"upsample_{name}" for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
]


def _calling(op: private.OpOverload) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def replace(decomposition: Callable[..., Any]) -> Callable[..., Any]:
        def kernel(x: torch.Tensor, size: list[int] | None, *options: Any) -> Any:
            *flags, scales = options
            if (size is None) == (scales is None):
                return decomposition(x, size, *options)  # for its error
            # Some shape functions fail on an empty tensor.
            if any(isinstance(each, int) and each == 0 for each in x.shape):
                return decomposition(x, size, *options)
            sizes = size or private.resized_sizes(x, scales)
            # The gradients' shape functions would fix a variable size to its present value.
            if x.requires_grad and not all(isinstance(each, int) for each in (*x.shape, *sizes)):
                return decomposition(x, size, *options)
            return op(x, sizes, *flags, *(scales or ()))

        return kernel

    return replace


@contextmanager
def kept_whole() -> Iterator[None]:
    with ExitStack() as stack:
        for name in _NAMES:
            packet = getattr(torch.ops.aten, name)
            stack.enter_context(private.tracing_kernels_replaced(packet.default, None))
            stack.enter_context(private.tracing_kernels_replaced(packet.vec, _calling(packet.default)))
        yield
