"""Sharded checkpoints. PyTorch's default planners already go through Wick's tensors shard by shard."""

import os
import shutil
import signal
import threading
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import DefaultLoadPlanner as SPMDLoadPlanner
from torch.distributed.checkpoint import DefaultSavePlanner as SPMDSavePlanner

from wick import spmd
from wick._patches import Patch
from wick.spmd import _devices

__all__ = ["CheckpointManager", "SPMDLoadPlanner", "SPMDSavePlanner", "prime_optimizer"]


def prime_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Takes a step with gradients of zero, so that there is state to load into. Weight decay still acts."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


class CheckpointManager:
    """A folder with a checkpoint for some steps, each in a subfolder that is named after its step.

    Every process makes the same calls. With `max_to_keep`, the checkpoints written longest ago are deleted.
    With `chkpt_on_preemption`, SIGTERM to any process does not end it, but makes the next step one to save.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        save_interval: int,
        max_to_keep: int = 0,
        max_pending_async: int = 1,
        num_of_threads: int = 1,
        process_group: dist.ProcessGroup | None = None,
        chkpt_on_preemption: bool = True,
    ) -> None:
        if "://" in os.fspath(path):
            raise ValueError(f"checkpoints go to a folder that is mounted, and {os.fspath(path)} is a URL")
        if save_interval < 1 or max_to_keep < 0:
            raise ValueError("save_interval must be positive, and max_to_keep must not be negative")
        self.base_path, self.save_interval, self.max_to_keep = Path(path), save_interval, max_to_keep
        self.chkpt_on_preemption, self._group = chkpt_on_preemption, process_group
        self._is_signalled = False
        self._preempted_step: int | None = None
        if chkpt_on_preemption and threading.current_thread() is threading.main_thread():
            Patch.PREEMPTION.call(signal.signal, signal.SIGTERM, self._note_signal)

    def _note_signal(self, *_: object) -> None:
        self._is_signalled = True

    def reached_preemption(self, step: int) -> bool:
        if self._preempted_step is None:
            signalled = torch.tensor(int(self._is_signalled), device="cpu")
            if dist.is_initialized():
                dist.all_reduce(signalled, dist.ReduceOp.MAX, self._group)
            self._preempted_step = step if signalled else None
        return step == self._preempted_step

    def should_save(self, step: int) -> bool:
        return (self.chkpt_on_preemption and self.reached_preemption(step)) or step % self.save_interval == 0

    def _indexes(self) -> list[Path]:
        """A checkpoint has its index once it is whole."""
        return [path for path in self.base_path.glob("*/.metadata") if path.parent.name.isdecimal()]

    def all_steps(self) -> list[int]:
        return sorted(int(path.parent.name) for path in self._indexes())

    def save(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        if not (self.should_save(step) or force):
            return False
        folder = self.base_path / str(step)
        spmd.save(state_dict, folder)
        if self.max_to_keep and _devices.local_devices()[0] == 0:
            others = [path for path in self._indexes() if path.parent != folder]
            others.sort(key=lambda path: (path.stat().st_mtime_ns, int(path.parent.name)), reverse=True)
            for path in others[self.max_to_keep - 1 :]:
                path.unlink()
                shutil.rmtree(path.parent)
        _devices.agree("finish deleting checkpoints")
        return True

    # Writing from a thread would need a copy of the state, and would take a core from the training.
    save_async = save

    def join(self) -> None:
        """Every save is done when it returns."""

    def restore(self, step: int, state_dict: dict[str, Any]) -> None:
        if step not in self.all_steps():
            raise ValueError(f"there is no checkpoint of step {step}, only of {self.all_steps()}")
        spmd.load(state_dict, self.base_path / str(step))
