"""Letting `from_pretrained(device_map=...)` take the device.

Transformers looks for hub kernels that suit a loaded model, and their library raises on a device type that
it doesn't list. Once it accepts this one, it finds no kernel for it, and the model keeps its own layers.
"""

from types import ModuleType

from wick._patches import Patch

_CHECK = "_validate_device_type"


def install(device_type: str) -> None:
    def extend(module: ModuleType) -> None:
        if check := getattr(module, _CHECK, None):
            Patch.HUB_KERNELS.set(module, _CHECK, lambda name: None if name == device_type else check(name))

    Patch.HUB_KERNELS.on_import("kernels._internals.layer.kernelize", extend)
