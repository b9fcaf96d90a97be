"""torchao's products of bytes on the device.

On any device but the CPU, torchao prints the first operand to learn whether it is being traced, which is a
barrier. It then asks for a product of int32s. The integers of `_int_mm` are the same.
"""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from wick._device.identity import is_device
from wick._patches import Patch

_Product = Callable[[Tensor, Tensor], Tensor]


def _of_bytes(product: _Product) -> _Product:
    def safe_int_mm(input: Tensor, mat2: Tensor) -> Tensor:
        are_bytes = input.dtype == mat2.dtype == torch.int8 and is_device(input.device)
        return torch.ops.aten._int_mm(input, mat2) if are_bytes else product(input, mat2)

    return safe_int_mm


def install() -> None:
    def extend(module: ModuleType) -> None:
        if hasattr(module, "safe_int_mm"):
            Patch.TORCHAO.wrap(module, "safe_int_mm", _of_bytes)

    Patch.TORCHAO.on_import("torchao.kernel.intmm", extend)
