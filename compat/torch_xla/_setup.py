"""What importing `torch_xla` does to the process."""

import contextlib
import functools
import importlib.metadata
import sys
from collections.abc import Callable
from typing import Any

import torch

from torch_xla import _missing
from wick import _device
from wick import _torch_private as private
from wick._device import identity, instrumentation
from wick._patches import Patch


class DeviceTakenError(ImportError, RuntimeError):
    """An ImportError too, so that libraries which merely look for `torch_xla` go on without it."""


def prepare() -> None:
    _refuse_the_original()
    try:
        _device.register("xla")
    except RuntimeError as error:
        raise DeviceTakenError(f"cannot import torch_xla: {error}") from None
    _missing.install(sys.modules["torch_xla"])

    from torch_xla import _analysis, _random, runtime  # through the finder that was just installed
    from torch_xla.utils.utils import check_env_flag

    identity.count_indices_with(runtime.addressable_device_count)
    instrumentation.start("xla")
    instrumentation.set_eager(check_env_flag("XLA_USE_EAGER_DEBUG_MODE"))
    _analysis.start()
    _random.take_over_seeding()
    private.specialize_shapes_and_floats()
    Patch.IS_XLA.set(torch.Tensor, "is_xla", property(lambda tensor: tensor.device.type == "xla"))
    Patch.XLA_KERNELS.wrap(torch.library.Library, "impl", _with_the_devices_keys)


def _with_the_devices_keys(impl: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(impl)
    def register(
        library: torch.library.Library, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any
    ) -> None:
        key = (dispatch_key or library.dispatch_key).replace("XLA", "PrivateUse1")
        impl(library, op_name, fn, key, **options)

    return register


def _refuse_the_original() -> None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        version = importlib.metadata.version("torch_xla")
        raise ImportError(
            f"PyTorch/XLA {version} and Wick's torch_xla layer are both installed, and both own the package "
            "torch_xla. Run `pip uninstall torch-xla torch-wick-xla`, then install the one that you want."
        )
