"""The errors that a program can meet while it runs. A `require` node's tag is an index into this table."""

import threading

_faults: list[tuple[type[Exception], str]] = []
_tags: dict[tuple[type[Exception], str], int] = {}
_lock = threading.Lock()


def fault_tag(kind: type[Exception], message: str) -> int:
    """The tag of an error whose message has `{}` where the offending value goes.

    Equal errors share a tag, so that equal graphs share a program.
    """
    fault = (kind, message)
    with _lock:
        if fault not in _tags:
            _tags[fault] = len(_faults)
            _faults.append(fault)
        return _tags[fault]


def describe_fault(tag: int, value: float) -> Exception:
    """What eager PyTorch would have raised where the `require` with this tag failed on `value`."""
    if not 0 <= tag < len(_faults):
        return RuntimeError(f"a compiled program met the invalid value {value}")
    kind, message = _faults[tag]
    return kind(message.format(value))
