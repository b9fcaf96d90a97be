"""Meshes of devices, and the specs that split a tensor over one."""

import ast
import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from wick import _native
from wick.spmd import _devices

Axis = int | str
Spec = Sequence[Axis | Sequence[Axis] | None]


class Mesh:
    """All devices as a grid. `device_ids` fills `shape` in row-major order."""

    def __init__(
        self, device_ids: Iterable[int], shape: Iterable[int], axis_names: Iterable[str] | None = None
    ) -> None:
        self._device_ids = _integers(device_ids, "device_ids")
        self._shape = _integers(shape, "shape")
        self._axis_names = _names(axis_names, self._shape)
        _check_grid(self._device_ids, self._shape)
        _devices.start()
        # Dynamo guards a string by its value, and never takes it for a variable, as it may an int.
        self._literal = repr((self._device_ids, self._shape, self._axis_names))

    @property
    def device_ids(self) -> tuple[int, ...]:
        return self._device_ids

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def axis_names(self) -> tuple[str, ...] | None:
        return self._axis_names

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._literal == other._literal

    def __hash__(self) -> int:
        return hash(self._literal)

    def __repr__(self) -> str:
        return f"Mesh{self._literal}"


def _integers(values: Any, name: str) -> tuple[int, ...]:
    try:
        return tuple(
            map(operator.index, values.reshape(-1).tolist() if hasattr(values, "tolist") else values)
        )
    except TypeError:
        raise TypeError(f"a mesh's {name} must be a sequence of integers, not {values!r}") from None


def _names(given: Iterable[str] | None, shape: tuple[int, ...]) -> tuple[str, ...] | None:
    if given is None:
        return None
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"axis_names must be a sequence of names, such as ({given!r},), not {given!r}")
    names = tuple(given)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"axis_names must be strings, not {names}")
    if len(names) != len(shape):
        raise ValueError(
            f"a mesh of shape {shape} needs {len(shape)} axis names, but got {len(names)}: {names}"
        )
    if (twice := _repeated(names)) is not None:
        raise ValueError(f"the axis name {twice!r} is given more than once")
    return tuple(map(str, names))


def _repeated(items: Iterable[Any]) -> Any:
    return next((item for item, count in Counter(items).items() if count > 1), None)


def _check_grid(device_ids: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if not shape or min(shape) < 1:
        raise ValueError(f"a mesh's shape needs one or more positive sizes, not {shape}")
    if math.prod(shape) != len(device_ids):
        raise ValueError(
            f"a mesh of shape {shape} needs {math.prod(shape)} devices, but got {len(device_ids)} device ids"
        )
    if (twice := _repeated(device_ids)) is not None:
        raise ValueError(f"device {twice} appears more than once in the mesh; device ids must be unique")
    count = _devices.device_count()
    for device in device_ids:
        if not 0 <= device < count:
            raise ValueError(f"the mesh names device {device}, but {_devices.describe()}")
    if len(device_ids) != count:
        raise ValueError(
            f"a mesh must hold every device: this one has {len(device_ids)}, but {_devices.describe()}"
        )


def resolve(mesh: Mesh, spec: Spec, shape: Sequence[int]) -> int:
    """The number of the sharding that the spec gives a tensor of that shape."""
    literal_of(mesh)
    if not isinstance(spec, tuple | list | range):
        raise TypeError(
            f"a spec is a tuple with an entry for each dimension, such as ({spec!r},), not {spec!r}"
        )
    if len(spec) != len(shape):
        raise ValueError(
            f"the spec {tuple(spec)} has length {len(spec)}, but the tensor of shape {tuple(shape)} has rank "
            f"{len(shape)}; give one entry for each dimension, and None for one that is not split"
        )
    groups = tuple(
        tuple(
            _axis_number(mesh, axis)
            for axis in (entry if isinstance(entry, tuple | list) else [entry])
            if axis is not None
        )
        for entry in spec
    )
    if (twice := _repeated(itertools.chain(*groups))) is not None:
        name = repr(mesh.axis_names[twice]) if mesh.axis_names else twice
        raise ValueError(f"the spec {tuple(spec)} uses mesh axis {name} more than once")
    return _arrange(mesh, groups)


def _axis_number(mesh: Mesh, axis: Any) -> int:
    if isinstance(axis, str):
        if axis not in (mesh.axis_names or ()):
            known = f"its axes are {mesh.axis_names}" if mesh.axis_names else "its axes have no names"
            raise ValueError(f"the mesh has no axis {axis!r}; {known}")
        return (mesh.axis_names or ()).index(axis)
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(
            f"a spec's entry is an axis's name or number, a tuple of those, or None, not {axis!r}"
        )
    if not 0 <= axis < len(mesh.shape):
        raise ValueError(f"axis {axis} is out of range for a mesh of shape {mesh.shape}")
    return operator.index(axis)


@functools.lru_cache(maxsize=1024)
def _arrange(mesh: Mesh, groups: tuple[tuple[int, ...], ...]) -> int:
    return _native.spmd_sharding(mesh.device_ids, mesh.shape, groups)


def literal_of(mesh: Mesh) -> str:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"expected a Mesh, not {type(mesh).__name__}")
    return mesh._literal


def parse(text: str, what: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise ValueError(
            f"{what} must be written with plain tuples, numbers, strings and None, not {text}"
        ) from None
