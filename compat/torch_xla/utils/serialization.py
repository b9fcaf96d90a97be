"""Saving nested data with CPU tensors, and loading it."""

from typing import Any

import torch

from torch_xla.core import xla_model as xm


def save(data: Any, path: str, master_only: bool = True, global_master: bool = False) -> None:
    xm.save(data, path, master_only, global_master)


def load(path: str) -> Any:
    return torch.load(path)
