"""The `xla` backend of `torch.distributed`, which is Gloo, and the `xla://` rendezvous."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torch_xla import _processes, runtime
from wick._patches import Patch


class _ByBackend(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, dist.ProcessGroup) and dist.get_backend(instance) == "xla"


class ProcessGroupXla(metaclass=_ByBackend):
    """For `isinstance`: a process group with the `xla` backend."""


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def _meet(url: str, timeout: timedelta | None = None, **_: Any) -> Iterator[tuple[dist.Store, int, int]]:
    store = _processes.store(timeout or _processes.timeout())
    # Each call gets keys of its own, so that a group can be destroyed and made again.
    count = runtime.process_count()
    meeting = (store.add("torch_xla/meetings", 1) - 1) // count
    yield dist.PrefixStore(f"torch_xla/meeting {meeting}", store), runtime.process_index(), count


# Wick's collectives on device tensors call the group's CPU backend.
Patch.XLA_GROUP.call(dist.Backend.register_backend, "xla", _create, devices=["cpu"])
Patch.XLA_GROUP.call(dist.register_rendezvous_handler, "xla", _meet)
