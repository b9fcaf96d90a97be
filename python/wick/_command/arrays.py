"""A function's inputs, from files or made up, and its outputs as files."""

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wick._model import Function, Port, Size

_USUAL_LENGTH = 128
# All that torch.export lets an input's size be: a multiple of a name, plus a number.
_LINEAR = re.compile(r"(?:(\d+) ?\* ?)?([^\W\d]\w*)(?: ?([+-]) ?(\d+))?")
_MAGIC = (np.lib.format.MAGIC_PREFIX, b"PK")


def _arrays_in(path: str) -> Iterator[tuple[str, Any]]:
    """Each with its name, which is "" if it has only a position."""
    with open(path, "rb") as file:
        if not file.peek().startswith(_MAGIC):
            raise ValueError(f"{path} is no .npy or .npz file; numpy.save and numpy.savez write those")
        try:
            content = np.load(file, allow_pickle=False)
            named = {"": content} if isinstance(content, np.ndarray) else dict(content)
        except Exception as error:  # NumPy's, zipfile's, zlib's and more
            raise ValueError(f"cannot read {path}: {error}") from error
    for name, array in named.items():
        if not isinstance(array, np.ndarray):
            raise ValueError(f"{path} is no .npz file: {name!r} in it is no array")
        yield "" if re.fullmatch(r"arr_\d+", name) else name, array


def _dtype_of(port: Port) -> Any:
    if port.dtype != "bfloat16":
        return np.dtype(port.dtype)
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def _converted(array: Any, port: Port) -> Any:
    """Floats are rounded to the port's dtype, and integers and booleans must keep their values."""
    is_float = "float" in port.dtype
    if array.dtype.kind not in ("f" if is_float else "biu"):
        raise TypeError(f"the input {port.name!r} must be {port.dtype}, not {array.dtype}")
    with np.errstate(over="ignore"):
        result = array.astype(_dtype_of(port), copy=False)
    if np.any(np.isinf(result) != np.isinf(array) if is_float else result != array):
        raise ValueError(f"the input {port.name!r} has values that {port.dtype} cannot hold")
    return result


def read(function: Function, words: Sequence[str]) -> list[Any]:
    """Each word is a path, or NAME=PATH. Arrays without a name take the other inputs, in order."""
    names = [port.name for port in function.inputs]
    takes = f"{function.name} takes {', '.join(map(str, function.inputs)) or 'no input'}"
    named, unnamed = {}, []
    for word in words:
        label, _, path = word.partition("=")
        if not path or (label not in names and Path(word).exists()):
            label, path = "", word
        for own, array in _arrays_in(path):
            if not (name := label or own):
                unnamed.append(array)
            elif name not in names:
                raise ValueError(f"there is no input {name!r}; {takes}")
            elif name in named:
                raise ValueError(f"the input {name!r} is given twice")
            else:
                named[name] = array
    others = [name for name in names if name not in named]
    if len(unnamed) < len(others):
        raise ValueError(f"the input {others[len(unnamed)]!r} is missing; {takes}")
    if len(unnamed) > len(others):
        raise ValueError(f"there are too many inputs; {takes}")
    named.update(zip(others, unnamed, strict=True))
    return [_converted(named[port.name], port) for port in function.inputs]


def made_up(function: Function, chosen: Mapping[str, int]) -> list[Any]:
    """Floats are random. Integers are ones, which suit masks and nearly every table."""
    sizes: dict[str, int] = {}

    def size_of(axis: int, size: Size) -> int:
        if not size.name:
            return size.least
        if not (formula := _LINEAR.fullmatch(size.name)):
            raise ValueError(f"cannot make up an input of the size {size}; give the inputs as files")
        factor, name, offset = int(formula[1] or 1), formula[2], int(f"{formula[3] or ''}{formula[4] or 0}")
        usual = min(max(_USUAL_LENGTH if axis else 1, size.least + factor - 1), size.most)
        return factor * sizes.setdefault(name, chosen.get(name, (usual - offset) // factor)) + offset

    shapes = [[size_of(*each) for each in enumerate(port.shape)] for port in function.inputs]
    if unknown := chosen.keys() - sizes.keys():
        raise ValueError(
            f"there is no size {min(unknown)!r}; the variable sizes are {', '.join(sizes) or 'none'}"
        )
    random = np.random.default_rng(0)
    return [
        random.standard_normal(shape, np.float32).astype(_dtype_of(port), copy=False)
        if "float" in port.dtype
        else np.ones(shape, port.dtype)
        for shape, port in zip(shapes, function.inputs, strict=True)
    ]


def widened(array: Any, port: Port) -> Any:
    """NumPy's files have no bfloat16, and float32 holds it exactly."""
    return np.asarray(array.astype(np.int32) << 16).view(np.float32) if port.dtype == "bfloat16" else array


def check_output(path: Path, ports: Sequence[Port]) -> None:
    if path.suffix.lower() not in (".npy", ".npz"):
        raise ValueError(f"the output must end in .npy or .npz, and {path} does not")
    if path.suffix.lower() == ".npy" and len(ports) != 1:
        raise ValueError(f"a .npy file holds one array, and there are {len(ports)} outputs; use .npz")


def write(path: Path, arrays: Sequence[Any], ports: Sequence[Port]) -> None:
    if path.suffix.lower() == ".npy":
        with path.open("wb") as file:
            return np.save(file, arrays[0], allow_pickle=False)
    # numpy.savez would take a name such as "file" for its own, and make a path of one with slashes.
    with zipfile.ZipFile(path, "w") as archive:
        for array, port in zip(arrays, ports, strict=True):
            name = re.sub(r"[^\w.-]", "_", port.name)
            while f"{name}.npy" in archive.namelist():
                name += "_"
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return None
