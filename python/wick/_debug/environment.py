"""The tools that WICK_CHECK and WICK_DEBUG switch on for a script that is left unchanged."""

import atexit
from contextlib import ExitStack

from wick import _native
from wick._debug import device, explanation
from wick._reports import startup

_for_good = ExitStack()


def start() -> None:
    if startup.checks():
        from wick._debug import check  # which loads the torch.compile backend

        _for_good.enter_context(device.watching_ops(check.device_call))
    if _native.debugs("1"):
        printer = explanation.Printer()
        _for_good.enter_context(device.listening(printer))
        atexit.register(printer.summarise)
