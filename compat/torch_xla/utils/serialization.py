"""Saving nested data with CPU tensors, and loading it."""

from typing import Any

import torch

from torch_xla.core import xla_model as xm
from torch_xla.utils.utils import for_each_instance_rewrite


class TensorReference:
    """PyTorch/XLA's `save` writes each tensor to a file of its own, and leaves one of these in its place."""

    tid: int


def save(data: Any, path: str, master_only: bool = True, global_master: bool = False) -> None:
    xm.save(data, path, master_only, global_master)


def load(path: str) -> Any:
    def read(reference: TensorReference) -> Any:
        return torch.load(f"{path}.tensors/tensor_{int(reference.tid)}.pt")

    with torch.serialization.safe_globals([TensorReference]):
        data = torch.load(path)
    return for_each_instance_rewrite(data, lambda item: isinstance(item, TensorReference), read)
