"""Telling Python's objects apart, without running any code of theirs."""

import collections
import enum
import types
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import torch

# Values that are compared and never looked into.
ATOMS = (
    *(type(None), type(Ellipsis), int, float, complex, str, bytes, range, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)


HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8
_PLAIN_BASES = (object, dict, list, tuple, OrderedDict, collections.defaultdict, types.SimpleNamespace)


class _Missing:
    pass


MISSING = _Missing()


def is_atom(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, ATOMS) or (
        kind.__module__ == "numpy" and kind.__name__ != "ndarray" and hasattr(kind, "item")
    )


def key_of(value: Any) -> Hashable:
    """Equal for two values that can take each other's place, while both are alive."""
    kind: Any = type(value)
    if kind is str or kind is int or kind is bytes:
        return kind, value
    if is_atom(value) or kind is slice:
        return kind, repr(value)
    if kind is tuple or kind is list:
        return kind, *map(key_of, value)
    if kind is dict:
        return kind, *map(key_of, value.items())
    return (kind, value) if kind is frozenset or kind.__name__ == "method-wrapper" else id(value)


def attribute_of(owner: object, name: str) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # the second is an empty cell's
        return MISSING


def is_plain_class(kind: type) -> bool:
    """Whether its instances have no state that Python cannot see."""
    return all(
        base in _PLAIN_BASES
        or (
            base.__flags__ & (HEAP_TYPE | IMMUTABLE_TYPE) == HEAP_TYPE and "pybind" not in type(base).__name__
        )
        or base.__name__ == "Generic"
        for base in kind.__mro__
    )


def slots_of(kind: type) -> list[str]:
    classes = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [
        name
        for base in classes
        for name, part in vars(base).items()
        if type(part) is types.MemberDescriptorType
    ]


def fields_of(value: object) -> dict[str, Any] | None:
    fields = attribute_of(value, "__dict__") if type(value) is not OrderedDict else None
    return fields if type(fields) is dict else None
