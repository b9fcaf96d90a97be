"""Eager mode: outside `torch_xla.compile`, each op runs when it is called, as a program of its own."""

import contextlib
from collections.abc import Iterator

from wick._device import instrumentation


def eager_mode(enable: bool) -> None:
    instrumentation.set_eager(enable)


def is_eager_mode() -> bool:
    return instrumentation.is_eager()


@contextlib.contextmanager
def eager_mode_context(enable: bool) -> Iterator[bool]:
    before = is_eager_mode()
    eager_mode(enable)
    try:
        yield before
    finally:
        eager_mode(before)
