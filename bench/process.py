"""The parent's handle on a worker. A worker is stopped between requests, as idle thread pools spin."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from bench.memory import allocator_environment
from bench.runners import Variant

ROOT = Path(__file__).resolve().parent.parent
HIDE_AVX512 = ROOT / "build/release/libhide_avx512.so"


class WorkerError(Exception):
    pass


class Worker:
    def __init__(
        self, variant: Variant, threads: int, cache: Path, log: Path, session: str = "", avx2: bool = False
    ) -> None:
        """`session` names the class that answers, as "module:Class", if that is not bench.worker's."""
        cache.mkdir(parents=True, exist_ok=True)
        environment = {
            **os.environ,
            **(allocator_environment(variant.get("allocator", "system")) or {}),
            "OMP_NUM_THREADS": str(threads),
            "TORCHINDUCTOR_CACHE_DIR": str(cache),
            "TMPDIR": str(cache),  # Inductor keeps its precompiled headers there.
            "ORT_DISABLE_TELEMETRY": "1",
        }
        if avx2:
            environment["LD_PRELOAD"] = f"{environment.get('LD_PRELOAD', '')} {HIDE_AVX512}"
            environment |= {
                "WICK_ISA": "avx2",
                "ATEN_CPU_CAPABILITY": "avx2",
                "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",
            }
        self.log = log
        self.connection, theirs = multiprocessing.Pipe()
        with theirs, log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "bench.worker", str(theirs.fileno()), session],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Signals reach a compiler's helper processes too.
            )

    def ask(self, request: str, *arguments: object) -> Any:
        """Calls that method of the worker's Session."""
        self._signal(signal.SIGCONT)
        try:
            self.connection.send((request, arguments))
            answer, failure = self.connection.recv()
        except (EOFError, OSError):
            failure = f"the process ended with status {self.process.wait()}"
        self._signal(signal.SIGSTOP)
        if failure:
            raise WorkerError(f"{failure.splitlines()[0][:200]} (see {self.log})")
        return answer

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self.process.wait()
        self.connection.close()

    def _signal(self, number: int) -> None:
        if self.process.returncode is None:  # Once it is reaped, its id may be another's.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)
