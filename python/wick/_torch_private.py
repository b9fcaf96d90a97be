"""Every private PyTorch name that Wick uses; tests/test_torch_private.py checks what each must do.

Names from Dynamo and AOTAutograd are imported inside functions: loading those takes a second, which a
program that uses only the device should not pay.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

OpOverload = torch._ops.OpOverload


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


@contextmanager
def plain_dispatch() -> Iterator[None]:
    """Ops run as in a fresh thread: any dispatch, autocast, transform or mode under way is set aside."""
    with _dispatch_state(uses_python=False):
        yield


@contextmanager
def _dispatch_state(uses_python: bool) -> Iterator[None]:
    key, key_set = torch._C.DispatchKey, torch._C.DispatchKeySet
    included = key_set(key.BackendSelect) | key_set(key.ADInplaceOrView)
    excluded = key_set(key.AutocastCPU) | key_set(key.PythonDispatcher)
    if uses_python:
        included |= key_set(key.Python)
    else:
        excluded |= key_set(key.Python) | key_set(key.PythonTLSSnapshot)
    with (
        torch.inference_mode(False),
        torch._C._ForceDispatchKeyGuard(included, excluded),
        torch._C.DisableTorchFunction(),
    ):
        yield


class _Interceptor:
    """The least that PyTorch takes for a dispatch mode. A TorchDispatchMode would import Dynamo."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with plain_dispatch():
            return self._handler(op, args, kwargs or {})


@contextmanager
def intercepted(handler: Callable[..., Any]) -> Iterator[None]:
    """Every op that is not a composite goes to `handler(op, args, kwargs)` instead of a kernel."""
    with _dispatch_state(uses_python=True):
        torch._C._push_on_torch_dispatch_stack(_Interceptor(handler))  # type: ignore[arg-type]
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)


class _Placeholder(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        return NotImplemented


def placeholder_tensor(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """A CPU tensor without memory, for use under `intercepted`."""
    return torch.Tensor._make_wrapper_subclass(
        _Placeholder, shape, strides, dtype=dtype, device=torch.device("cpu")
    )


def decomposition_of(op: OpOverload) -> Callable[..., Any]:
    """An aten op in terms of simpler ops and prims, or a prim in terms of aten ops."""
    function: Callable[..., Any] = (
        op.impl_aten if op.namespace == "prims" else torch._decomp.decomposition_table[op]  # type: ignore
    )
    return function
