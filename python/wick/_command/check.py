"""`wick check`."""

import os
import platform
from argparse import Namespace
from importlib.metadata import version
from importlib.util import find_spec

from wick import _native
from wick._command.terminal import show

# docs/settings.md says what each does.
VARIABLES = tuple(
    f"WICK_{name}"
    for name in ("AMX", "CHECK", "CUDA", "DEBUG", "DISABLE_PASSES", "ISA", "JIT", "NUM_DEVICES", "TIMEOUT")
)


def check(_: Namespace) -> int:
    given = {name: value for name, value in sorted(os.environ.items()) if name.startswith("WICK_")}
    if unknown := given.keys() - VARIABLES:
        raise ValueError(f"there is no setting {min(unknown)}; the settings are {', '.join(VARIABLES)}")
    rows = {
        "Wick": version("torch-wick"),
        "PyTorch": "not installed, so Wick only runs saved models",
        "Python": f"{platform.python_version()} on {platform.machine()}",
        "ISA": f"{_native.current_isa()} (this processor has {', '.join(_native.supported_isas())})",
        "Threads": len(os.sched_getaffinity(0)),
        "Settings": " ".join(f"{name}={value}" for name, value in given.items()) or "the defaults",
    }
    if has_torch := find_spec("torch") is not None:
        import torch

        from wick._command import self_test

        rows.update(PyTorch=torch.__version__, Threads=torch.get_num_threads())
    for title, text in rows.items():
        show(f"{title:10}{text}")
    return int(has_torch and not self_test.passes())
