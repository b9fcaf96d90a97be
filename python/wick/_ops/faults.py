"""The errors that a program can meet while it runs. src/function/faults.c keeps their texts."""

import builtins
import functools

from wick import _native
from wick._ops.symbols import smaller, word_of

_tag_of = functools.cache(_native.fault_tag)


def fault_tag(kind: type[Exception], message: str, is_real: bool, size: int) -> int:
    """The tag for a `require` node. Equal errors share one, so that equal graphs share a program."""
    tag: int = _tag_of(kind.__name__, message, is_real)
    return tag + int(_native.FAULT_TEXTS) * smaller(size, (2**63 - 1) // _native.FAULT_TEXTS - 1)  # type: ignore[no-any-return]


def describe_fault(tag: int, value: float) -> Exception:
    """What eager PyTorch would have raised where the `require` with this tag failed on that element."""
    kind, message = _native.describe_fault(tag, word_of(value))
    error: Exception = getattr(builtins, kind)(message)
    return error
