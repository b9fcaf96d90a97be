"""What a training loop calls: devices, steps, collectives, checkpoints."""

import io
import os
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TextIO

import torch

from torch_xla import _channels, _collectives, _devices, _moving, _random, _steps, runtime
from torch_xla._collectives import Groups
from torch_xla.utils.utils import getenv_as
from wick import _device, _native

REDUCE_SUM, REDUCE_MUL, REDUCE_AND, REDUCE_OR, REDUCE_MIN, REDUCE_MAX = _collectives.REDUCTIONS

all_gather = _collectives.all_gather
all_reduce = _collectives.all_reduce
all_to_all = _collectives.all_to_all
collective_broadcast = _collectives.collective_broadcast
collective_permute = _collectives.collective_permute
reduce_scatter = _collectives.reduce_scatter
recv = _channels.recv
send = _channels.send

add_step_closure = _steps.add_step_closure
mark_step = _steps.sync

fork_rng = _random.fork_rng
get_rng_state = _random.get_rng_state
set_rng_state = _random.manual_seed

get_local_ordinal = runtime.local_ordinal
is_xla_tensor = _moving.is_xla_tensor
_maybe_convert_to_cpu = _moving.to_cpu

Device = torch.device | str

# Devices and replicas


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    return _devices.device(n)


def get_xla_supported_devices(devkind: str | None = None, max_devices: int | None = None) -> list[str]:
    if isinstance(devkind, int):  # the latest releases have no `devkind`
        devkind, max_devices = None, devkind
    devices = _devices.devices() if devkind in (None, runtime.device_type()) else []
    return [str(device) for device in devices[: max_devices or None]]


def xla_real_devices(devices: Sequence[Device] | None = None) -> list[str]:
    return [_devices.real_devices()[_index(device)] for device in devices or _devices.devices()]


def _index(device: Device) -> int:
    named = torch.device(device)
    if named.type != "xla":
        raise RuntimeError(f"Invalid device format: {device} is no xla device")
    return _devices.device(named.index).index


def xla_device_hw(device: Device) -> str:
    return xla_real_devices([device])[0].partition(":")[0]


def xla_device_kind(device: Device | None = None) -> str:
    return xla_device_hw(device or xla_device()).lower()


def set_replication(device: Device, devices: Sequence[Device] | None) -> None:
    """Checks its arguments, and no more: the replicas are always the job's processes."""
    xla_real_devices([device, *(devices or ())])


def get_ordinal(defval: int = 0) -> int:
    return runtime.global_ordinal()


def xrt_world_size(defval: int = 1) -> int:
    return runtime.world_size()


def is_master_ordinal(local: bool = True) -> bool:
    return (runtime.local_ordinal() if local else runtime.global_ordinal()) == 0


def master_print(*args: object, fd: TextIO | None = None, local: bool = False, flush: bool = False) -> None:
    if is_master_ordinal(local):
        print(*args, file=fd or sys.stdout, flush=flush)


def get_memory_info(device: Device | None = None) -> dict[str, int]:
    """What Wick holds in this process, now and at most, and the machine's memory."""
    used, peak = _native.pool_bytes_in_use(), _native.pool_most_bytes_in_use()
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {"bytes_used": used, "bytes_limit": limit, "peak_bytes_used": peak}


# Steps


def wait_device_ops(devices: Sequence[str] = ()) -> None:
    """Waits for the programs that have started. A barrier has always waited for its own, so there is none."""


def unlazy(tensors: Iterable[torch.Tensor]) -> None:
    _device.materialize(tensors)


def optimization_barrier_(tensors: Iterable[torch.Tensor]) -> None:
    """Keeps the compiler from moving work across this point, by computing the tensors here."""
    with _collectives.by_necessity():
        _device.materialize(tensors)


def _fetch_gradients(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return [parameter.grad.detach() for parameter in parameters if parameter.grad is not None]


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True
) -> None:
    """Sums the gradients over the replicas, or within `groups`, and divides them by the world's size."""
    if (count := runtime.world_size()) > 1:
        all_reduce(REDUCE_SUM, _fetch_gradients(optimizer), 1 / count, groups)


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: Mapping[str, Any] | None = None,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    reduce_gradients(optimizer, groups)
    loss = optimizer.step(**(optimizer_args or {}))
    if barrier:
        mark_step()
    return loss


def broadcast_master_param(model: torch.nn.Module) -> None:
    collective_broadcast([*model.parameters(), *model.buffers()])
    mark_step()


class RateTracker:
    """Items a second: `rate` since it was last called, smoothed, and `global_rate` since the start."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        default = getenv_as("RATE_TRACKER_SMOOTHING", float, 0.4)
        self._inertia: float = default if smooth_factor is None else smooth_factor
        self._start = self._last_time = time.perf_counter()
        self._total = self._last_total = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        self._total += count

    def rate(self) -> float:
        now = time.perf_counter()
        latest = (self._total - self._last_total) / (now - self._last_time)
        self._rate = latest if self._rate is None else latest + self._inertia * (self._rate - latest)
        self._last_time, self._last_total = now, self._total
        return self._rate

    def global_rate(self) -> float:
        return self._total / (time.perf_counter() - self._start)


# Data outside of programs


def send_cpu_data_to_device(datas: Any, device: Device, input_sharding: Any = None) -> Any:
    """A copy of nested data with its CPU tensors on the device. A lone tensor comes back in a list."""
    return _moving.to_device([datas] if isinstance(datas, torch.Tensor) else datas, device, input_sharding)


def save(data: Any, file_or_path: Any, master_only: bool = True, global_master: bool = False) -> None:
    """`torch.save` with CPU tensors; by default on each machine's first replica alone."""
    writes = not master_only or is_master_ordinal(local=not global_master)
    data = _moving.to_cpu(data, convert=writes)
    if writes:
        torch.save(data, file_or_path)


def rendezvous(tag: str, payload: bytes = b"", replicas: Collection[int] | None = ()) -> list[bytes]:
    """Ends the step, waits for all replicas, and returns the payload of each."""
    if replicas and len(replicas) != runtime.world_size():
        raise ValueError(f"all {runtime.world_size()} replicas must join a rendezvous, not only {replicas}")
    if not isinstance(payload, bytes):
        raise TypeError(f"`payload` must be bytes, not {type(payload).__name__}")
    mark_step()
    return _collectives.exchange(payload)


def xla_rendezvous(
    payload: bytes = b"", ordinals: Collection[int] | None = None, tag: str | None = None
) -> list[bytes]:
    return rendezvous(tag or "", payload, ordinals)


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    """`reduce_fn` of the list of every replica's `data`, with tensors on the CPU."""
    torch.save(_moving.to_cpu(data), buffer := io.BytesIO())
    parts = rendezvous(tag, buffer.getvalue())
    # The replicas run one program, and trust one another as torch.distributed's object collectives do.
    return reduce_fn([torch.load(io.BytesIO(part), weights_only=False) for part in parts])


def do_on_ordinals(
    target: Callable[..., Any], data: Sequence[Any] = (), ordinals: Collection[int] = (0,)
) -> Any:
    runs = runtime.global_ordinal() in ordinals
    data = _moving.to_cpu(data, convert=runs)
    result = target(*data) if runs else None
    rendezvous("do_on_ordinals")
    return result
