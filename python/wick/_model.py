"""Running a saved model. This needs NumPy, and not PyTorch."""

import copy
import json
import operator
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from wick import _native

# By the IR's numbers. NumPy has no bfloat16, so such data passes through it as int16.
_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
_CARRIERS = {name: np.dtype("int16" if name == "bfloat16" else name) for name in _DTYPES}

# docs/internals/format.md describes the trees that give arguments and results their structure.
Tree = Any


class Size(NamedTuple):
    """A size that may vary has a name, such as "batch", or a formula of such names."""

    name: str
    least: int
    most: int

    def __str__(self) -> str:
        return self.name or str(self.least)


class Port(NamedTuple):
    """An array that a function takes or gives."""

    name: str
    dtype: str
    shape: tuple[Size, ...]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


class Record(dict[str, Any]):
    """A result whose class belongs to the model's library, such as a named tuple or a `ModelOutput`. Its
    fields are there by name, as attributes, and by position."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else (*self.values(),)[key]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no field {name!r}, only {', '.join(self)}")
        return self[name]


class _Fields(tuple[Any, ...]):
    """The same for a named tuple, which unpacks into its values."""

    names: Sequence[str] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self.names:
            raise AttributeError(f"the result has no field {name!r}, only {', '.join(self.names)}")
        return self[self.names.index(name)]


class Function:
    """One of a model's functions. It takes NumPy arrays or tensors, and gives the same kind."""

    def __init__(self, model: "Model", number: int, name: str, structure: str, *ports: list[Any]) -> None:
        self.name = name
        self.inputs, self.outputs = (
            tuple(Port(port, _DTYPES[dtype], tuple(map(Size._make, sizes))) for port, dtype, sizes in part)
            for part in ports
        )
        takes, gives = (tuple(_CARRIERS[port.dtype] for port in part) for part in (self.inputs, self.outputs))
        self._run = partial(model._native.run, number, model._state, np.ndarray, gives, None)
        self._try_run = partial(model._native.run, number, model._state, np.ndarray, gives, takes)
        try:
            trees = json.loads(structure)
            self._arguments: dict[str, Tree] = dict(trees["arguments"])
            self._build = _builder(trees["result"], len(self.outputs))
            leaves = [index for tree in self._arguments.values() for index in _inputs_in(tree)]
            is_valid = leaves == [*range(len(self.inputs))]
        except (ValueError, TypeError, KeyError, RecursionError):
            is_valid = False
        if not is_valid:
            raise ValueError(f"wick: the file is invalid: the function {name!r} has a broken structure")
        # Most calls pass one array for each input, by position, and need no walk through the trees.
        first = [*self._arguments.values()][: len(leaves)]
        self._flat_count = len(leaves) if first == [["array", index] for index in leaves] else -1
        self._gives_bfloat16 = any(port.dtype == "bfloat16" for port in self.outputs)
        has_bfloat16 = self._gives_bfloat16 or any(port.dtype == "bfloat16" for port in self.inputs)
        self._plain_count = -1 if has_bfloat16 else self._flat_count

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.outputs))})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        # The last run has left the interpreter's code cold, so each line here costs microseconds.
        if len(args) == self._plain_count and not kwargs and (results := self._try_run(args)) is not None:
            return self._build(results)
        leaves = args if len(args) == self._flat_count and not kwargs else self._leaves(args, kwargs)
        results = self.run(leaves)
        for leaf in leaves:
            torch = None if type(leaf) is np.ndarray else sys.modules.get("torch")
            if torch and isinstance(leaf, torch.Tensor):
                return self._build([*map(partial(_as_tensor, torch), results, self.outputs)])
        return self._build([*map(_as_numpy, results, self.outputs)] if self._gives_bfloat16 else results)

    def _leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given = dict(zip(self._arguments, args, strict=False))
        if len(given) < len(args) or (
            kwargs and not (self._arguments.keys() - given.keys()).issuperset(kwargs)
        ):
            raise TypeError(
                f"wick: {self.name}() takes the arguments {', '.join(self._arguments)}, each once"
            )
        given.update(kwargs)
        leaves: list[Any] = []
        for name, tree in self._arguments.items():
            if name in given:
                _flatten(tree, given[name], name, leaves)
            elif tree[0] != "constant":
                raise TypeError(f"wick: {self.name}() needs the argument {name!r}")
        return leaves

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """With one array for each of `inputs` and `outputs`, and no structure. Bfloat16 results come as
        int16."""
        if len(inputs) != len(self.inputs):
            raise TypeError(f"wick: {self.name}() takes {len(self.inputs)} arrays, not {len(inputs)}")
        results = self._run((*map(_as_buffer, inputs, self.inputs),))
        assert results is not None
        return results


def _refuse_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    raise TypeError("wick: the model has no function to call; `wick generate` runs it")


class Model:
    """What `load` gives. Calling it calls its first function; `functions` has them all, by name.

    Several threads may call it at once. If it has state, each needs its own `with_new_state()`.
    """

    def __init__(self, native: _native.Model) -> None:
        self._native, self._state = native, native.new_state()
        self.format_version, self.threads, self.weight_bytes, described = native.describe()
        self.functions = {each[0]: Function(self, number, *each) for number, each in enumerate(described)}
        self.can_generate = _native.generation_of(native) is not None
        if not (self.functions or self.can_generate):
            raise ValueError("wick: the file is invalid: it has no function")
        self.state_ports = tuple(port for port, _ in self._state_arrays())
        self._call = next((each._call for each in self.functions.values()), _refuse_call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)

    def __getattr__(self, name: str) -> Function:
        functions: dict[str, Function] = vars(self).get("functions", {})
        if name not in functions:
            raise AttributeError(f"the model has no function {name!r}, only {', '.join(functions)}")
        return functions[name]

    def __repr__(self) -> str:
        return f"<wick.Model: {'; '.join(map(repr, self.functions.values()))}>"

    def with_new_state(self) -> "Model":
        """A model that shares this one's weights and programs, with the state that it had at export."""
        return Model(self._native)

    def _state_arrays(self) -> Iterator[tuple[Port, Any]]:
        for name, dtype, shape, memory in self._native.read_state(self._state):
            port = Port(name, _DTYPES[dtype], tuple(Size("", size, size) for size in shape))
            yield port, np.ndarray(shape, _CARRIERS[port.dtype], memory)

    def state(self) -> dict[str, Any]:
        """A copy of each array that calls update, by its name."""
        return {port.name: _as_numpy(copy.copy(array), port) for port, array in self._state_arrays()}

    def set_state(self, arrays: Mapping[str, Any]) -> None:
        """Overwrites those of the state's arrays that are named."""
        own = {port.name: (port, array) for port, array in self._state_arrays()}
        if unknown := arrays.keys() - own.keys():
            raise KeyError(f"wick: the model has no state {min(unknown)!r}, only {', '.join(own) or 'none'}")
        new = {name: _as_buffer(array, own[name][0]) for name, array in arrays.items()}
        for name, array in new.items():
            if array.shape != own[name][1].shape:
                raise ValueError(f"wick: the state {own[name][0]} cannot take the shape {array.shape}")
        for name, array in new.items():
            own[name][1][...] = array


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Model:
    """Opens a file that `wick.export` wrote. Each call uses that many threads, or else every core."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)):  # for its errors
        pass
    try:
        return Model(_native.Model(os.fsencode(path), threads or 0))
    except ValueError as error:
        raise ValueError(
            f"wick: cannot load {os.fspath(path)}: {str(error).removeprefix('wick: ')}"
        ) from None


# Arrays


def _as_buffer(value: Any, port: Port) -> Any:
    carrier = _CARRIERS[port.dtype]
    if type(value) is np.ndarray and value.dtype is carrier and port.dtype != "bfloat16":
        flags = value.flags
        if flags.c_contiguous and flags.aligned:
            return value
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        value = value.detach().cpu().resolve_neg()
        value = (
            (value.view(torch.int16) if dtype == "bfloat16" else value).numpy()
            if dtype == port.dtype
            else None
        )
    elif isinstance(value, np.ndarray | np.generic):
        dtype = value.dtype.name
        value = value.view(carrier) if dtype == "bfloat16" else value
    else:  # numbers, or lists of them
        value = np.asarray(value)
        dtype = (
            port.dtype
            if port.dtype != "bfloat16" and np.can_cast(value.dtype, carrier, "same_kind")
            else value.dtype.name
        )
    if dtype != port.dtype:
        raise TypeError(f"wick: the input {port.name!r} must be {port.dtype}, not {dtype}")
    return np.require(value, carrier, ["C", "A"])


def _as_numpy(array: Any, port: Port) -> Any:
    if port.dtype != "bfloat16":
        return array
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError(
            f"wick: {port.name!r} is bfloat16, for which NumPy needs the ml_dtypes package"
        ) from None
    return array.view(ml_dtypes.bfloat16)


def _as_tensor(torch: Any, array: Any, port: Port) -> Any:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if port.dtype == "bfloat16" else tensor


def _as_pairs(value: Any, path: str) -> Any:
    """A complex array, as the real one with one more dimension that a file takes."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor) and value.is_complex():
        return torch.view_as_real(value.resolve_conj())
    if not (isinstance(value, np.ndarray | np.generic) and np.iscomplexobj(value)):
        raise TypeError(f"wick: {path} must be a complex array")
    return np.asarray(value)[..., None].view(value.real.dtype)


def _as_complex(pairs: Any) -> Any:
    if isinstance(pairs, np.ndarray):
        return pairs.view(np.result_type(pairs.dtype, np.complex64))[..., 0]
    return sys.modules["torch"].view_as_complex(pairs)


# Trees


def _inputs_in(tree: Tree) -> Iterator[int]:
    kind, content = tree
    if kind in ("array", "number", "complex"):
        yield content
    elif kind != "constant":
        for _, branch in content:
            yield from _inputs_in(branch)


def _flatten(tree: Tree, value: Any, path: str, leaves: list[Any]) -> None:
    kind, content = tree
    if kind in ("array", "number"):
        leaves.append(value)
    elif kind == "complex":
        leaves.append(_as_pairs(value, path))
    elif kind == "constant":
        if type(value) is not type(content) or value != content:
            raise ValueError(f"wick: {path} was fixed at {content!r} when the model was exported")
    else:
        keys = [key for key, _ in content]
        if isinstance(value, Mapping) and kind in ("dict", "record", "fields") and value.keys() == {*keys}:
            branches = [value[key] for key in keys]
        elif isinstance(value, list | tuple) and kind != "dict" and len(value) == len(keys):
            branches = [*value]
        elif kind == "record" and all(hasattr(value, key) for key in keys):
            branches = [getattr(value, key) for key in keys]
        else:
            raise TypeError(f"wick: {path} must be a {kind} with the items {keys}, as it was at export")
        for (key, branch), item in zip(content, branches, strict=True):
            _flatten(branch, item, f"{path}[{key!r}]", leaves)


def _builder(tree: Tree, count: int) -> Callable[[list[Any]], Any]:
    """What makes the result out of the `count` outputs."""
    kind, content = tree
    if kind == "constant":
        return lambda _: content
    if kind in ("array", "number", "complex"):
        index = range(count).index(content)
        if kind == "complex":
            return lambda outputs: _as_complex(outputs[index])
        return operator.itemgetter(index) if kind == "array" else lambda outputs: outputs[index].item()
    keys, parts = [key for key, _ in content], [_builder(branch, count) for _, branch in content]
    if kind in ("dict", "record"):
        mapping = dict if kind == "dict" else Record
        return lambda outputs: mapping(zip(keys, [part(outputs) for part in parts], strict=True))
    sequence = {"tuple": tuple, "list": list, "fields": type("Fields", (_Fields,), {"names": keys})}[kind]
    return lambda outputs: sequence([part(outputs) for part in parts])
