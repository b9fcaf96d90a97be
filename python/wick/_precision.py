"""The words that ask for reduced precision, on both front ends.

With `precision="int8"`, a weight's scale keeps AVX2's 16-bit sums from saturating on any input, and a row of
a matrix keeps up to eight outliers apart, so that they cost its other values no digits. Activations are
floats between layers. Small layers stay in float because they gain little, and those that choose among a few
things bear errors worst. `_calibration` has what samples add.
"""

from enum import IntEnum


class Precision(IntEnum):
    """As `wk_precision`."""

    FULL = 0
    BF16 = 1
    INT8 = 2
    INT4 = 3
    W8A8 = 4


_CHOICES: dict[str, dict[str | None, Precision]] = {
    "precision": {"f32": Precision.FULL, "bf16": Precision.BF16, "int8": Precision.W8A8},
    "weights": {None: Precision.FULL, "int8": Precision.INT8, "int4": Precision.INT4},
}


def words(name: str) -> list[str]:
    return [*filter(None, _CHOICES[name])]


def parse(name: str, value: object) -> Precision:
    """`name` is "precision" or "weights"."""
    choices = _CHOICES[name]
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"wick: {name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return choices[value]
