"""Runs `torch._lazy` programs on Wick: `python -m wick.lazy script.py`, or call `install()` first."""

from wick import _device

__all__ = ["install"]


def install() -> None:
    """Registers Wick's device as "lazy", and puts it behind `torch._lazy`. A second call does nothing.

    Call it before the program makes its first `torch.device("lazy")`.
    """
    _device.register("lazy")
    from wick.lazy import _bindings

    _bindings.install()
