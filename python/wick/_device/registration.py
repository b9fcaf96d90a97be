"""Making the device known to PyTorch, without changing what CPU programs do."""

import threading

import torch

from wick import _native
from wick import _torch_private as private
from wick._debug import startup
from wick._device import (
    autocast,
    collectives,
    generator,
    hub_kernels,
    identity,
    kernels,
    module,
    pinning,
    recipes,
    storages,
    training,
    transfers,
)

_ORIGINS = {
    "wick": "wick.device() chose it; use that alone, or in place of it the other interface.",
    "lazy": 'wick.lazy chose it; use torch.device("lazy").',
    "xla": "Importing torch_xla chose it; use torch_xla.device(). Transformers and Accelerate import "
    "torch_xla wherever it is installed, unless USE_TORCH_XLA=0 is set.",
}

_lock = threading.Lock()
_libraries: list[torch.library.Library] = []  # kernels last as long as their library
_registered: torch.device | None = None


def register(name: str | None = None) -> torch.device:
    """The device, registered as `name` if this is the first call. A process has room for one name."""
    global _registered
    with _lock:
        if _registered is None:
            with private.plain_dispatch():
                _registered = _register(name or "wick")
    if name not in (None, _registered.type):
        raise RuntimeError(
            f"the device is already registered as {_registered.type!r}, so it cannot be {name!r} too: "
            f"a process has room for one name. {_ORIGINS.get(_registered.type, '')}"
        )
    return _registered


def _register(name: str) -> torch.device:
    if taken := private.private_device_name():
        raise RuntimeError(f"PyTorch has room for one custom device in a process, and {taken!r} has taken it")
    startup.start()
    training.keep_backward_on_the_calling_thread()
    _native.device_start(
        torch.get_num_threads,
        torch.get_default_dtype,
        recipes.describe_failure,
        generator.draw_seed,
        torch.Generator,
        (type(None), torch.dtype, torch.device, torch.layout, torch.memory_format, str),
    )
    private.claim_private_device(name, module)
    device = identity.adopt_name(name)
    module.manual_seed(torch.initial_seed())

    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend((aten, everything))
    kernels.install(aten, everything)
    autocast.install(aten, everything, name)
    _libraries.append(torch.library.Library("c10d", "IMPL"))
    collectives.install(_libraries[-1])
    pinning.install(aten)
    storages.install()
    hub_kernels.install(name)
    private.prepare_printed_tensors(transfers.readable)
    training.end_steps_with_a_barrier()
    return device
