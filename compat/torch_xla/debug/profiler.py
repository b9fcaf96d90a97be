"""Named scopes, and traces of them and of the device's programs.

Scopes also show in `torch.profiler`. A trace is a file in Chrome's format, for Perfetto or chrome://tracing.
"""

import functools
import json
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch

from torch_xla import _analysis, _steps, runtime
from wick._device import instrumentation

_recordings: list["_Recording"] = []
_started: "_Recording | None" = None
_servers: weakref.WeakValueDictionary[int, "ProfilerServer"] = weakref.WeakValueDictionary()


class _Recording:
    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        os.makedirs(logdir, exist_ok=True)
        self._path = Path(logdir, f"{socket.gethostname()}.{os.getpid()}.{time.time_ns()}.trace.json")
        self._events: list[dict[str, Any]] = []
        _recordings.append(self)
        instrumentation.listeners.append(self._add_program)

    def add(self, name: str, start_ns: int, duration_ns: int, details: dict[str, Any]) -> None:
        where = {"pid": os.getpid(), "tid": threading.get_native_id()}
        when = {"ts": start_ns / 1e3, "dur": duration_ns / 1e3}
        self._events.append({"name": name, "ph": "X", **where, **when, "args": details})

    def _add_program(self, program: instrumentation.Program) -> None:
        start = time.perf_counter_ns() - program.execute_ns
        details = {"graph": f"{program.key:016x}", "ops": program.record_count, "cause": _analysis.cause()}
        if program.compiled:
            self.add("Compile", start - program.compile_ns, program.compile_ns, details)
        self.add("Execute", start, program.execute_ns, details)

    def finish(self) -> None:
        _recordings.remove(self)
        instrumentation.listeners.remove(self._add_program)
        self._path.write_text(json.dumps({"traceEvents": self._events[:]}, default=str))


class Trace:
    """A named scope. The keyword arguments go into the trace with it."""

    def __init__(self, name: str, **kwargs: Any) -> None:
        self.name, self._details = name, kwargs

    def __enter__(self) -> Self:
        if not torch.compiler.is_compiling():
            self._scope = torch.profiler.record_function(self.name)
            self._scope.__enter__()
            self._start = time.perf_counter_ns()
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if not torch.compiler.is_compiling():
            self._scope.__exit__(kind, error, traceback)
            for recording in tuple(_recordings):
                recording.add(self.name, self._start, time.perf_counter_ns() - self._start, self._details)


class StepTrace(Trace):
    """A scope that ends with a barrier."""

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        try:
            with _analysis.caused_by(_analysis.STEP_TRACE):
                _steps.sync()
        finally:
            super().__exit__(kind, error, traceback)


def trace_me(scope: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that makes each call a `Trace`."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def traced(*args: Any, **kwargs: Any) -> Any:
            with Trace(scope):
                return function(*args, **kwargs)

        return traced

    return decorate


def start_trace(log_dir: str | os.PathLike[str]) -> None:
    global _started
    if _started:
        raise RuntimeError("Only one profile may be run at a time: call stop_trace() first")
    _started = _Recording(log_dir)


def stop_trace() -> None:
    """Writes the trace into the folder that `start_trace` was given."""
    global _started
    if not _started:
        raise RuntimeError("No profile started: call start_trace() first")
    recording, _started = _started, None
    recording.finish()


class ProfilerServer:
    """While it lives, `trace` in this process accepts its port. It opens no socket."""


def start_server(port: int, only_on_master: bool = True) -> ProfilerServer | None:
    if only_on_master and runtime.local_ordinal() != 0:
        return None
    return _servers.setdefault(port, ProfilerServer())


def trace(
    service_addr: str, logdir: str | os.PathLike[str], duration_ms: int = 1000, *_: Any, **options: Any
) -> None:
    """Records this process for that long, after `delay_ms`. The other options concern XLA's own tracer."""
    _check_address(service_addr)
    time.sleep(options.get("delay_ms", 0) / 1e3)
    recording = _Recording(logdir)
    try:
        if threading.current_thread() is threading.main_thread():
            time.sleep(duration_ms / 1e3)
        else:
            threading.main_thread().join(duration_ms / 1e3)  # a program that has ended is not kept waiting
    finally:
        recording.finish()


def trace_detached(service_addr: str, *args: Any, **kwargs: Any) -> None:
    """As `trace`, on a thread of its own."""
    _check_address(service_addr)
    threading.Thread(target=trace, args=(service_addr, *args), kwargs=kwargs).start()


def _check_address(address: str) -> None:
    host, _, port = address.rpartition(":")
    if host not in ("localhost", "127.0.0.1") or port not in map(str, _servers):
        raise RuntimeError(
            f"no profiler server of this process is at {address}, and Wick cannot trace another process. "
            "Call start_trace(log_dir) and stop_trace() in the process to be traced."
        )
