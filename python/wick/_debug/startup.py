"""What each front end sets up when it is first used: Ctrl-C, and the tools that the environment asks for."""

import atexit
import functools
import os
import threading
from contextlib import ExitStack

from wick import _native
from wick import _torch_private as private
from wick._patches import Patch

_for_good = ExitStack()


def checks() -> bool:
    value = os.environ.get("WICK_CHECK", "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"wick: WICK_CHECK is {value!r}; the values are 0 and 1")
    return value == "1"


@functools.cache
def start() -> None:
    Patch.SIGINT.call(_native.heed_interrupts, threading.main_thread().ident or 0)
    checks_ops, explains = checks(), _native.debugs("1")
    private.follow_profiler(_native.show_steps)
    if not (checks_ops or explains):
        return
    from wick._debug import check, device, explanation

    if checks_ops:
        _for_good.enter_context(device.watching_ops(check.device_call))
    if explains:
        printer = explanation.Printer()
        _for_good.enter_context(device.listening(printer))
        atexit.register(printer.summarise)
