"""The errors that a program can meet while it runs. src/function/faults.c keeps their texts."""

import builtins
import functools
from typing import Any

import torch

from wick import _native
from wick._ops.symbols import Increased, is_symbolic, smaller, word_of

_number_of = functools.cache(_native.fault_tag)


def fault_tag(kind: type[Exception], message: str, is_real: bool, size: int) -> Any:
    """The tag for a `require` node. Equal errors share one, so that equal graphs share a program."""
    number = _number_of(kind.__name__, message, is_real)
    amount = _native.FAULT_TEXTS * smaller(size, 2**63 // _native.FAULT_TEXTS - 1)
    return Increased(number, amount) if is_symbolic([amount]) else number + amount


def describe_fault(tag: int, value: float) -> Exception:
    """What eager PyTorch would have raised where the `require` with this tag failed on that element."""
    kind, message = _native.describe_fault(tag, word_of(value))
    error: Exception = (torch.linalg.LinAlgError if kind == "_LinAlgError" else getattr(builtins, kind))(
        message
    )
    return error
