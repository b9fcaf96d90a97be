"""What a call did on the device, and checking now and then that the body still does the same."""

import functools
import threading
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from wick import _native
from wick import _torch_private as private
from wick._device.identity import current
from wick._replay.numbers import Number, flatten
from wick._replay.objects import is_atom, key_of
from wick._replay.script import first_difference
from wick._reports.sources import Source


class Reason(NamedTuple):
    source: Source | None  # None stands for the function's own line
    cause: str


class TapedNumber(NamedTuple):
    entry: int
    dtype: int
    bits: int
    unrounded: float
    low: float
    high: float


class Log(NamedTuple):
    """A tape's contents, for comparing."""

    digests: list[int]
    numbers: list[TapedNumber]
    reads: dict[int, bytes | None]  # by entry; None is too long to compare
    uploads: dict[int, tuple[int, int]]  # by entry: the region, and a hash of the contents
    random_count: int

    @staticmethod
    def of(tape: _native.Tape) -> "Log":
        transfers = tape.transfers()
        reads = {entry: contents for entry, is_read, _, contents in transfers if is_read}
        uploads = {
            entry: (region, hash(contents)) for entry, is_read, region, contents in transfers if not is_read
        }
        return Log(
            tape.digests(), [*map(TapedNumber._make, tape.numbers())], reads, uploads, tape.random_count()
        )

    def without(self, entries: Container[int], regions: Container[int]) -> "Log":
        """Leaves out the reads and the uploads that are free to change."""
        reads = {entry: contents for entry, contents in self.reads.items() if entry not in entries}
        uploads = {entry: upload for entry, upload in self.uploads.items() if upload[0] not in regions}
        return self._replace(reads=reads, uploads=uploads)

    def difference(self, other: "Log") -> tuple[int, str] | None:
        """The first entry that differs in more than its numbers and what it reads."""
        if self.digests != other.digests:
            entry = first_difference(self.digests, other.digests)
            entry = min(len(self.digests), len(other.digests)) if entry is None else entry
            return entry, "the ops, or the tensors that they get, differ from here on"
        for entry, upload in self.uploads.items():
            if other.uploads.get(entry) != upload:
                return entry, "other values are moved to the device"
        return (
            None
            if self.random_count == other.random_count
            else (len(self.digests), "the generator ends elsewhere")
        )


def layout_of(tensors: list[Any]) -> Hashable:
    """Which tensors share memory, and how; and their precisions."""
    tape = _native.Tape(tensors)
    tape.stop()
    return len(tensors), tuple(map(tape.locate, tensors)), tuple(tape.regions())


def plain_results(result: object) -> list[Hashable]:
    """None stands for what a replay computes."""
    return [
        key_of(leaf) if type(leaf) is not Number and is_atom(leaf) else None for leaf in flatten([result])
    ]


class Expectation(NamedTuple):
    log: Log
    variables: dict[int, int]
    lines: list[Source]
    layout: Any
    results: list[Hashable]
    free_reads: frozenset[int]
    free_uploads: frozenset[int]

    def check(
        self, call: Callable[[], Any], registers: list[Any], numbers: Sequence[int]
    ) -> tuple[Any, Reason | None]:
        """Calls the body, with nothing in its way, where a replay would have run."""
        tensors = registers[: self.layout[0]]
        if layout_of(tensors) != self.layout:
            return call(), None
        tape = _native.Tape(tensors)
        try:
            result = call()
        finally:
            tape.stop()
        log = Log.of(tape).without(self.free_reads, self.free_uploads)
        end = min(
            (
                entry
                for entry, contents in self.log.reads.items()
                if log.reads.get(entry, contents) != contents
            ),
            default=None,
        )
        if end is None and tape.problem():
            end = len(log.digests)
        found = [each for each in (self.log.difference(log), self._wrong_number(log, numbers)) if each]
        if found and (end is None or min(found)[0] < end):
            entry, cause = min(found)
            return result, Reason(self.lines[min(entry, len(self.lines) - 1)] if self.lines else None, cause)
        results = plain_results(result)
        is_same = len(results) == len(self.results) and all(
            old in (None, new) for old, new in zip(self.results, results, strict=True)
        )
        return result, None if is_same or end is not None else Reason(None, "its results differ")

    def _wrong_number(self, log: Log, numbers: Sequence[int]) -> tuple[int, str] | None:
        for index, (old, new) in enumerate(zip(self.log.numbers, log.numbers, strict=False)):
            if index not in self.variables:
                if new.bits != old.bits:
                    return old.entry, f"a number was {old.unrounded!r} and is now {new.unrounded!r}"
            # Another thread may have taken a step of the same optimizer meanwhile.
            elif new.bits != numbers[self.variables[index]] and threading.active_count() == 1:
                return old.entry, f"the number {new.unrounded!r} is not the one that a replay would compute"
        return None


@functools.cache
def learn_holders() -> None:
    """Shows C a gradient that only its parameter refers to."""
    with private.plain_dispatch():
        parameter = torch.empty(1, device=current() or "cpu")
        parameter.grad = torch.empty_like(parameter)
    _native.replay_learn_holders(parameter, *private.HOLDER_QUERIES)
