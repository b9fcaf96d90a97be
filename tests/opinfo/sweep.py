"""Running jobs in forked workers, with a journal from which an interrupted sweep goes on."""

import gc
import hashlib
import json
import multiprocessing
import signal
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import torch

import wick

_SECONDS_FOR_A_JOB = 3600
# A worker is replaced after this many jobs, since Dynamo keeps some memory from each.
_JOBS_FOR_A_WORKER = 100


class Job(NamedTuple):
    entry: str
    dtype: str
    front_end: str


def fingerprint():
    """Changes with Wick, with the sweep and with PyTorch."""
    digest = hashlib.sha256(torch.__version__.encode())
    for folder in (Path(wick.__file__).parent, Path(__file__).parent):
        for path in sorted([*folder.rglob("*.py"), *folder.glob("*.so")]):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


class Journal:
    """One line of JSON for each finished job. A job's last line counts."""

    def __init__(self, path):
        self._path = path
        self.records = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        for line in path.read_text().splitlines() if path.exists() else ():
            if line.endswith("}"):  # or else it is blank, or an interruption cut it short
                try:
                    record = json.loads(line)
                except json.JSONDecodeError:
                    continue
                self.records[Job(*record["job"])] = record

    def add(self, job, record):
        self.records[job] = record = {"job": job, **record}
        with self._path.open("a") as file:
            file.write(f"\n{json.dumps(record)}")


def _failure(message):
    return {"calls": {}, "fallbacks": {}, "exceptions": {}, "failed": 1, "failures": [message], "seconds": 0}


def _serve(connection, function):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    gc.set_threshold(100_000)  # tracing makes many objects, and few that are garbage
    while job := connection.recv():
        signal.alarm(_SECONDS_FOR_A_JOB)
        try:
            connection.send(function(job))
        except Exception:
            connection.send(_failure(traceback.format_exc()))


class _Worker:
    def __init__(self, function):
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, function), daemon=True)
        self._process.start()
        theirs.close()
        self.job, self.jobs_left = None, _JOBS_FOR_A_WORKER

    def start(self, job):
        self.job, self.jobs_left = job, self.jobs_left - 1
        self.connection.send(job)

    def finish(self):
        try:
            return self.connection.recv()
        except EOFError:
            self._process.join()
            self.jobs_left, code = 0, self._process.exitcode
            return _failure(f"crash: {signal.Signals(-code).name if code < 0 else f'exit status {code}'}")

    def stop(self):
        self._process.kill()
        self._process.join()
        self.connection.close()


def run(function, jobs, processes):
    """Yields each job with `function(job)`, or with a record of how the process that had it died."""
    waiting, busy, idle = list(reversed(jobs)), {}, []
    try:
        while waiting or busy:
            while waiting and len(busy) < processes:
                worker = idle.pop() if idle else _Worker(function)
                busy[worker.connection] = worker
                worker.start(waiting.pop())
            for connection in wait(list(busy)):
                record, worker = busy[connection].finish(), busy.pop(connection)
                if worker.jobs_left:
                    idle.append(worker)
                else:
                    worker.stop()
                yield worker.job, record
    finally:
        for worker in (*busy.values(), *idle):
            worker.stop()
