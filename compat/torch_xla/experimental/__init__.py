"""Eager mode, and the modules that PyTorch/XLA keeps here."""

from torch_xla._steps import compile
from torch_xla.experimental.eager import eager_mode, eager_mode_context, is_eager_mode

__all__ = ["compile", "eager_mode", "eager_mode_context", "is_eager_mode"]
