"""The precision of matrix products. Wick's are always float32's, which meets the highest of these levels."""

_LEVELS = ("default", "high", "highest")
_level = "default"


def set_mat_mul_precision(precision: str) -> None:
    global _level
    if precision not in _LEVELS:
        raise ValueError(f"unknown precision {precision!r}; there are {', '.join(_LEVELS)}")
    _level = precision


def get_mat_mul_precision() -> str:
    return _level
