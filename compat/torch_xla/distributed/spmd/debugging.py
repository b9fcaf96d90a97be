"""Pictures of shardings. They are plain text, so the options for colours and sizes change nothing."""

import re

import torch

from torch_xla.distributed.spmd.xla_sharding import unwrap_sharded_tensor
from wick import spmd
from wick.spmd import _picture

_TILED = re.compile(r"\{devices=\[([\d,]+)\]([\d,]+)( last_tile_dim_replicate)?\}")


def visualize_tensor_sharding(t: torch.Tensor, **_: object) -> str:
    picture = spmd.draw_sharding(unwrap_sharded_tensor(t))
    print(picture)
    return picture


def visualize_sharding(sharding: str, **_: object) -> str:
    """Takes a sharding as text, and draws it on a tensor with one element for each tile."""
    if sharding == "{replicated}":
        parsed = spmd.Sharding((1,), tuple(range(spmd.device_count())))
    elif match := _TILED.fullmatch(sharding):
        tiles, devices = (tuple(map(int, numbers.split(","))) for numbers in match.groups()[:2])
        parsed = spmd.Sharding(tiles[:-1] if match[3] else tiles, devices)
    else:
        raise ValueError(f"expected a sharding such as '{{devices=[2,2]0,1,2,3}}', not {sharding!r}")
    picture = _picture.draw(parsed, parsed.tiles)
    print(picture)
    return picture
