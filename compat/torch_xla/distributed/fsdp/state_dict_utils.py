"""Joining the replicas' checkpoints into one that the unwrapped model loads."""

import glob
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def consolidate_sharded_state_dicts(
    state_dict_list: Sequence[Mapping[str, Tensor]], shard_metadata: Mapping[str, Any]
) -> dict[str, Tensor]:
    """`state_dict_list` is in the order of the ranks. Buffers are the first replica's."""
    if len(state_dict_list) != shard_metadata["world_size"]:
        raise ValueError(
            f"expected {shard_metadata['world_size']} state dicts, but got {len(state_dict_list)}"
        )
    state = dict(state_dict_list[0])
    for name, facts in shard_metadata.get("buffer_info", {}).items():
        if name in state:
            state[name] = state[name].to(facts["_orig_dtype"])
    for path, shards in shard_metadata["shard_info"].items():
        prefix = f"{path}." if path else ""
        for name, facts in shards.items():
            joined, shape = torch.cat([each[prefix + name] for each in state_dict_list]), facts["_orig_size"]
            state[prefix + facts["_orig_name"]] = joined.flatten()[: math.prod(shape)].view(shape)
            del state[prefix + name]
    for flat_name, (names, shapes, counts) in shard_metadata["flatten_info"].items():
        for name, shape, part in zip(names, shapes, state.pop(flat_name).split(counts), strict=True):
            state[f"{flat_name.rpartition('.')[0]}.{name}"] = part.view(shape)
    return {re.sub(r"(_fsdp_wrapped_module|_fpw_module)\.", "", name): value for name, value in state.items()}


def consolidate_sharded_model_checkpoints(
    ckpt_prefix: str, ckpt_suffix: str = "*.pth", save_path: str = "", save_model: bool = True
) -> tuple[dict[str, Tensor], str | None]:
    """Each file that the prefix and the suffix match holds a replica's "model" and "shard_metadata".

    Returns the whole state dict, and the path of the file that now holds it as "model", if one was written.
    """
    pattern, target = ckpt_prefix + ckpt_suffix, save_path or f"{ckpt_prefix}_consolidated.pth"
    files = [torch.load(path, map_location="cpu") for path in glob.glob(pattern) if path != target]
    if not files:
        raise FileNotFoundError(f"no checkpoint matches {pattern}")
    files.sort(key=lambda file: file["shard_metadata"]["rank"])
    metadata, ranks = files[0]["shard_metadata"], [file["shard_metadata"]["rank"] for file in files]
    if ranks != [*range(metadata["world_size"])]:
        raise ValueError(f"{pattern} has the ranks {ranks}, but needs each of {metadata['world_size']} once")
    state = consolidate_sharded_state_dicts([file["model"] for file in files], metadata)
    if save_model:
        torch.save({"model": state}, target)
    return state, target if save_model else None
