"""All of Python's state that a body can reach: as patterns before the call, and as changes after it."""

import array
import collections
import contextvars
import functools
import gc
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wick import _native
from wick import _torch_private as private
from wick._replay.codes import Codes, is_library, is_library_module
from wick._replay.host import MOST_COMPARED_BYTES, Host, bytes_of
from wick._replay.numbers import MATH_STAND_INS, Number, plain
from wick._replay.objects import (
    HEAP_TYPE,
    IMMUTABLE_TYPE,
    MISSING,
    attribute_of,
    fields_of,
    is_atom,
    is_plain_class,
    key_of,
    slots_of,
)
from wick._replay.script import Refusal, Symbol, Word

_MOST_WORDS = 1 << 20
# What leads on from objects of Python's own types.
_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_VIEWS: dict[type, Callable[[Any], object]] = {
    weakref.ref: weakref.ref.__call__,
    collections.deque: tuple,
    set: tuple,
    frozenset: tuple,
    types.MappingProxyType: dict,
    threading.local: vars,
    contextvars.ContextVar: lambda variable: variable.get(None),
}
_ROUTINES = (types.FunctionType, types.BuiltinFunctionType, type, types.ModuleType)


class Access(NamedTuple):
    """How to get, set and delete the parts of one kind of object."""

    word: int
    get: Callable[[Any, Any], Any]
    put: Callable[[Any, Any, Any], None]
    remove: Callable[[Any, Any], None]


def _entry(owner: dict[Any, Any], key: object) -> Any:
    return dict.get(owner, key, MISSING)


_DICT = Access(Word.ENTRY, _entry, dict.__setitem__, dict.__delitem__)
_ORDERED = Access(Word.ENTRY, _entry, OrderedDict.__setitem__, OrderedDict.__delitem__)
_LIST = Access(Word.ITEMS, list.__getitem__, list.__setitem__, list.__delitem__)
_OBJECT = Access(Word.ATTRIBUTE, attribute_of, object.__setattr__, object.__delattr__)
_CLASS = Access(
    Word.ENTRY, lambda kind, name: vars(kind).get(name, MISSING), type.__setattr__, type.__delattr__
)


@dataclass(slots=True)
class Holder:
    """An object whose parts the body may replace."""

    operand: int
    owner: Any
    access: Access
    path: str
    parts: dict[Any, Any]  # as the body finds them
    is_whole: bool  # they are all that it has
    originals: dict[Any, Any] = field(default_factory=dict)  # of those that are or contain a Number
    paths: dict[Any, str] = field(default_factory=dict)  # of those that are numbers


class Change(NamedTuple):
    holder: Holder
    key: Any
    value: Any  # MISSING if it is deleted


class GivenTensor(NamedTuple):
    symbol: Symbol
    path: str
    words: tuple[int, ...]
    storage: torch.UntypedStorage
    offset: int
    requires_grad: bool
    grad_fn: Any
    grad: Tensor | None
    version: int | None
    hooks: tuple[Any, ...]


def _array_facts(value: Any) -> tuple[Any, ...]:
    view = memoryview(value) if not hasattr(value, "dtype") else value
    return getattr(value, "dtype", None), view.shape, view.strides, view.tobytes()


def _generator_state(value: Any) -> object:
    """None for what is no random number generator."""
    if isinstance(value, random.Random):
        return value.getstate() if not isinstance(value, random.SystemRandom) else object()
    if isinstance(value, torch.Generator):
        return bytes_of(value.get_state())
    if not type(value).__module__.startswith("numpy.random"):
        return None
    state = (
        value.get_state(legacy=False)
        if hasattr(value, "get_state")
        else getattr(getattr(value, "bit_generator", value), "state", None)
    )
    return _frozen(state)


def _frozen(state: Any) -> object:
    if isinstance(state, dict):
        return [_frozen(part) for part in state.values()]
    return state.tobytes() if hasattr(state, "tobytes") else state


def _sparse_facts(tensor: Tensor) -> tuple[Any, ...] | None:
    if tensor.layout not in (torch.sparse_coo, torch.sparse_csr) or tensor.is_cpu or tensor.requires_grad:
        return None
    return (
        tensor.layout,
        tensor.shape,
        tensor.is_sparse and tensor.is_coalesced(),
        *private.sparse_parts(tensor),
    )


def _sparse_places(tensor: Tensor) -> list[Any]:
    facts = _sparse_facts(tensor) or ()
    return [(each.data_ptr(), each.shape) if isinstance(each, Tensor) else each for each in facts]


def _order(ordered: OrderedDict[Any, Any]) -> bool:
    """Whether `move_to_end` has left the keys as the dict underneath has them."""
    return [*OrderedDict.keys(ordered)] == [*dict.keys(ordered)]


class State:
    def __init__(self, host: Host, codes: Codes, variable: set[str], earlier: dict[str, Hashable]) -> None:
        """`variable` has the paths of numbers that are data. A float that differs from `earlier` joins."""
        self._host, self._script, self._codes = host, host.script, codes
        self._variable, self._earlier = variable, earlier
        self.words: list[int] = []
        self.facts: dict[str, Hashable] = {}  # by path: what a guard holds fixed
        self.symbols: dict[int, Symbol] = {}  # by id
        self.tensors: list[GivenTensor] = []
        self.opaque_tensors: set[int] = set()
        self.holders: list[Holder] = []
        self.problem: tuple[str, str] | None = None  # a path, and what is wrong with it
        self._fixed: list[
            tuple[str, Any, Callable[[Any], object], object]
        ] = []  # the body must not change these
        self._namespaces: list[tuple[Any, str]] = []
        self._met: set[Hashable] = set()
        self._in_arguments = True
        # A log is a list that the code only appends to, so that its items do not matter.
        self._logs: list[tuple[Symbol, int]] = []  # with their lengths
        self._to_logs: dict[
            int, bool
        ] = {}  # by id: the logs and the dicts around them, and whether one is due

    def walk(
        self, function: object, args: tuple[Any, ...], kwargs: dict[str, Any], modes: list[Any]
    ) -> tuple[Any, ...]:
        """Gives the arguments for the body. Nothing changes until `substitute`."""
        self.roots = self._script.symbol(args), self._script.symbol(kwargs)
        code = getattr(function, "__code__", None)
        names = code.co_varnames[: code.co_argcount] if code else ()
        try:
            self.words += (Word.MATCH, self.roots[0], Word.ITEMS, len(args))
            self.facts["the number of arguments"] = len(args)
            args = tuple(
                self._visit(value, names[index] if index < len(names) else f"args[{index}]", True)
                for index, value in enumerate(args)
            )
            self.words += (Word.MATCH, self.roots[1])
            self._dict(self.roots[1], kwargs, "")
            self._in_arguments = False
            self.words += (Word.MATCH, self._script.constant(function))
            self._visit(function, "")
            if modes:
                stack = self._script.call(self.words, modes, private.function_modes)
                self.words += (Word.MATCH, stack)
                self._visit(modes, "the default device")
            for namespace, used in list(self._codes.globals.values()):
                self._globals(namespace, used, "")
            while self._namespaces:
                self._namespace(*self._namespaces.pop())
        except RecursionError:
            self._refuse("", "its objects are nested too deeply")
        except Refusal as refusal:
            self._refuse(*refusal.args)
        if legacy := sys.modules.get("numpy.random.mtrand"):
            self._must_stay("random", legacy._rand, _generator_state)
        return args

    def _refuse(self, path: str, cause: str) -> None:
        self.problem = self.problem or (path, cause)

    def _must_stay(self, path: str, value: object, read: Callable[[Any], object]) -> None:
        self._fixed.append((path, value, read, read(value)))

    def _is(self, value: object, path: str) -> None:
        self.words += (Word.IS, self._script.constant(value, id(value)))
        self.facts[path] = id(value)

    def _visit(self, value: Any, path: str, is_replaceable: bool = False) -> Any:
        """Adds one pattern. Gives what the body is to find in the value's place."""
        kind, words = type(value), self.words
        if value is MISSING:
            words.append(Word.ABSENT)
        elif is_atom(value):
            return self._atom(value, path, is_replaceable)
        elif kind is Number:
            return self._visit(plain(value), path)
        elif id(value) in self.symbols:
            words += (Word.IS, self.symbols[id(value)])
            if self._to_logs.get(id(value)) is False:
                self._refuse(path, f"`{path}` has a list that grows under another name")
        elif len(words) > _MOST_WORDS:
            raise Refusal(path, f"`{path}` is one of too many objects to check at each call")
        elif issubclass(kind, Tensor):
            self._tensor(value, path)
        elif issubclass(kind, type | types.ModuleType):
            self._is(value, path)
            self._meet(value, path)
        elif kind is types.FunctionType:
            self._function(value, path)
        else:
            symbol = self._script.symbol(value)
            self.symbols[id(value)] = symbol
            words += (self._script.keep(symbol), Word.TYPE, self._script.constant(kind, id(kind)))
            if kind is tuple:
                return self._tuple(symbol, path, is_replaceable)
            if kind is dict or kind is OrderedDict:
                self._dict(symbol, value, path)
            elif kind is list and id(value) in self._to_logs:
                words.append(Word.ANY)
                self._logs.append((symbol, len(value)))
            elif kind is list:
                self._list(symbol, path)
            else:
                self._object(symbol, path)
        return value

    def _atom(self, value: Any, path: str, is_replaceable: bool) -> Any:
        key = key_of(value)
        is_real, is_integer = isinstance(value, float), type(value) is int
        if is_replaceable and is_real and self._earlier.get(path, key) != key:
            self._variable.add(path)
        if is_replaceable and is_integer:
            self._host.integers[path] = value
        if not (is_replaceable and (is_real or is_integer) and path in self._variable):
            self.words += (Word.EQUAL, self._script.constant(value, key))
            self.facts[path] = key
            return value
        symbol = self._script.symbol(value)
        self.words += (self._script.keep(symbol), Word.TYPE, self._script.constant(type(value)), Word.ANY)
        return Number(self._host, symbol)

    def _all(self) -> int:
        """Opens a group of patterns. Count each at the place that this gives."""
        self.words += (Word.ALL, 0)
        return len(self.words) - 1

    def _open(self, group: int, *words: int) -> None:
        self.words[group] += 1
        self.words += words

    def _ways_to_logs(self, value: Any, depth: int | None) -> list[int]:
        if depth is None or (id(value) in self.symbols and id(value) not in self._to_logs):
            return []
        if depth == 0 or type(value) not in (dict, OrderedDict, collections.defaultdict):
            return [id(value)] if type(value) is list and depth == 0 else []
        inner = [way for item in value.values() for way in self._ways_to_logs(item, depth - 1)]
        return [id(value), *inner] if inner else []

    def _part(self, holder: Holder, key: object, path: str, name: str | None = None) -> None:
        """`name`, if given, is the only way for code to get the part from its holder."""
        value = holder.parts[key]
        if type(value) in (int, float):
            holder.paths[key] = path
        is_container = issubclass(type(value), list | dict)
        ways = self._ways_to_logs(value, self._codes.depth_of_logs(name)) if name and is_container else []
        self._to_logs.update(dict.fromkeys(ways, True))
        replacement = self._visit(value, path, True)
        self._to_logs.update(dict.fromkeys(ways, False))
        if holder.access is _DICT and not holder.is_whole:  # a global
            replacement = MATH_STAND_INS.get(id(value), replacement)
        if replacement is not value:
            holder.originals[key], holder.parts[key] = value, replacement

    def _hold(
        self, operand: int, owner: object, access: Access, path: str, parts: dict[Any, Any], is_whole: bool
    ) -> Holder:
        self.holders.append(Holder(operand, owner, access, path, parts, is_whole))
        return self.holders[-1]

    def _named_parts(
        self, group: int, operand: int, owner: object, access: Access, names: Iterable[str], path: str
    ) -> None:
        holder = self._hold(
            operand, owner, access, path, {name: access.get(owner, name) for name in names}, False
        )
        for name in holder.parts:
            self._open(group, access.word, self._script.constant(sys.intern(name)))
            is_global = access is _DICT
            self._part(holder, name, f"{path}.{name}".lstrip("."), name if is_global else None)

    def _tuple(self, symbol: Symbol, path: str, is_replaceable: bool) -> Any:
        value = symbol.value
        self.words += (Word.ITEMS, len(value))
        self.facts[path] = len(value)
        items = tuple(
            self._visit(item, f"{path}[{index}]", is_replaceable) for index, item in enumerate(value)
        )
        if all(map(is_atom, items)):  # Python may share equal constants, or not
            self.symbols.pop(id(value), None)
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        self.symbols.pop(id(value), None)
        return items

    def _list(self, symbol: Symbol, path: str) -> None:
        holder = self._hold(symbol, symbol.value, _LIST, path, dict(enumerate(list.copy(symbol.value))), True)
        self.words += (Word.ITEMS, len(holder.parts))
        self.facts[path] = len(holder.parts)
        for index in holder.parts:
            self._part(holder, index, f"{path}[{index}]")

    def _dict(
        self, symbol: Symbol, value: dict[Any, Any], path: str, names: Container[str] | None = None
    ) -> None:
        """With `names`, it has an instance's fields, and only those matter."""
        is_ordered = isinstance(value, OrderedDict)
        holder = self._hold(
            symbol, value, _ORDERED if is_ordered else _DICT, path, dict(dict.items(value)), True
        )
        if is_ordered and len(holder.parts) > 1:
            self.words += (
                Word.ALL,
                2,
                Word.APPLY,
                self._script.constant(_order),
                Word.IS,
                self._script.constant(True),
            )
            if not _order(value):  # type: ignore[arg-type]
                self.words[-6:] = Word.ALL, 2, Word.APPLY, self._script.constant(list)
                self._visit([*value], f"{path}.keys()")
        self.words += (Word.ENTRIES, len(holder.parts))
        self.facts[path] = len(holder.parts)
        for index, key in enumerate(holder.parts):
            if type(key) is not str:
                self._visit(key, f"{path}.keys()[{index}]")
                self._part(holder, key, f"{path}[{key if type(key) is int else index}]")
                continue
            self.words += (Word.EQUAL, self._script.constant(key))
            if names is None or key in names:
                place = f"{path}.{key}".lstrip(".") if names or not path else f"{path}[{key!r}]"
                self._part(holder, key, place, key if names is self._codes.names else None)
            else:
                self.words.append(Word.ANY)

    def _tensor(self, tensor: Tensor, path: str) -> None:
        constant, kind = self._script.constant, type(tensor)
        symbol = self.symbols[id(tensor)] = self._script.symbol(tensor)
        words = _native.replay_describe(tensor) if kind in (Tensor, torch.nn.Parameter) else None
        self.words += (Word.TYPE, constant(kind))
        # A gradient's entries come and go, and a step seldom looks at the last one's.
        if kind is Tensor and _sparse_facts(tensor) and not path.endswith(".grad"):
            self.words += (self._script.keep(symbol), Word.APPLY, constant(_sparse_facts))
            self._visit(_sparse_facts(tensor), path)
            self._must_stay(path, tensor, _sparse_places)
            return
        if words is None or tensor.is_neg() or tensor.is_conj():
            self.opaque_tensors.add(id(tensor))
            self.words += (self._script.keep(symbol), Word.ANY)
            return
        group, requires_grad, grad_fn = self._all(), tensor.requires_grad, tensor.grad_fn
        self._open(group, Word.TENSOR, symbol, *words)
        self._open(group, Word.ATTRIBUTE, constant("requires_grad"), Word.IS, constant(requires_grad))
        self.facts[path] = words, requires_grad
        for sign in (Tensor.is_neg,) * self._in_arguments + (Tensor.is_conj,) * tensor.is_complex():
            self._open(group, Word.APPLY, constant(sign), Word.IS, constant(False))
        grad = tensor.grad if grad_fn is None else None
        hooks = tuple(getattr(tensor, name) for name in private.TENSOR_HOOKS)
        storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
        self.tensors.append(
            GivenTensor(
                symbol,
                path,
                words,
                storage,
                offset,
                requires_grad,
                grad_fn,
                grad,
                private.version_if_any(tensor),
                hooks,
            )
        )
        if tensor.is_cpu:
            self._host.add_given(symbol)
        if requires_grad:
            self._open(group, Word.ATTRIBUTE, constant("is_leaf"), Word.IS, constant(grad_fn is None))
            for name, hook in zip(private.TENSOR_HOOKS, hooks, strict=True):
                self._open(group, Word.ATTRIBUTE, constant(name))
                self._visit(hook, f"{path}.{name}")
        if grad is not None or (requires_grad and grad_fn is None):
            self._open(group, Word.ATTRIBUTE, constant("grad"))
            self._visit(grad, f"{path}.grad")
        if vars(tensor):
            self._fields(group, vars(tensor), path, self._codes.names)

    def _function(self, function: types.FunctionType, path: str) -> None:
        """One that has run is known by its code and what that finds, so a new lambda is no new function."""
        code = function.__code__
        has_run = id(code) in self._codes.seen
        if not has_run or (is_library(code.co_filename) and not function.__closure__):
            self._is(function, path)
            return
        symbol = self.symbols[id(function)] = self._script.symbol(function)
        self.words += (self._script.keep(symbol), Word.TYPE, self._script.constant(types.FunctionType))
        group = self._all()
        for name in ("__code__",) if is_library(code.co_filename) else ("__code__", "__globals__"):
            self._open(group, Word.ATTRIBUTE, self._script.constant(name))
            self._is(getattr(function, name), f"{path}.{name}")
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name) and not is_library(code.co_filename):
                self._open(group, Word.ATTRIBUTE, self._script.constant(name))
                self._visit(getattr(function, name), f"{path}.{name}")
        if vars(function) and not is_library(code.co_filename):
            self._fields(group, vars(function), path, self._codes.names)
        if function.__closure__:
            self._open(
                group, Word.ATTRIBUTE, self._script.constant("__closure__"), Word.ITEMS, len(code.co_freevars)
            )
            for name, cell in zip(code.co_freevars, function.__closure__, strict=True):
                self._cell(cell, f"{path}.{name}".lstrip("."), name)

    def _cell(self, cell: types.CellType, path: str, name: str) -> None:
        if id(cell) in self.symbols:
            self.words += (Word.IS, self.symbols[id(cell)])
            return
        symbol = self.symbols[id(cell)] = self._script.symbol(cell)
        holder = self._hold(
            symbol, cell, _OBJECT, path, {"cell_contents": attribute_of(cell, "cell_contents")}, False
        )
        self.words += (self._script.keep(symbol), Word.ATTRIBUTE, self._script.constant("cell_contents"))
        self._part(holder, "cell_contents", path, name)

    def _fields(self, group: int, fields: dict[str, Any], path: str, names: Container[str]) -> None:
        self._open(group, Word.FIELDS)
        if id(fields) in self.symbols:
            self.words += (Word.IS, self.symbols[id(fields)])
            return
        symbol = self.symbols[id(fields)] = self._script.symbol(fields)
        self.words.append(self._script.keep(symbol))
        self._dict(symbol, fields, path, names)

    def _object(self, symbol: Symbol, path: str) -> None:
        value, constant = symbol.value, self._script.constant
        kind, group = type(value), self._all()
        viewed = next((base for base in kind.__mro__ if base in _VIEWS), None)
        if kind in _ATTRIBUTES:
            for name in _ATTRIBUTES[kind]:
                self._open(group, Word.ATTRIBUTE, constant(name))
                self._visit(getattr(value, name), path if name in ("__self__", "func") else f"{path}.{name}")
            return
        if viewed:
            self._open(group, Word.APPLY, constant(_VIEWS[viewed]))
            self._visit(_VIEWS[viewed](value), path)
            self._must_stay(path, value, lambda value: key_of(_VIEWS[viewed](value)))
            return
        if isinstance(value, bytearray | array.array) or (
            kind.__module__ == "numpy" and hasattr(kind, "tobytes")
        ):
            self._array(group, value, path)
            return
        if hasattr(kind, "__next__"):
            self._refuse(path, f"`{path}` is an iterator or a file, whose state is hidden")
        is_plain = is_plain_class(kind) and kind.__module__ != "logging"
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            self._open(group, Word.REFERENT, constant(weakref.ref(value), ("reference", id(value))))
            self.facts[f"{path} itself"] = id(value)
        elif not is_plain or kind is object:
            self._open(group)
            self._is(value, f"{path} itself")
            if _generator_state(value) is not None:
                self._must_stay(path, value, _generator_state)
        if kind is types.BuiltinFunctionType and not isinstance(
            value.__self__, types.ModuleType | type | None
        ):
            self._open(group, Word.ATTRIBUTE, constant("__self__"))
            self._visit(value.__self__, path)
        if is_plain or (kind.__flags__ & HEAP_TYPE and not is_library_module(kind.__module__)):
            self._instance(group, symbol, path)

    def _instance(self, group: int, symbol: Symbol, path: str) -> None:
        value, kind = symbol.value, type(symbol.value)
        self._meet(kind, kind.__name__)
        if isinstance(value, dict | list | tuple):
            self._open(group)
            if isinstance(value, dict):
                self._dict(symbol, value, path)
            elif isinstance(value, list):
                self._list(symbol, path)
            else:
                self._tuple(symbol, path, False)
        is_open = self._codes.is_reflective and not kind.__module__.startswith("torch.")
        if (fields := fields_of(value)) is not None:
            self._fields(group, fields, path, {"", *fields} if is_open else self._codes.names)
        if slots := [name for name in slots_of(kind) if is_open or name in self._codes.names]:
            self._named_parts(group, symbol, value, _OBJECT, slots, path)

    def _array(self, group: int, value: Any, path: str) -> None:
        if getattr(value, "nbytes", 0) > MOST_COMPARED_BYTES or getattr(
            getattr(value, "dtype", None), "hasobject", False
        ):
            self._refuse(path, f"`{path}` is an array that is too large to compare at each call")
            return
        facts = self.facts[path] = _array_facts(value)
        self._open(
            group,
            Word.APPLY,
            self._script.constant(_array_facts),
            Word.EQUAL,
            self._script.constant(facts, facts),
        )
        self._must_stay(path, value, _array_facts)

    def _meet(self, namespace: Any, path: str) -> None:
        """Classes and modules are matched apart from what leads to them."""
        for each in namespace.__mro__ if isinstance(namespace, type) else (namespace,):
            if id(each) not in self._met:
                self._met.add(id(each))
                self._namespaces.append((each, each.__name__ if isinstance(each, type) else path))

    def _is_settled(self, value: object) -> bool:
        """For a library's names."""
        kind = type(value)
        return id(value) not in MATH_STAND_INS and (
            value is MISSING
            or issubclass(kind, _ROUTINES)
            or hasattr(kind, "__get__")
            or (callable(value) and not is_plain_class(kind))
            or kind.__module__ in ("typing", "logging", "torch._ops")
        )

    def _namespace(self, owner: Any, path: str) -> None:
        entries = vars(owner)
        if not isinstance(owner, type):
            if not is_library_module(entries.get("__name__")):
                self._globals(
                    entries,
                    [
                        name
                        for name in entries
                        if name in self._codes.names or (self._codes.is_reflective and is_atom(entries[name]))
                    ],
                    path,
                )
            return
        if owner.__flags__ & (HEAP_TYPE | IMMUTABLE_TYPE) != HEAP_TYPE:
            return
        names = [
            name
            for name, value in entries.items()
            if (name in self._codes.names and not name.startswith("__"))
            or id(getattr(value, "__code__", None) if type(value) is types.FunctionType else None)
            in self._codes.seen
        ]
        if is_library_module(owner.__module__):
            names = [name for name in names if not self._is_settled(entries[name])]
        if names:
            self.words += (Word.MATCH, self._script.constant(real := gc.get_referents(entries)[0], id(real)))
            self._named_parts(self._all(), self._script.constant(owner), owner, _CLASS, names, path)

    def _globals(self, namespace: dict[str, Any], names: Iterable[str], path: str) -> None:
        """A name that two ways lead to is matched once."""
        is_theirs = is_library_module(namespace.get("__name__"))
        names = [
            name
            for name in names
            if (id(namespace), name) not in self._met
            and (name in namespace or not hasattr(sys.modules["builtins"], name))
        ]
        self._met.update((id(namespace), name) for name in names)
        if is_theirs:
            for name in names:
                if isinstance(value := namespace.get(name), type) and not name.startswith("_"):
                    self._meet(value, name)
            names = [name for name in names if not self._is_settled(_entry(namespace, name))]
        if names:
            operand = self._script.constant(namespace, id(namespace))
            self.words += (Word.MATCH, operand)
            module = namespace.get("__name__", "")
            self._named_parts(self._all(), operand, namespace, _DICT, names, module if is_theirs else path)

    # Around the call

    def substitute(self) -> None:
        for holder in self.holders:
            for key in holder.originals:
                holder.access.put(holder.owner, key, holder.parts[key])

    def _changes_of(self, holder: Holder) -> Iterator[Change]:
        owner, before = holder.owner, holder.parts
        if holder.access is _LIST and list.__len__(owner) != len(before):
            yield Change(holder, slice(None), list.copy(owner))
            return
        for key, old in before.items():
            new = holder.access.get(owner, key)
            if new is not old and not (is_atom(new) and is_atom(old) and key_of(new) == key_of(old)):
                yield Change(holder, key, new)
        if holder.is_whole and holder.access is not _LIST:
            yield from (
                Change(holder, key, value) for key, value in [*dict.items(owner)] if key not in before
            )

    def changes(self) -> list[Change]:
        return [
            change
            for holder in self.holders
            if holder.parts or (holder.is_whole and holder.owner)
            for change in self._changes_of(holder)
        ]

    def learn_counters(self, changes: list[Change]) -> None:
        """A number that the body changes will have changed by the next call."""
        self._variable.update(
            holder.paths[key] for holder, key, _ in changes if type(key) is not slice and key in holder.paths
        )

    def appended(self) -> list[tuple[Symbol, list[Any]]]:
        return [(log, log.value[length:]) for log, length in self._logs if len(log.value) > length]

    def restore(self, changes: list[Change]) -> None:
        """Leaves no Number behind."""
        for holder in self.holders:
            for key, original in holder.originals.items():
                is_there = holder.access is not _LIST or key < list.__len__(holder.owner)
                if is_there and holder.access.get(holder.owner, key) is holder.parts[key]:
                    holder.access.put(holder.owner, key, original)
        for holder, key, value in changes:
            if (settled := self.settle(value)) is not value or type(key) is slice:
                holder.access.put(holder.owner, key, settled)
        for log, length in self._logs:
            for index in range(length, len(log.value)):
                log.value[index] = self.settle(log.value[index])
        for _, value, _, _ in self._fixed:
            if type(value) is collections.deque:
                for index, item in enumerate([*value]):
                    value[index] = self.settle(item)

    def settle(self, value: Any, met: set[int] | None = None) -> Any:
        """The value without Numbers. New containers are changed in place."""
        met = set() if met is None else met
        kind = type(value)
        if kind is Number or id(value) in self.symbols or id(value) in met or is_atom(value):
            return plain(value)
        if issubclass(kind, tuple):
            items = [self.settle(item, met) for item in value]
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else tuple.__new__(kind, items) if is_plain_class(kind) else kind(items)
        if not is_plain_class(kind):
            return value
        met.add(id(value))
        fields = fields_of(value) or {}
        parts: list[tuple[Access, Any, Any]] = [(_OBJECT, value, slots_of(kind)), (_DICT, fields, [*fields])]
        if isinstance(value, list | dict):
            parts.append(
                (_LIST, value, range(len(value)))
                if isinstance(value, list)
                else (_DICT, value, [*dict.keys(value)])
            )
        for access, owner, keys in parts:
            for key in keys:
                old = access.get(owner, key)
                if (new := self.settle(old, met)) is not old:
                    access.put(owner, key, new)
        return value

    def check(self) -> None:
        for path, value, read, before in self._fixed:
            if read(value) != before:
                self._refuse(path, f"the body changes `{path}` in a way that a replay cannot follow")
