"""PyTorch/XLA's interface, on Wick. Importing it registers Wick's device under the name "xla"."""

from torch_xla import _setup

_setup.prepare()

from torch_xla import _XLAC, experimental, runtime  # noqa: E402
from torch_xla._devices import device, device_count, devices, real_devices  # noqa: E402
from torch_xla._processes import launch  # noqa: E402
from torch_xla._random import manual_seed  # noqa: E402
from torch_xla._steps import compile, step, sync  # noqa: E402
from torch_xla.core import xla_model as xm  # noqa: E402
from torch_xla.distributed import xla_backend as _xla_backend  # noqa: E402, F401  (registers it)
from torch_xla.version import __version__  # noqa: E402

__all__ = [
    "_XLAC",
    "__version__",
    "compile",
    "device",
    "device_count",
    "devices",
    "experimental",
    "launch",
    "manual_seed",
    "real_devices",
    "runtime",
    "step",
    "sync",
    "xm",
]
