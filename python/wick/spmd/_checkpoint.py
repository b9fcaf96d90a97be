"""Checkpoints that are replaced in one step, in the format of `torch.distributed.checkpoint`."""

import contextlib
import dataclasses
import os
import pickle
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from wick import _device
from wick.spmd import _devices

_INDEX = ".metadata"
# Saves take turns between these two folders, and the index names the one that is whole.
_FOLDERS = ("shards-0", "shards-1")


def save(state: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Saves modules, optimizers, tensors and plain values in a folder. Every process writes its own shards.

    The checkpoint that was there stays whole until the new one is.
    """
    from torch.distributed import checkpoint

    folder = Path(path)
    _device.sync()
    _devices.agree("save")
    fresh, stale = _FOLDERS if _FOLDERS[0] not in _folders_in_use(folder) else reversed(_FOLDERS)
    writer = checkpoint.FileSystemWriter(folder / fresh, per_thread_copy_ahead=0)
    with _plain_errors("save", folder):
        index = checkpoint.save(state, storage_writer=writer, no_dist=not _devices.is_shared())
    if _devices.local_devices()[0] == 0:
        index.storage_data = {
            key: dataclasses.replace(place, relative_path=f"{fresh}/{place.relative_path}")
            for key, place in index.storage_data.items()
        }
        _publish(index, folder / fresh / _INDEX, folder / _INDEX)
        shutil.rmtree(folder / stale, ignore_errors=True)
    _devices.agree("finish saving")


def _read_index(folder: Path) -> Any:
    from torch.distributed.checkpoint import FileSystemReader

    return FileSystemReader(folder).read_metadata()


def _folders_in_use(folder: Path) -> set[str]:
    if not (folder / _INDEX).exists():
        return set()
    return {Path(place.relative_path).parts[0] for place in _read_index(folder).storage_data.values()}


def _publish(index: Any, draft: Path, target: Path) -> None:
    with draft.open("wb") as file:
        pickle.dump(index, file)
        file.flush()
        os.fsync(file.fileno())
    _flush_folder(draft.parent)
    draft.replace(target)
    _flush_folder(target.parent)


def _flush_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def load(state: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Loads a checkpoint into what `state` holds, however it was sharded then and is now.

    Every process reads only its own shards. An optimizer need not have taken a step.
    """
    from torch.distributed import checkpoint

    folder = Path(path)
    if not (folder / _INDEX).is_file():
        raise FileNotFoundError(f"there is no checkpoint in {folder}")
    index = _read_index(folder)
    _devices.agree("load")
    optimizers = {name: item for name, item in state.items() if isinstance(item, torch.optim.Optimizer)}
    filled = state | {name: _room_for(name, optimizer, index) for name, optimizer in optimizers.items()}
    with _plain_errors("load", folder):
        checkpoint.load(filled, checkpoint_id=folder, no_dist=not _devices.is_shared())
    for name, optimizer in optimizers.items():
        loaded = filled.pop(name)
        optimizer.load_state_dict(
            loaded | {"state": {int(key): item for key, item in loaded["state"].items()}}
        )
    state.update(filled)


def _room_for(name: str, optimizer: torch.optim.Optimizer, index: Any) -> dict[str, Any]:
    """A state dict with the saved entries. A tensor with its parameter's shape gets that one's sharding."""
    from torch.distributed.checkpoint.metadata import TensorStorageMetadata

    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    room: dict[str, Any] = {"state": {}, "param_groups": optimizer.state_dict()["param_groups"]}
    for key, (owner, *place) in index.planner_data.items():
        saved = index.state_dict_metadata[key]
        if owner != name or len(place) != 3:
            continue
        if place[0] == "param_groups" and place[1] < len(room["param_groups"]):
            room["param_groups"][place[1]].setdefault(place[2], None)  # such as a scheduler's initial_lr
        elif place[0] == "state":
            if int(place[1]) >= len(parameters):
                raise ValueError(
                    f"the checkpoint's {name!r} has more than the optimizer's {len(parameters)} parameters"
                )
            is_tensor = isinstance(saved, TensorStorageMetadata)
            item = _zeros(saved, parameters[int(place[1])]) if is_tensor else None
            room["state"].setdefault(place[1], {})[place[2]] = item
    return room


def _zeros(saved: Any, parameter: torch.Tensor) -> torch.Tensor:
    if saved.size != parameter.shape or parameter.dim() == 0:
        return torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu")
    return torch.zeros_like(parameter, dtype=saved.properties.dtype)


@contextlib.contextmanager
def _plain_errors(action: str, folder: Path) -> Iterator[None]:
    """PyTorch wraps every failure in a BaseException, and warns whenever there is one process."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is|Detected an existing checkpoint")
            yield
    except RuntimeError as error:  # from the process group
        raise RuntimeError(
            f"could not {action} the checkpoint in {folder} with the other processes: {error}"
        ) from error
    except CheckpointException as wrapper:
        rank, (cause, _) = next(iter(wrapper.failures.items()))
        if not isinstance(cause, Exception):
            raise cause from None
        raise RuntimeError(
            f"process {rank} could not {action} the checkpoint in {folder}: {cause}"
        ) from wrapper
