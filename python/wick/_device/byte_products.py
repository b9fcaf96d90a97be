"""torchao's products of bytes and of nibbles on the device.

On any device but the CPU, torchao prints the first operand to learn whether it is being traced, which is a
barrier. It then asks for a product of int32s. The integers of `_int_mm` are the same.

`Int4OpaqueTensor` refuses every device but the CPU, although this one has the op that it calls.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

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


def _of_nibbles(own: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def linear(function: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
        x, weight, bias = args[0], args[1], args[2] if args[2:] else (kwargs or {}).get("bias")
        if not is_device(x.device) or getattr(weight, "act_mapping_type", None):
            return own(function, types, args, kwargs)
        if weight.act_pre_scale is not None:
            x = x * weight.act_pre_scale
        rows, columns = x.reshape(-1, x.shape[-1]).contiguous(), weight.shape[0]
        y: Tensor = torch.ops.aten._weight_int4pack_mm_for_cpu(
            rows, weight.qdata, weight.block_size[1], weight.scale_and_zero
        )
        y = y[:, :columns].reshape(*x.shape[:-1], columns)
        return y if bias is None else y.add_(bias)

    return linear


def _extend_opaque_tensor(module: ModuleType) -> None:
    opaque, function = module.Int4OpaqueTensor, torch.nn.functional.linear
    if own := getattr(opaque, "_TORCH_FN_TABLE", {}).get(opaque, {}).get(function):
        Patch.TORCHAO.call(opaque.implements_torch_function(function), _of_nibbles(own))


def install() -> None:
    def extend(module: ModuleType) -> None:
        if hasattr(module, "safe_int_mm"):
            Patch.TORCHAO.wrap(module, "safe_int_mm", _of_bytes)

    Patch.TORCHAO.on_import("torchao.kernel.intmm", extend)
    Patch.TORCHAO.on_import("torchao.prototype.quantization.int4.int4_opaque_tensor", _extend_opaque_tensor)
