"""The Python code that a body runs. It can reach only the attributes and globals that this code names."""

import dis
import functools
import os
import re
import sys
from types import CodeType, FrameType
from typing import Any

import torch

from wick._reports import sources
from wick._reports.sources import Source

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_GLOBAL_OPCODES = {dis.opmap[name] for name in ("LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")}
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
# Code with one of these may reach any attribute of its own objects.
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple", "deepcopy"})


@functools.cache
def is_library(file: str) -> bool:
    """PyTorch, NumPy, Wick or Python's own. Their functions and classes are taken to stay as they are."""
    return not sources.lines([(file, 0)]) or f"{os.sep}numpy{os.sep}" in file


@functools.cache
def is_library_module(name: str | None) -> bool:
    if (name or "builtins").partition(".")[0] in ("torch", "numpy", "wick", "builtins"):
        return True
    module = sys.modules.get(name or "")
    file = getattr(module, "__file__", None)
    return is_library(file) if file else name in sys.builtin_module_names


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_OURS)


@functools.cache
def _is_installed(file: str) -> bool:
    return sources.own([Source(file), Source()]).file != file


def line_of(frame: FrameType | None) -> Source:
    """As `sources.own`, at the cost of only the frames up to the answer."""
    found = Source()
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(_OURS) and frame.f_code.co_name == "_observe":
            break
        if not is_library(file):
            if not _is_installed(file):
                return Source(file, frame.f_lineno)
            found = found if found.file else Source(file, frame.f_lineno)
        frame = frame.f_back
    return found


def _global_names(code: CodeType) -> list[str]:
    """`dis` would take longer than all the rest of a trace."""
    names, extension = [], 0
    for opcode, argument in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if opcode == _LOAD_GLOBAL:
            names.append(code.co_names[(extension | argument) >> 1])
        elif opcode in _GLOBAL_OPCODES:
            names.append(code.co_names[extension | argument])
        extension = (extension | argument) << 8 if opcode == dis.EXTENDED_ARG else 0
    return names


class Codes:
    """All that one function has been seen to run."""

    def __init__(self) -> None:
        self.seen: dict[int, CodeType] = {}  # by id, as equal code may have other globals
        self.names: set[str] = set()
        self.globals: dict[int, tuple[dict[str, Any], dict[str, None]]] = {}  # with the names in use
        self.is_reflective = False

    def add(self, code: CodeType, namespace: dict[str, Any]) -> bool:
        """Says whether the code may reach more than what was known."""
        self.seen[id(code)] = code
        file = code.co_filename
        if is_ours(code) or file.startswith("<frozen importlib"):
            return False
        self.names.update(code.co_names)
        for constant in code.co_consts:
            parts = constant if type(constant) in (tuple, frozenset) else (constant,)
            self.names.update(part for part in parts if type(part) is str and part.isidentifier())
        self.is_reflective |= not is_library(file) and not _REFLECTION.isdisjoint(code.co_names)
        if not is_library(file) or (file.startswith(_TORCH) and "_dynamo" not in file):
            _, names = self.globals.setdefault(id(namespace), (namespace, {}))
            names.update(dict.fromkeys(_global_names(code)))
        return True

    def line_naming(self, path: str) -> Source | None:
        """A line of the user's that has one of the names in a path such as "self.losses[3]", the last if it can."""
        own = [code for code in self.seen.values() if not is_library(code.co_filename)]
        for name in reversed(re.findall(r"[^\W\d]\w*", path)):
            for code in own:
                if name not in (*code.co_names, *code.co_freevars, *code.co_varnames):
                    continue
                for step in dis.get_instructions(code):
                    if step.argval == name and step.positions and step.positions.lineno:
                        return Source(code.co_filename, step.positions.lineno)
        return None
