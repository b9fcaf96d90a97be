"""The composite ops that Wick takes apart in its own way, on both front ends and in an export.

Each function takes PyTorch's way as its first argument, and leaves to that what it does not serve.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wick._ops import ctc, recurrent_layers
from wick._ops.registry import aten
from wick._ops.rules.products.linalg import is_small
from wick._torch_private import is_plain_or_traced, is_transforming


def _checking(name: str, otherwise: Callable[..., Any], a: Tensor, *rest: Tensor, **options: Any) -> Any:
    """PyTorch checks for a singular matrix in a second op, which reads values and gives no result."""
    if is_transforming() or not (is_small(a) and all(map(is_plain_or_traced, (a, *rest)))):
        return otherwise(a, *rest, **options)
    *results, _ = aten(f"{name}_ex")(a, *rest, **options, check_errors=True)
    return results[0] if len(results) == 1 else tuple(results)


COMPOSITES: dict[str, Callable[..., Any]] = {
    **recurrent_layers.COMPOSITES,
    **ctc.COMPOSITES,
    **{
        name: partial(_checking, name)
        for name in ("linalg_cholesky", "linalg_inv", "linalg_solve", "linalg_lu_factor")
    },
}
# Wick's own ops, which these come apart into.
OPS = (*recurrent_layers.OPS, *ctc.OPS)
library = torch.library.Library("wick", "FRAGMENT")
