"""Runs a Markdown page's samples in order, in the current folder. Usage: samples.py PAGE [MARK...]

Python blocks share one namespace. A block that follows a line such as `<!-- downloads -->` runs only if
that mark is given, and a shell block only if it has a mark.
"""

import re
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

_BLOCK = re.compile(r"^(?:<!-- (\w+) -->\n+)?```(python|sh)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def marks_of(page: Path) -> set[str]:
    """With "" for Python blocks that have none."""
    blocks = _BLOCK.findall(page.read_text("utf-8"))
    return {mark for mark, language, _ in blocks if mark or language == "python"}


def run(page: Path, marks: Collection[str] = ()) -> int:
    """Returns the number of blocks that ran."""
    text, count = page.read_text("utf-8"), 0
    namespace = {"__name__": "__main__"}
    for block in _BLOCK.finditer(text):
        mark, language, code = block.groups()
        if not (mark in marks if mark else language == "python"):
            continue
        if language == "sh":
            subprocess.run(["bash", "-euc", code], check=True, stdin=subprocess.DEVNULL)
        else:
            lines_before = "\n" * text.count("\n", 0, block.start(3))
            exec(compile(lines_before + code, page, "exec"), namespace)
        count += 1
    return count


if __name__ == "__main__":
    run(Path(sys.argv[1]), sys.argv[2:])
