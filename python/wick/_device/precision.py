"""Reduced precision for a module on the device."""

from collections.abc import Iterable
from typing import Any

import torch

from wick import _calibration, _native, _precision
from wick._device.identity import is_device


def set_precision(
    module: torch.nn.Module,
    precision: str = "f32",
    *,
    weights: str | None = None,
    samples: Iterable[Any] | _calibration.Calibration | None = None,
    keep_originals: bool = True,
) -> None:
    """Lets the products with this module's parameters lose accuracy, as the options of the same names do
    under `torch.compile`. The module must be on the device. Each call replaces the last.

    `samples` are arguments for some calls of the module, which guide the rounding of its weights and tell
    which layers int8 would hurt. Without `keep_originals`, a weight keeps only its quantized values once it
    has been used. Where most weights are frozen, `weights` leaves those that train as they are.
    """
    rounded, quantized = _precision.parse("precision", precision), _precision.parse("weights", weights)
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"wick: set_precision takes a torch.nn.Module, not a {type(module).__name__}")
    parameters = dict(module.named_parameters())
    for name, parameter in parameters.items():
        if not is_device(parameter.device):
            raise ValueError(
                f"wick: set_precision needs a module on the device, but {name} is on {parameter.device}"
            )
    if not (quantized or rounded == _precision.Precision.W8A8) and (
        samples is not None or not keep_originals
    ):
        raise ValueError(
            "wick: samples and keep_originals=False need weights='int8' or 'int4', or precision='int8'"
        )
    calibration = _calibration.Calibration()
    if samples is not None:
        set_precision(module)  # The samples' exact results are what the others are judged by.
        calibration = _calibration.of(module, samples, judges=rounded == _precision.Precision.W8A8)
    if samples is not None or not keep_originals:  # They go with the weights' present contents.
        _native.device_sync()
    convolutions = (torch.nn.Conv1d, torch.nn.ConvTranspose1d)
    filters = {id(each.weight) for each in module.modules() if isinstance(each, convolutions)}
    trained = [each for each in parameters.values() if each.requires_grad]
    has_adapters = 2 * sum(map(torch.numel, trained)) < sum(map(torch.numel, parameters.values()))
    unquantized = filters | {id(each) for each in trained if has_adapters}
    for parameter in parameters.values():
        is_matrix = parameter.dim() in (2, 3) and id(parameter) not in unquantized
        if parameter.dim() > 1 and parameter.numel():
            own = (is_matrix and quantized) or rounded
            if own == _precision.Precision.W8A8 and calibration.keeps_float(parameter, quantized):
                own = _precision.Precision.FULL
            _native.device_set_precision(
                parameter.data_ptr(), own, not keep_originals, calibration.importance_bytes(parameter)
            )
