"""Sharding: write a program for one device, mark how a few tensors are split, and the compiler does the rest.

docs/sharding.md is the manual.
"""

from wick.spmd import _chunks
from wick.spmd._checkpoint import load, save
from wick.spmd._devices import device_count
from wick.spmd._marks import clear_sharding, mark_sharding
from wick.spmd._mesh import Mesh
from wick.spmd._sharding import Shard, Sharding
from wick.spmd._shards import draw_sharding, local_shards, sharding_of

__all__ = [
    "Mesh",
    "Shard",
    "Sharding",
    "clear_sharding",
    "device_count",
    "draw_sharding",
    "load",
    "local_shards",
    "mark_sharding",
    "save",
    "sharding_of",
]

_chunks.install()
