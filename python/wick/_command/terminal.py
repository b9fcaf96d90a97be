"""What the command prints."""

import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


def as_text(text: str) -> str:
    """Names come from files that anyone may have written, so none may steer the terminal or start a line."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def show(line: str) -> None:
    print(as_text(line), flush=True)


def stream(text: str) -> None:
    """Of a model's writing, in which only lines and tabs may steer a terminal."""
    if sys.stdout.isatty():
        text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: as_text(control[0]), text)
    print(text, end="", flush=True)


def note(line: str) -> None:
    print(as_text(line), file=sys.stderr, flush=True)


def first_paragraph(error: Exception) -> str:
    paragraph = str(error).strip().partition("\n\n")[0].removeprefix("wick: ")
    return " ".join(line.strip() for line in paragraph.split("\n")) or type(error).__name__


def bytes_text(count: float) -> str:
    scale, unit = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / scale:.1f} {unit}"


@contextmanager
def progress(step: str) -> Iterator[None]:
    """Names a step that takes over a second. On a terminal, it counts the seconds too."""
    start, done = time.monotonic(), threading.Event()

    def count() -> None:
        while not done.wait(1):
            if not sys.stderr.isatty():
                return note(f"{step} ...")
            print(
                f"{as_text(step)} ... {time.monotonic() - start:.0f} s", end="\r", file=sys.stderr, flush=True
            )
        if sys.stderr.isatty() and time.monotonic() - start >= 1:
            print(file=sys.stderr)
        return None

    counter = threading.Thread(target=count)
    counter.start()
    try:
        yield
    finally:
        done.set()
        counter.join()
