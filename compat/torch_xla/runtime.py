"""Where this process stands among the devices and processes of a job.

A process that `launch`, `spawn` or `torchrun` started is one replica, and owns one device.
"""

import os
import socket
import warnings

from torch_xla.utils.utils import check_env_flag, getenv_as


def _count(name: str, default: int) -> int:
    count: int = getenv_as(name, int, default)
    if count < 1:
        raise ValueError(f"{name} must be at least 1, not {count}")
    return count


def device_type() -> str:
    return "CPU"


def set_device_type(pjrt_device: str) -> None:
    if pjrt_device != device_type():
        raise ValueError(f"Wick runs on CPUs: the device type is 'CPU', and cannot be {pjrt_device!r}")


def using_pjrt() -> bool:
    return True


def is_bf16_supported() -> bool:
    return True


def use_spmd(auto: bool = False) -> None:
    """Presents all devices as one, over which `torch_xla.distributed.spmd` shards tensors."""
    if auto:
        warnings.warn("Wick does not shard automatically: only mark_sharding splits tensors", stacklevel=2)
    os.environ["XLA_USE_SPMD"] = "1"


def is_spmd() -> bool:
    return check_env_flag("XLA_USE_SPMD")


def process_count() -> int:
    return _count("WORLD_SIZE", 1)


def process_index() -> int:
    return int(getenv_as("RANK", int, 0))


def local_process_count() -> int:
    return _count("LOCAL_WORLD_SIZE", 1)


def host_index() -> int:
    return process_index() // local_process_count()


def addressable_runtime_device_count() -> int:
    if process_count() > 1:
        return 1
    return _count("WICK_NUM_DEVICES", _count("CPU_NUM_DEVICES", 1))


def global_runtime_device_count() -> int:
    return process_count() * addressable_runtime_device_count()


def addressable_device_count() -> int:
    return 1 if is_spmd() else addressable_runtime_device_count()


def local_device_count() -> int:
    return local_process_count() * addressable_device_count()


def global_device_count() -> int:
    return 1 if is_spmd() else global_runtime_device_count()


def world_size() -> int:
    """The number of replicas. Under SPMD the whole job is one."""
    return 1 if is_spmd() else process_count()


def global_ordinal() -> int:
    return 0 if is_spmd() else process_index()


def local_ordinal() -> int:
    return 0 if is_spmd() else int(getenv_as("LOCAL_RANK", int, 0))


def get_master_ip() -> str:
    return socket.gethostbyname(os.environ.get("MASTER_ADDR", "127.0.0.1"))


def runtime_device_attributes(device: str) -> dict[str, object]:
    return {"name": f"CPU:{str(device).partition(':')[2] or 0}"}


def global_runtime_device_attributes() -> list[dict[str, object]]:
    return [runtime_device_attributes(f"CPU:{index}") for index in range(global_runtime_device_count())]


def initialize_cache(path: str | os.PathLike[str], readonly: bool = False) -> None:
    """Wick compiles a program in milliseconds, so it keeps none on disk, and writes nothing to `path`."""
