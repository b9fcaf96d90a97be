"""`torch.autocast` on the device, which casts the same ops in the same way as on the CPU."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.library import Library, fallthrough_kernel

from wick._device.identity import is_device
from wick._ops.probes import leaves, map_tree
from wick._ops.registry import aten
from wick._patches import Patch
from wick._torch_private import aten_ops_with_kernel, hide_from_dynamo

# Every other op that the CPU autocasts runs in float32.
_LOWER_PRECISION = frozenset(
    """
    _addmm_activation _convolution _native_multi_head_attention addbmm addmm baddbmm bmm conv1d conv2d conv3d
    conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d linalg_vecdot linear matmul mkldnn_rnn_layer
    mm prelu scaled_dot_product_attention
    """.split()  # noqa: SIM905
)
_WIDEST = frozenset({"cat", "index_copy", "stack"})


def install(library: Library, everything: Library, device_type: str) -> None:
    _default_to_bfloat16(device_type)
    everything.fallback(fallthrough_kernel, "AutocastPrivateUse1")
    for name in aten_ops_with_kernel("AutocastCPU"):
        library.impl(name, _casting(name, device_type), "AutocastPrivateUse1")


def _default_to_bfloat16(device_type: str) -> None:
    """PyTorch keeps the dtype for each thread, and starts a custom device's at float16."""
    this_thread = threading.local()

    def set_once() -> None:
        if not hasattr(this_thread, "is_set"):
            torch.set_autocast_dtype(device_type, torch.bfloat16)
            this_thread.is_set = True

    def after_setting(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            set_once()
            return original(*args, **kwargs)

        hide_from_dynamo(method, callees_too=False)
        return method

    set_once()
    Patch.AUTOCAST.wrap(threading.Thread, "_bootstrap_inner", after_setting)
    Patch.AUTOCAST.wrap(torch.autocast, "__init__", after_setting)  # for threads that are already running


def _is_eligible(leaf: object) -> bool:
    return (
        isinstance(leaf, torch.Tensor)
        and leaf.is_floating_point()
        and leaf.dtype != torch.float64
        and is_device(leaf.device)
    )


def _dtype_for(name: str, arguments: Sequence[Any], lower: torch.dtype) -> torch.dtype:
    if name in _WIDEST:
        is_narrow = all(leaf.dtype == lower for leaf in leaves(arguments) if _is_eligible(leaf))
        return lower if is_narrow else torch.float32
    return lower if name in _LOWER_PRECISION else torch.float32


def _casting(name: str, device_type: str) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = _dtype_for(name.partition(".")[0], args, torch.get_autocast_dtype(device_type))

        def cast(leaf: Any) -> Any:
            return leaf.to(dtype) if _is_eligible(leaf) else leaf

        try:
            torch.set_autocast_enabled(device_type, False)
            return aten(name)(
                *map_tree(cast, args), **{key: map_tree(cast, value) for key, value in kwargs.items()}
            )
        finally:
            torch.set_autocast_enabled(device_type, True)

    hide_from_dynamo(kernel, callees_too=True)
    return kernel
