"""`device="wick"` for safetensors, whose reader has a closed list of devices."""

from types import ModuleType
from typing import Any

import torch

import wick
from wick._patches import Patch


class _OnDevice:
    """An open file, or a slice of one of its tensors, that reads on the CPU and moves the result."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __enter__(self) -> "_OnDevice":
        self._source.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._source.__exit__(*error)

    def __getitem__(self, index: object) -> torch.Tensor:
        return torch.Tensor.to(self._source[index], wick.device())

    def get_tensor(self, name: str) -> torch.Tensor:
        return torch.Tensor.to(self._source.get_tensor(name), wick.device())

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._source.offset_keys()}

    def get_slice(self, name: str) -> "_OnDevice":
        return _OnDevice(self._source.get_slice(name))


def _with_device(reader: Any) -> type:
    class Reader(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, (reader, _OnDevice))

        def __call__(cls, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
            if str(device) in ("wick", "wick:0"):
                return _OnDevice(reader(filename, framework, "cpu", **options))
            return reader(filename, framework, device, **options)

    return Reader("safe_open", (), {"__doc__": reader.__doc__})


def install() -> None:
    def extend(module: ModuleType) -> None:
        Patch.SAFETENSORS.wrap(module, "safe_open", _with_device)

    for name in ("safetensors", "safetensors.torch"):
        Patch.SAFETENSORS.on_import(name, extend)
