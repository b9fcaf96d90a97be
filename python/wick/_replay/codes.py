"""The Python code that a body runs. It can reach only the attributes and globals that this code names."""

import dis
import functools
import os
import re
import sys
from types import CodeType, FrameType
from typing import Any

import torch

from wick._device import sparse
from wick._reports import sources
from wick._reports.sources import Source

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
# Wick's code that takes the place of PyTorch's, and is traced as that would be.
_AS_TORCHS = sparse.adam_on_rows.__code__
_GLOBAL_OPCODES = {dis.opmap[name] for name in ("LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")}
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
_NAMING_OPCODES = frozenset({*dis.hasname, *dis.hasfree})
_KEY_LOADS = ("LOAD_CONST", "LOAD_FAST", "LOAD_SMALL_INT")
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
    return code.co_filename.startswith(_OURS) and code is not _AS_TORCHS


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


@functools.lru_cache(maxsize=1024)
def _depths_of_appends(code: CodeType, name: str) -> frozenset[int | None]:
    """For each use of a name, the number of subscripts between it and `.append`; None for any other use."""
    if "append" not in code.co_names or name in code.co_consts:
        return frozenset({None})
    steps = [step for step in dis.get_instructions(code) if step.opcode != dis.EXTENDED_ARG]
    depths: set[int | None] = set()
    for index, step in enumerate(steps):
        if step.opcode not in _NAMING_OPCODES or step.argval != name:
            continue
        end = index + 1
        while steps[end].opname.startswith(_KEY_LOADS) and _is_subscript(steps[end + 1]):
            end += 2
        appends = steps[end].opname in ("LOAD_METHOD", "LOAD_ATTR") and steps[end].argval == "append"
        depths.add((end - index) // 2 if appends and step.opname.startswith("LOAD") else None)
    return frozenset(depths)


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")


class Codes:
    """All that one function has been seen to run."""

    def __init__(self) -> None:
        self.seen: dict[int, CodeType] = {}  # by id, as equal code may have other globals
        self.names: set[str] = set()
        self.globals: dict[int, tuple[dict[str, Any], dict[str, None]]] = {}  # with the names in use
        self.is_reflective = False
        self._appending: list[CodeType] = []

    def add(self, code: CodeType, namespace: dict[str, Any]) -> bool:
        """Says whether the code may reach more than what was known."""
        self.seen[id(code)] = code
        file = code.co_filename
        if is_ours(code) or file.startswith("<frozen importlib"):
            return False
        self.names.update(code.co_names)
        if "append" in code.co_names and not is_library(file):
            self._appending.append(code)
        for constant in code.co_consts:
            parts = constant if type(constant) in (tuple, frozenset) else (constant,)
            self.names.update(part for part in parts if type(part) is str and part.isidentifier())
        self.is_reflective |= not is_library(file) and not _REFLECTION.isdisjoint(code.co_names)
        if not is_library(file) or (file.startswith((_TORCH, _OURS)) and "_dynamo" not in file):
            _, names = self.globals.setdefault(id(namespace), (namespace, {}))
            names.update(dict.fromkeys(_global_names(code)))
        return True

    def depth_of_logs(self, name: str) -> int | None:
        """0 if the name is only ever used as in `name.append(x)`, 1 for `name[key].append(x)`, and so on."""
        if not any(name in code.co_names or name in code.co_freevars for code in self._appending):
            return None
        users = [
            code
            for code in self.seen.values()
            if (name in code.co_names or name in code.co_freevars or name in code.co_consts)
            and not is_ours(code)
        ]
        depths = {depth for code in users for depth in _depths_of_appends(code, name)}
        return depths.pop() if len(depths) == 1 else None

    def line_naming(self, path: str) -> Source | None:
        """A line of the user's with a name from a path such as "self.losses[3]", the last if it can."""
        own = [code for code in self.seen.values() if not is_library(code.co_filename)]
        for name in reversed(re.findall(r"[^\W\d]\w*", path)):
            for code in own:
                if name not in (*code.co_names, *code.co_freevars, *code.co_varnames):
                    continue
                for step in dis.get_instructions(code):
                    if step.argval == name and step.positions and step.positions.lineno:
                        return Source(code.co_filename, step.positions.lineno)
        return None
