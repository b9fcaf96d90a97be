"""Sharding by annotations, over `wick.spmd`."""

from torch_xla.distributed.spmd import xla_sharding
from torch_xla.distributed.spmd.xla_sharding import *  # noqa: F403
from torch_xla.experimental import dynamo_mark_sharding  # noqa: F401  (defines the op)

__all__ = xla_sharding.__all__
