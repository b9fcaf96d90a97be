"""Small helpers for scripts."""

import copy
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, Self


class SampleGenerator:
    """A loader that yields the same `data`, `sample_count` times."""

    def __init__(self, data: Any, sample_count: int) -> None:
        self._data = data
        self._sample_count = sample_count
        self._left = sample_count

    def __len__(self) -> int:
        return self._sample_count

    def __iter__(self) -> "SampleGenerator":
        return SampleGenerator(self._data, self._sample_count)

    def __next__(self) -> Any:
        if self._left <= 0:
            raise StopIteration
        self._left -= 1
        return self._data

    next = __next__


class FnDataGenerator:
    """A loader of `count` pairs: `gen_tensor(batch_size, *dims)`, and `func` of that."""

    def __init__(
        self,
        func: Callable[[Any], Any],
        batch_size: int,
        gen_tensor: Callable[..., Any],
        dims: Sequence[int] | None = None,
        count: int = 1,
    ) -> None:
        self._func, self._gen_tensor, self._count = func, gen_tensor, count
        self._shape = (batch_size, *(dims or [1]))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for _ in range(self._count):
            data = self._gen_tensor(*self._shape)
            yield data, self._func(data)


class DataWrapper:
    """The base of a batch that says itself which tensors it holds."""

    def get_tensors(self) -> Sequence[Any]:
        raise NotImplementedError(f"{type(self).__name__} must define get_tensors()")

    def from_tensors(self, tensors: Sequence[Any]) -> "DataWrapper":
        raise NotImplementedError(f"{type(self).__name__} must define from_tensors(tensors)")


def as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def getenv_as(name: str, type: Callable[[Any], Any], defval: Any = None) -> Any:
    text = os.environ.get(name)
    if text is None:
        return defval
    try:
        return bool(int(text)) if type is bool else type(text)
    except ValueError:
        raise ValueError(
            f"the environment variable {name} is {text!r}, which is no {type.__name__}"
        ) from None


def check_env_flag(name: str, default: str = "") -> bool:
    return os.environ.get(name, default).lower() in ("1", "on", "true", "y", "yes")


def eprint(*args: Any, **kwargs: Any) -> None:
    print(*args, file=sys.stderr, **kwargs)


def null_print(*args: Any, **kwargs: Any) -> None:
    """Stands in for `print` where output is off."""


def get_print_fn(debug: bool | None = None) -> Callable[..., None]:
    return eprint if (check_env_flag("DEBUG") if debug is None else debug) else null_print


class TimedScope:
    """Prints `msg` and the milliseconds that the block took."""

    def __init__(self, msg: str = "", printfn: Callable[..., None] | None = eprint) -> None:
        self._msg, self._print = msg, printfn or get_print_fn()

    def __enter__(self) -> Self:
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self._print(f"{self._msg}{(time.perf_counter() - self._start) * 1e3:.3f}ms")


def for_each_instance(value: Any, select_fn: Callable[[Any], bool], fn: Callable[[Any], object]) -> None:
    def visit(item: Any) -> Any:
        fn(item)
        return item

    for_each_instance_rewrite(value, select_fn, visit)


def for_each_instance_rewrite(value: Any, select_fn: Callable[[Any], bool], fn: Callable[[Any], Any]) -> Any:
    """`value` with `fn` of each selected item in it. Only the containers that change are copied."""
    seen: dict[int, tuple[Any, Any]] = {}  # holds the originals too, so that their ids stay theirs

    def rewrite(item: Any) -> Any:
        if id(item) not in seen:
            seen[id(item)] = item, item  # ends a cycle
            seen[id(item)] = item, fn(item) if select_fn(item) else _with_parts(item, rewrite)
        return seen[id(item)][1]

    return rewrite(value)


def _with_parts(item: Any, rewrite: Callable[[Any], Any]) -> Any:
    if isinstance(item, DataWrapper):
        return item.from_tensors([*map(rewrite, item.get_tensors())])
    if isinstance(item, list | tuple | set):
        parts = [*map(rewrite, item)]
        if all(new is old for new, old in zip(parts, item, strict=True)):
            return item
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    if isinstance(item, type | ModuleType):
        return item
    fields: Mapping[Any, Any] = item if isinstance(item, dict) else getattr(item, "__dict__", {})
    changes = {key: new for key, old in fields.items() if (new := rewrite(old)) is not old}
    if not changes:
        return item
    changed = copy.copy(item)
    for key, new in changes.items():
        (changed if isinstance(item, dict) else vars(changed))[key] = new
    return changed
