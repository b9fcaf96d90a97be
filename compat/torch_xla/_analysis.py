"""Why a program ran, and the reports that environment variables ask for."""

import contextlib
import inspect
import os
import sys
import threading
from collections.abc import Iterator

import torch

import wick
from torch_xla import runtime
from torch_xla.utils.utils import check_env_flag, getenv_as
from wick._device import capture, instrumentation

USER_SYNC = "user torch_xla.sync"
USER_READ = "most likely user code trying to access tensor value before torch_xla.sync"
USERS_OWN = (USER_SYNC, USER_READ)
LOADER = "torch_xla.sync in parallel loader at step end"
STEP_TRACE = "torch_xla.sync when exiting a profiler StepTrace region"
BEFORE_REGION = "torch_xla.compile clear the pending graph prior calling the target function"
REGION = "torch_xla.compile"
DYNAMO_INPUTS = "torch_xla.sync when dynamo processing input graphs"
COMPILED = "dynamo is executing a compiled program"
COLLECTIVE = "a collective needs its inputs"
OPTIMIZER = "the end of an optimizer's step"

# By the outermost of Wick's files that led to the barrier.
_CAUSES = {
    "": "an automatic barrier",
    "_device/__init__.py": USER_SYNC,
    "_device/transfers.py": USER_READ,
    "_device/fallback.py": "an op that falls back to PyTorch needs its inputs",
    "_device/collectives.py": COLLECTIVE,
    "_device/training.py": OPTIMIZER,
    "_device/lowered_calls.py": COMPILED,
    "_compile/graphs.py": COMPILED,
    "_compile/segment.py": COMPILED,
}
_GO_BETWEENS = ("_device/kernels.py", "_torch_private.py")
_WICK, _TORCH, _LAYER = (os.path.dirname(file) + os.sep for file in (wick.__file__, torch.__file__, __file__))
_HIDDEN = (_WICK, _TORCH, _LAYER, contextlib.__file__)

_this_thread = threading.local()


@contextlib.contextmanager
def caused_by(reason: str, graph_name: str = "") -> Iterator[None]:
    outer = getattr(_this_thread, "given", None)
    _this_thread.given = reason, graph_name
    try:
        yield
    finally:
        _this_thread.given = outer


def cause() -> str:
    """For a listener of the device's programs: why the program ran."""
    if given := getattr(_this_thread, "given", None):
        return str(given[0])
    frame, outermost = inspect.currentframe(), ""
    while frame and frame.f_code.co_name != "_note_program":
        frame = frame.f_back
    while (frame := frame and frame.f_back) and frame.f_code.co_filename.startswith(_WICK):
        if (file := frame.f_code.co_filename.removeprefix(_WICK)) not in _GO_BETWEENS:
            outermost = file
    return _CAUSES.get(outermost, f"wick/{outermost} needs a value")


def user_frames() -> list[str]:
    frames = [frame for frame in capture.describe_frames() if not frame.partition("(")[2].startswith(_HIDDEN)]
    return frames[: getenv_as("PT_XLA_DEBUG_MAX_FRAME", int, 8)]


def start() -> None:
    if _level():
        instrumentation.listeners.append(_explain)


def _level() -> int:
    return int(getenv_as("PT_XLA_DEBUG_LEVEL", int, 2 if check_env_flag("PT_XLA_DEBUG") else 0))


def _explain(program: instrumentation.Program) -> None:
    if runtime.process_index() != 0 or instrumentation.is_eager():
        return
    kinds = ["Compilation"] * program.compiled + ["Execution"] * (_level() > 1)
    text = "".join(_analysis(kind, program) for kind in kinds)
    if path := os.environ.get("PT_XLA_DEBUG_FILE"):
        with open(path, "a") as file:
            file.write(text)
    else:
        sys.stderr.write(text)


def _analysis(kind: str, program: instrumentation.Program) -> str:
    _, name = getattr(_this_thread, "given", None) or ("", "")
    lines = [
        "=" * 80,
        f"{kind} Cause",
        f"  {cause()}",
        "Graph Info: ",
        *([f"  Graph Name: {name}"] if name else []),
        f"  Graph Hash: {program.key:016x}",
        f"  Number of Graph Inputs: {program.input_count}",
        f"  Number of Graph Outputs: {program.output_count}",
        "Python Frame Triggered Execution: ",
        *(f"  {frame}" for frame in user_frames()),
        "-" * 80,
        "=" * 80,
    ]
    return "\n" + "".join(f"{kind} Analysis: {line}\n" for line in lines)


def save_pending() -> None:
    if path := os.environ.get("XLA_SAVE_TENSORS_FILE"):
        capture.append_pending(f"{path}.{runtime.process_index()}")


def save_metrics() -> None:
    if path := os.environ.get("XLA_METRICS_FILE"):
        with open(f"{path}.{runtime.process_index()}" if runtime.process_count() > 1 else path, "a") as file:
            step = instrumentation.counters().get("MarkStep", 0)
            file.write(f"[MetricsData; step={step}]\n{instrumentation.report()}\n")
