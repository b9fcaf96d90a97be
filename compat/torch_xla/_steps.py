"""Steps: the barriers that end them, the closures that wait for those, and `compile`."""

import atexit
import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

import torch

import wick
from torch_xla import _analysis
from torch_xla.utils.utils import getenv_as
from wick._device import capture, instrumentation, training

Function = TypeVar("Function", bound=Callable[..., Any])

_closures: deque[Callable[[], object]] = deque()


def untraced(function: Function) -> Function:
    hidden: Function = torch.compiler.disable(function)
    return hidden


@untraced
def sync(wait: bool = False, reset_scope: bool = True) -> None:
    """Runs everything that is pending, and then the step closures. It always waits."""
    instrumentation.count("MarkStep")
    _analysis.save_pending()
    wick.sync()
    for _ in range(len(_closures)):  # a closure may add one for the next step, or end a step itself
        if _closures:
            _closures.popleft()()
    _analysis.save_metrics()


def add_step_closure(
    closure: Callable[..., object], args: Sequence[Any] = (), run_async: bool = False
) -> None:
    """Calls `closure(*args)` after the next `sync`, when reading its tensors runs nothing more."""
    call = functools.partial(closure, *args)
    _closures.append(functools.partial(_background().submit, call) if run_async else call)


class _Background:
    """Runs closures in order, on a thread of its own. `submit` raises an earlier closure's error."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "step closures")
        self._futures: deque[Future[object]] = deque()
        atexit.register(self._settle, 0)

    def submit(self, call: Callable[[], object]) -> None:
        self._settle(getenv_as("XLA_MAX_ASYNC_QUEUE", int, 100))
        self._futures.append(self._executor.submit(call))

    def _settle(self, most_waiting: int) -> None:
        while self._futures and (self._futures[0].done() or len(self._futures) > most_waiting):
            if error := self._futures.popleft().exception():
                raise RuntimeError(f"an asynchronous step closure failed: {error}") from error


_background = functools.cache(_Background)
os.register_at_fork(after_in_child=_background.cache_clear)


def compile(
    f: Callable[..., Any] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    custom_compile_options: object = None,
) -> Any:
    """Makes each call of `f`, or without it a `with` block, one step: lazy, and between two barriers.

    With `full_graph`, reading a pending tensor or calling `sync` inside is an error. With
    `max_different_graphs`, so is tracing more different graphs than that.
    """
    if name is None and f is not None:
        name = getattr(f, "__name__", type(f).__name__)
    region = _Region(name or "the compiled region", full_graph, max_different_graphs, f)
    return region if f is None else region(f)


def step() -> Any:
    return compile()


class _Region:
    def __init__(self, name: str, full_graph: bool, most_graphs: int | None, function: object) -> None:
        self._name, self._full_graph, self._most_graphs = name, full_graph, most_graphs
        self._graphs = _graphs_of(function) if most_graphs is not None else set()
        self._entered: list[contextlib.AbstractContextManager[None]] = []

    def __call__(self, function: Any) -> Any:
        # A module's attributes are its state, which the wrapper must not copy.
        @functools.wraps(function, updated=())
        def run(*args: Any, **kwargs: Any) -> Any:
            with self._one_step():
                return function(*args, **kwargs)

        return run

    def __enter__(self) -> Self:
        scope = self._one_step()
        scope.__enter__()
        self._entered.append(scope)
        return self

    def __exit__(self, *error: Any) -> bool | None:
        return self._entered.pop().__exit__(*error)

    @contextlib.contextmanager
    def _one_step(self) -> Iterator[None]:
        was_eager = instrumentation.is_eager()
        with _analysis.caused_by(_analysis.BEFORE_REGION):
            sync()
        instrumentation.set_eager(False)
        try:
            with contextlib.ExitStack() as checks:
                if self._full_graph:
                    checks.enter_context(self._in_one_piece())
                if self._most_graphs is not None:
                    checks.enter_context(training.steps_left_pending())
                yield
            if self._most_graphs is not None:
                self._count_graph(self._most_graphs)
        finally:
            instrumentation.set_eager(was_eager)
            with _analysis.caused_by(_analysis.REGION, self._name):
                sync()

    @contextlib.contextmanager
    def _in_one_piece(self) -> Iterator[None]:
        """Cuts that Wick makes by itself, around a fallback or after an optimizer's step, are no fault."""
        cuts: list[str] = []
        thread = threading.get_ident()

        def note(_: instrumentation.Program) -> None:
            if threading.get_ident() == thread and (cause := _analysis.cause()) in _analysis.USERS_OWN:
                cuts.append("\n  ".join((f"{cause}, in", *_analysis.user_frames())))

        instrumentation.listeners.append(note)
        try:
            yield
        finally:
            instrumentation.listeners.remove(note)
        if cuts:
            raise RuntimeError(
                f"Unexpected execution happens inside the compiled function {self._name}, "
                f"which has full_graph=True: {cuts[0]}"
            )

    def _count_graph(self, most: int) -> None:
        outline = capture.Capture().outline()
        if outline not in self._graphs and len(self._graphs) >= most:
            raise RuntimeError(
                f"Maximum number of different graphs allowed per function exceeded: {most}. "
                f"{self._name} has traced other ops or shapes than before: {', '.join(outline)}"
            )
        self._graphs.add(outline)


def _graphs_of(function: object) -> set[tuple[str, ...]]:
    """Kept on the function, so that wrapping it anew at each call does not start the count again."""
    graphs: set[tuple[str, ...]] = getattr(function, "__dict__", {}).setdefault("_torch_xla_graphs", set())
    return graphs
