"""python -m wick.lazy (SCRIPT | -m MODULE | -c COMMAND) [ARGUMENT...]

Runs Python code as `python` would, with Wick behind torch._lazy."""

import os
import runpy
import sys
import types

from wick.lazy import install


def main(arguments: list[str]) -> int:
    first = arguments[0] if arguments else ""
    if first in ("-h", "--help"):
        print(f"usage: {__doc__}")
        return 0
    is_option = first.startswith("-")
    if not first or (is_option and (first not in ("-m", "-c") or len(arguments) < 2)):
        print(f"usage: {__doc__}", file=sys.stderr)
        return 2
    if not is_option and not os.path.exists(first):
        print(f"wick.lazy: can't open {first!r}: no such file or directory", file=sys.stderr)
        return 2

    install()
    if first == "-m":
        sys.argv[:] = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv[:] = ["-c", *arguments[2:]]
        _run_command(arguments[1])
    else:
        sys.argv[:] = arguments
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(first))
        runpy.run_path(os.path.abspath(first), run_name="__main__")
    return 0


def _run_command(source: str) -> None:
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    exec(compile(source, "<string>", "exec"), vars(module))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
