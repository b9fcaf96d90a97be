"""Running a function on every replica and collecting what it returns, as test suites do."""

import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch_xla import _moving, runtime
from torch_xla._processes import spawn, start_replicas

__all__ = ["run_multiprocess", "spawn"]


def run_multiprocess(
    fn: Callable[..., Any], *args: Any, start_method: str = "spawn", **kwargs: Any
) -> dict[int, Any]:
    """Each replica's `fn(*args, **kwargs)`, by ordinal. Even a lone replica gets a process of its own."""
    count = runtime.addressable_device_count()
    with tempfile.TemporaryDirectory() as folder:
        start_replicas(_save_result, (folder, fn, args, kwargs), count, start_method=start_method)
        return {index: pickle.loads(Path(folder, str(index)).read_bytes()) for index in range(count)}


def _save_result(index: int, folder: str, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
    Path(folder, str(index)).write_bytes(pickle.dumps(_moving.to_cpu(fn(*args, **kwargs))))
