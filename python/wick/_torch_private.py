"""Every private PyTorch name that Wick uses; tests/test_torch_private.py checks what each must do.

Names from Dynamo and AOTAutograd are imported inside functions: loading those takes a second, which a
program that uses only the device should not pay.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

OpOverload = torch._ops.OpOverload


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


@contextmanager
def plain_dispatch(*, with_modes: bool = False) -> Iterator[None]:
    """Ops run as in a fresh thread: whatever dispatch, autocast, transform or mode is under way is set aside.

    `with_modes` lets the dispatch mode on top of the stack see them.
    """
    key, key_set = torch._C.DispatchKey, torch._C.DispatchKeySet
    included = key_set(key.BackendSelect) | key_set(key.ADInplaceOrView)
    excluded = key_set(key.AutocastCPU) | key_set(key.PythonDispatcher)
    if with_modes:
        included |= key_set(key.Python)
    else:
        excluded |= key_set(key.Python) | key_set(key.PythonTLSSnapshot)
    with (
        torch.inference_mode(False),
        torch._C._ForceDispatchKeyGuard(included, excluded),
        torch._C.DisableTorchFunction(),
    ):
        yield
