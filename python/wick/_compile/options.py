"""What `torch.compile`'s `mode` and `options` may say."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from wick import _precision
from wick._calibration import Calibration
from wick._precision import Precision

# Inductor's names. Wick does no autotuning, and the last one switches CUDA graphs off.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class Options:
    freeze: bool = False
    fused_random: bool = False
    precision: Precision = Precision.FULL
    weights: Precision = Precision.FULL
    samples: Calibration | None = None
    cuda_graphs: bool = True

    @property
    def quantizes(self) -> bool:
        return bool(self.weights) or self.precision == Precision.W8A8


def parse(mode: str | None, options: Mapping[str, object] | None) -> Options:
    if mode is not None and mode not in _MODES:
        raise ValueError(f"wick: unknown mode {mode!r}; the modes are {', '.join(_MODES)}")
    types = {field.name: field.type for field in fields(Options)}
    chosen: dict[str, Any] = {"cuda_graphs": mode != _MODES[-1]}
    for name, value in (options or {}).items():
        if name not in types:
            raise ValueError(f"wick: unknown option {name!r}; the options are {', '.join(types)}")
        if types[name] is bool and not isinstance(value, bool):
            raise TypeError(f"wick: the option {name!r} must be True or False, not {value!r}")
        if name == "samples" and not isinstance(value, Calibration | None):
            raise TypeError("wick: the option 'samples' takes the result of wick.calibrate(model, samples)")
        chosen[name] = _precision.parse(name, value) if types[name] is Precision else value
    if chosen.get("samples") and not Options(**chosen).quantizes:
        raise ValueError("wick: samples need the option 'weights' or precision='int8'")
    if Options(**chosen).quantizes and not chosen.setdefault("freeze", True):
        raise ValueError("wick: weights are quantized once, so int8 and int4 cannot go with freeze=False")
    return Options(**chosen)
