"""Letting `from_pretrained(device_map=...)` take the device.

Transformers looks for hub kernels that suit a loaded model, and their library raises on a device type that
it doesn't list. Once it accepts this one, it finds no kernel for it, and the model keeps its own layers.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_MODULE = "kernels._internals.layer.kernelize"
_CHECK = "_validate_device_type"


def install(device_type: str) -> None:
    def extend(module: ModuleType) -> None:
        if check := getattr(module, _CHECK, None):
            setattr(module, _CHECK, lambda name: None if name == device_type else check(name))

    class Loader(SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            super().exec_module(module)
            extend(module)

    class Finder:
        def find_spec(
            self, name: str, path: Sequence[str] | None, target: object = None
        ) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path) if name == _MODULE else None
            if spec is not None and isinstance(spec.loader, SourceFileLoader):
                spec.loader = Loader(name, spec.loader.path)
            return spec

    if _MODULE in sys.modules:
        extend(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, Finder())
