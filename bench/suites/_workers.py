"""A fresh process for a suite's own requests."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from bench.entry import Options
from bench.process import Worker
from bench.runners import Variant


@contextmanager
def worker(
    session: type, name: str, options: Options, variant: Variant | None = None, warm: bool = False
) -> Iterator[Worker]:
    """A process in which an instance of `session` answers. `name` is its log's."""
    log = options.directory / "logs" / name
    log.parent.mkdir(parents=True, exist_ok=True)
    answering = f"{session.__module__}:{session.__name__}"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cold:
        cache = options.directory / "cache" if warm else Path(cold)
        with closing(Worker(variant or {}, options.threads, cache, log, answering, options.avx2)) as process:
            yield process
