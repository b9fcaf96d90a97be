"""What each front end sets up when it is first used: Ctrl-C, and the tools that the environment asks for."""

import functools
import importlib
import os
import threading
from typing import Any

from wick import _native
from wick import _torch_private as private
from wick._patches import Patch


def tool(name: str) -> Any:
    """A plug-in, loaded only where the environment asks for it: the front ends work without it."""
    return importlib.import_module(f"wick._debug.{name}")


def is_on(setting: str) -> bool:
    value = os.environ.get(setting, "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"wick: {setting} is {value!r}; the values are 0 and 1")
    return value == "1"


def checks() -> bool:
    return is_on("WICK_CHECK")


@functools.cache
def start() -> None:
    Patch.SIGINT.call(_native.heed_interrupts, threading.main_thread().ident or 0)
    private.follow_profiler(_native.show_steps)
    if checks() or _native.debugs("1"):
        tool("environment").start()
