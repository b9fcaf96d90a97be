"""Where in the user's program something happened, on the stack or in a traced graph."""

import linecache
import os
import re
import site
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple

import torch
from torch.fx import Node

_STANDARD = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = tuple(folder + os.sep for folder in (*site.getsitepackages(), site.getusersitepackages()))
_FRAMEWORKS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_TRACED_FRAME = re.compile(r'File "(.*)", line (\d+)')


class Source(NamedTuple):
    file: str = ""
    line: int = 0
    module: str = ""  # its path in the outermost module that is running

    def __str__(self) -> str:
        if not self.file:
            return "(unknown line)"
        root = next((root for root in (*_INSTALLED, os.getcwd() + os.sep) if self.file.startswith(root)), "")
        return f"{self.file.removeprefix(root)}:{self.line}"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def _is_plumbing(file: str) -> bool:
    is_standard = file.startswith(_STANDARD) and not file.startswith(_INSTALLED)
    is_generated = file.startswith(("<frozen", "<eval_with_key"))
    return is_standard or is_generated or file.startswith(_FRAMEWORKS) or f"{os.sep}torch_xla{os.sep}" in file


def frames() -> Iterator[FrameType]:
    """This thread's, from the innermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def lines(places: Iterable[tuple[str, int]]) -> list[Source]:
    return [Source(file, line) for file, line in places if not _is_plumbing(file)]


def running() -> list[Source]:
    """The lines on the stack that are neither PyTorch's nor Wick's, from the innermost."""
    return lines((frame.f_code.co_filename, frame.f_lineno) for frame in frames())


def traced(node: Node) -> list[Source]:
    """The same for the stack that made a node."""
    found = _TRACED_FRAME.findall(node.meta.get("stack_trace") or "")
    return lines((file, int(line)) for file, line in reversed(found))


def own(stack: list[Source]) -> Source:
    """The innermost line outside installed libraries, if there is one."""
    return next(
        (line for line in stack if not line.file.startswith(_INSTALLED)), stack[0] if stack else Source()
    )


class ModuleNames:
    """Names the module that is running. It keeps the models that it has met alive."""

    def __init__(self) -> None:
        self._names: dict[int, tuple[torch.nn.Module, dict[int, str]]] = {}

    def running(self) -> str:
        selves = (frame.f_locals.get("self") for frame in frames() if frame.f_code.co_name == "forward")
        modules = [each for each in selves if isinstance(each, torch.nn.Module)]
        if not modules:
            return ""
        inner, root = modules[0], modules[-1]
        if id(root) not in self._names:
            self._names[id(root)] = root, {id(module): name for name, module in root.named_modules()}
        return self._names[id(root)][1].get(id(inner)) or type(inner).__name__


def _traced_module(node: Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    path, kind = [*stack.values()][-1]
    # Dynamo spells a path as the Python that reaches it, such as L['self']._modules['layers'][0].
    names = [name for name in re.findall(r"\w+", path)[2:] if name != "_modules"]
    return ".".join(names) or getattr(kind, "__name__", str(kind))


# The IR knows a source by its place in this list.
_sources = [Source()]
_numbers = {Source(): 0}
_lock = threading.Lock()


def number(stack: list[Source], module: str) -> int:
    source = (stack[0] if stack else Source())._replace(module=module)
    with _lock:
        if source not in _numbers:
            _numbers[source] = len(_sources)
            _sources.append(source)
        return _numbers[source]


def number_of(node: Node) -> int:
    return number(traced(node), _traced_module(node))


def numbered(number: int) -> Source:
    return _sources[number]
