"""What `torch.compile(...).aot_compile` saves and loads.

Dynamo's trace takes seconds and Wick's compile little, so the file holds Dynamo's graph, in PyTorch's form.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.fx import GraphModule

from wick import _torch_private as private

Run = Callable[..., Any]
Backend = Callable[[GraphModule, Sequence[Any]], Run]


class Savable:
    """`trace` is a pickle, or what kept the graph from becoming one. `backend` is pickled by its name."""

    def __init__(self, backend: Backend, trace: bytes | Exception, run: Run | None = None) -> None:
        self._backend, self._trace, self._run = backend, trace, run

    @classmethod
    def compile(cls, backend: Backend, module: GraphModule, examples: Sequence[Any]) -> Self:
        trace: bytes | Exception
        try:
            trace = private.pickled_trace(module, examples)  # before the backend rewrites it
        except Exception as error:  # It matters only if the function is saved.
            trace = error
        with private.compiling_ahead(cls):
            return cls(backend, trace, backend(module, examples))

    def __call__(self, *arguments: Any) -> Any:
        return (self._run or torch.compiler.disable(self._load)(arguments))(*arguments)

    def _load(self, arguments: Sequence[Any]) -> Run:
        """Waits for the first call, since the guards have then found grad mode and autocast to be right."""
        assert isinstance(self._trace, bytes)
        with private.compiling_ahead(type(self)):
            if self._run is None:
                with private.unpickled_trace(self._trace, arguments) as (module, examples):
                    self._run = self._backend(module, examples)
        return self._run

    # Dynamo's SerializableCallable

    @classmethod
    def serialize_compile_artifacts(cls, function: Self) -> bytes:
        if isinstance(cause := function._trace, Exception):
            raise RuntimeError(f"wick: PyTorch cannot pickle this function's graph: {cause}") from cause
        return pickle.dumps((function._backend, function._trace))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Self:
        return cls(*pickle.loads(data))
