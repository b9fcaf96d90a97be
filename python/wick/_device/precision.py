"""Reduced precision for a module on the device."""

import torch

from wick import _native, _precision
from wick._device.identity import is_device


def set_precision(module: torch.nn.Module, precision: str = "f32", *, weights: str | None = None) -> None:
    """Lets the products with this module's parameters lose accuracy, as the options of the same names do
    under `torch.compile`. The module must be on the device. Each call replaces the last."""
    rounded, quantized = _precision.parse("precision", precision), _precision.parse("weights", weights)
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"wick: set_precision takes a torch.nn.Module, not a {type(module).__name__}")
    parameters = dict(module.named_parameters())
    for name, parameter in parameters.items():
        if not is_device(parameter.device):
            raise ValueError(
                f"wick: set_precision needs a module on the device, but {name} is on {parameter.device}"
            )
    convolutions = (torch.nn.Conv1d, torch.nn.ConvTranspose1d)
    filters = {id(each.weight) for each in module.modules() if isinstance(each, convolutions)}
    for parameter in parameters.values():
        is_matrix = parameter.dim() in (2, 3) and id(parameter) not in filters
        if parameter.dim() > 1 and parameter.numel():
            _native.device_set_precision(
                parameter.data_ptr(), (is_matrix and quantized) or rounded, False, b""
            )
