"""What each front end sets up when it is first used: Ctrl-C, and the tools that the environment asks for."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from wick import _native
from wick import _torch_private as private
from wick._patches import Patch


class Tools(NamedTuple):
    start: Callable[[], None]
    checked: Callable[..., Any]  # calls a segment's program, and compares it with eager


tools = Tools(lambda: None, lambda *_: None)  # until `import wick` has loaded `_debug`, which sets them


def checks() -> bool:
    value = os.environ.get("WICK_CHECK", "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"wick: WICK_CHECK is {value!r}; the values are 0 and 1")
    return value == "1"


@functools.cache
def start() -> None:
    Patch.SIGINT.call(_native.heed_interrupts, threading.main_thread().ident or 0)
    private.follow_profiler(_native.show_steps)
    tools.start()
