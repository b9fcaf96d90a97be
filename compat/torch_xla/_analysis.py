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
from wick._device import capture, ledger

USER_SYNC = "user torch_xla.sync"
USER_READ = "most likely user code trying to access tensor value before torch_xla.sync"
USERS_OWN = (USER_SYNC, USER_READ)
LOADER = "torch_xla.sync in parallel loader at step end"
STEP_TRACE = "torch_xla.sync when exiting a profiler StepTrace region"
BEFORE_REGION = "torch_xla.compile clear the pending graph prior calling the target function"
REGION = "torch_xla.compile"
DYNAMO_INPUTS = "torch_xla.sync when dynamo processing input graphs"
COLLECTIVE = "a collective needs its inputs"
OPTIMIZER = "the end of an optimizer's step"

# By the file of Wick's that asked for the barrier.
_CAUSES = {
    "transfers.py": USER_READ,
    "__init__.py": USER_SYNC,
    "recipes.py": "dynamo is executing a compiled program",
    "fallback.py": "an op that falls back to PyTorch needs its inputs",
    "collectives.py": COLLECTIVE,
    "ledger.py": "eager mode",
    "training.py": OPTIMIZER,
}
_WICK = os.path.dirname(wick.__file__)
_HIDDEN = (_WICK, os.path.dirname(torch.__file__), os.path.dirname(__file__), contextlib.__file__)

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
    """For one of the ledger's listeners. The outermost of Wick's frames under way tells."""
    if given := getattr(_this_thread, "given", None):
        return str(given[0])
    frame, found = inspect.currentframe(), "an automatic barrier"
    while frame and frame.f_code.co_name != "_note_program":
        frame = frame.f_back
    while (frame := frame and frame.f_back) and frame.f_code.co_filename.startswith(_WICK):
        found = _CAUSES.get(os.path.basename(frame.f_code.co_filename), found)
    return found


def user_frames() -> list[str]:
    frames = [frame for frame in capture.describe_frames() if not frame.partition("(")[2].startswith(_HIDDEN)]
    return frames[: getenv_as("PT_XLA_DEBUG_MAX_FRAME", int, 8)]


def start() -> None:
    if _level():
        ledger.listeners.append(_explain)


def _level() -> int:
    return int(getenv_as("PT_XLA_DEBUG_LEVEL", int, 2 if check_env_flag("PT_XLA_DEBUG") else 0))


def _explain(program: ledger.Program) -> None:
    if runtime.process_index() != 0 or ledger.is_eager():
        return
    kinds = ["Compilation"] * program.compiled + ["Execution"] * (_level() > 1)
    text = "".join(_analysis(kind, program) for kind in kinds)
    if path := os.environ.get("PT_XLA_DEBUG_FILE"):
        with open(path, "a") as file:
            file.write(text)
    else:
        sys.stderr.write(text)


def _analysis(kind: str, program: ledger.Program) -> str:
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
            file.write(f"[MetricsData; step={ledger.counters().get('MarkStep', 0)}]\n{ledger.report()}\n")
