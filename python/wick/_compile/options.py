"""What `torch.compile`'s `mode` and `options` may say."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

# Inductor's names. They choose among CUDA graphs and autotuning, which Wick has no use for.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class Options:
    freeze: bool = False
    fused_random: bool = False


def parse(mode: str | None, options: Mapping[str, object] | None) -> Options:
    if mode is not None and mode not in _MODES:
        raise ValueError(f"wick: unknown mode {mode!r}; the modes are {', '.join(_MODES)}")
    names = [field.name for field in fields(Options)]
    flags = {}
    for name, value in (options or {}).items():
        if name not in names:
            raise ValueError(f"wick: unknown option {name!r}; the options are {', '.join(names)}")
        if not isinstance(value, bool):
            raise TypeError(f"wick: the option {name!r} must be True or False, not {value!r}")
        flags[name] = value
    return Options(**flags)
