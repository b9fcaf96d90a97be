"""The other processes: the collectives of a partitioned program, over Gloo.

Among a few members, blocks go from each to each, straight between the program's buffers. That takes one
round, and Gloo's own thread moves them while the program computes.
"""

import atexit
import contextlib
import gc
import os
import re
import threading
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from wick._torch_private import hide_from_dynamo, plain_dispatch

# With more members, posting each message from Python costs more than the copies in Gloo's collectives.
MOST_DIRECT_MEMBERS = 8
# Above this many bytes received, a sum goes round a ring, which moves fewer and needs no room for them.
MOST_DIRECT_SUM_BYTES = 1 << 20

_DATA, _INTENT = 0, 1
_ENDING = "end"
_ACTIONS = {zlib.crc32(action.encode()): action for action in ("save", "finish saving", "load", _ENDING)}
_LINGER = timedelta(seconds=5)


class Exchange(NamedTuple):
    """A collective under way. Each piece of work comes with the rank that it waits for, if that is known."""

    works: list[tuple[Any, int | None]]
    finish: Callable[[], object] | None = None


class Peers:
    """What python/wick/_native/spmd_peers.c calls. Ranks are device ids."""

    def __init__(self, store: dist.Store, rank: int, count: int, timeout: timedelta) -> None:
        self._store, self._rank, self._timeout = store, rank, timeout
        self._everyone = tuple(range(count))
        self._groups: dict[tuple[int, ...], Any] = {}
        self._world = self._group(self._everyone)
        self._process = os.getpid()
        self._turn = threading.Lock()
        self._intents = torch.zeros(count, 2, dtype=torch.int64, device="cpu")
        self._announcement: Exchange | None = None
        self._heard: list[list[int]] = []  # the intents, from their arrival to the end of the run
        self._failure: str | None = None
        self._abandoned: list[Exchange] = []  # Gloo may still write to their buffers
        atexit.register(self._say_goodbye)

    def _group(self, members: tuple[int, ...]) -> Any:
        """Only its members take part in making one, and all need it at the same point of a program."""
        if members not in self._groups:
            store = dist.PrefixStore(f"wick/{members[0]}/{hash(members)}", self._store)
            place = members.index(self._rank)
            self._groups[members] = dist.ProcessGroupGloo(store, place, len(members), self._timeout)
        return self._groups[members]

    # Agreeing on what to run

    def announce(self, program: int, values: int) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("a forked process cannot use sharded tensors, as it is not one of the ranks")
        self._turn.acquire()
        try:
            with plain_dispatch():
                own = torch.tensor([[program, values]], device="cpu")
                self._announcement = self._guarded(
                    self._all_gather, self._everyone, own, self._intents, _INTENT
                )
        except BaseException:
            self._turn.release()
            raise

    def confirm(self) -> None:
        announcement, self._announcement = self._announcement, None
        if announcement is not None:
            self.wait(announcement)
            with plain_dispatch():
                self._heard = self._intents.tolist()
        for rank, intent in enumerate(self._heard):
            if intent != self._heard[self._rank]:
                raise RuntimeError(_difference(self._rank, self._heard[self._rank], rank, intent))

    def conclude(self) -> bool:
        """Whether to try again, as src/spmd/process.h says."""
        try:
            self.confirm()  # a run that failed by itself may have left the announcement open
            return False
        except RuntimeError:
            if not self._heard or not all(program and values for program, values in self._heard):
                return False
            gc.collect()
            return True
        finally:
            self._heard = []
            self._turn.release()

    def agree(self, action: str) -> None:
        """Returns once every process has come to this action."""
        self.announce(0, zlib.crc32(action.encode()))
        try:
            self.confirm()
        finally:
            self.conclude()

    def _say_goodbye(self) -> None:
        """Tells those who expect more, and keeps the connections until what was sent has arrived."""
        self._timeout = min(self._timeout, _LINGER)
        if not self._turn.locked():
            with contextlib.suppress(RuntimeError):
                self.agree(_ENDING)

    # Collectives

    def start(
        self, kind: str, devices: tuple[int, ...], send: torch.Tensor, receive: torch.Tensor
    ) -> Exchange:
        """The tensors have a row for each block. `devices` are the members, or the source and destination."""
        self.confirm()
        with plain_dispatch():
            exchange: Exchange = self._guarded(getattr(self, f"_{kind}"), devices, send, receive)
        return exchange

    def wait(self, exchange: Exchange) -> None:
        try:
            for work, rank in exchange.works:
                self._guarded(work.wait, self._timeout, rank=rank)
        except BaseException:
            self._abandoned.append(exchange)
            raise
        if exchange.finish:
            with plain_dispatch():
                exchange.finish()

    def _guarded(self, function: Callable[..., Any], *arguments: Any, rank: int | None = None) -> Any:
        """After one failure, messages are missing, so nothing later could be trusted."""
        if self._failure is not None:
            raise RuntimeError(self._failure)
        try:
            return function(*arguments)
        except BaseException as error:
            self._failure = self._explain(error, rank)
            if isinstance(error, RuntimeError):
                raise RuntimeError(self._failure) from error
            raise

    def _explain(self, error: BaseException, rank: int | None) -> str:
        other = "another process" if rank is None else f"process {rank}"
        if re.search("timed? ?out", str(error), re.IGNORECASE):
            return (
                f"timed out: {other} did not answer process {self._rank} within "
                f"{self._timeout.total_seconds():g} s (WICK_TIMEOUT). It hangs, or does not run the same "
                "program; reading a sharded tensor takes every process"
            )
        if not isinstance(error, RuntimeError):
            return f"an exchange with the other processes was cut short by {type(error).__name__}"
        cause = re.sub(r"^\[\S*\] ", "", str(error)).partition(". ")[0]
        return f"process {self._rank} lost its connection to {other}, which has probably died: {cause}"

    def _trade(
        self,
        members: tuple[int, ...],
        sends: Sequence[torch.Tensor],
        receives: Sequence[torch.Tensor],
        tag: int,
    ) -> list[tuple[Any, int | None]]:
        """Swaps a block with each other member. Each begins with its neighbour, so that none is swamped."""
        place = members.index(self._rank)
        others = [*range(place + 1, len(members)), *range(place)]
        incoming = [(self._world.recv([receives[i]], members[i], tag), members[i]) for i in reversed(others)]
        return [*incoming, *((self._world.send([sends[i]], members[i], tag), members[i]) for i in others)]

    def _all_gather(
        self, members: tuple[int, ...], send: torch.Tensor, receive: torch.Tensor, tag: int = _DATA
    ) -> Exchange:
        blocks, own = receive.unbind(), send[0]
        if len(members) > MOST_DIRECT_MEMBERS:
            return Exchange([(self._group(members).allgather([list(blocks)], [own]), None)])
        works = self._trade(members, [own] * len(members), blocks, tag)
        blocks[members.index(self._rank)].copy_(own)
        return Exchange(works)

    def _all_to_all(self, members: tuple[int, ...], send: torch.Tensor, receive: torch.Tensor) -> Exchange:
        if len(members) > MOST_DIRECT_MEMBERS:
            return Exchange([(self._group(members).alltoall_base(receive, send, [], []), None)])
        works = self._trade(members, send.unbind(), receive.unbind(), _DATA)
        place = members.index(self._rank)
        receive[place].copy_(send[place])
        return Exchange(works)

    def _reduce_scatter(
        self, members: tuple[int, ...], send: torch.Tensor, receive: torch.Tensor
    ) -> Exchange:
        """Gloo's own reduces every block on every member."""
        if len(members) > MOST_DIRECT_MEMBERS:
            terms = torch.empty_like(send)
            return Exchange(
                self._all_to_all(members, send, terms).works, lambda: _add(terms.unbind(), receive[0])
            )
        return self._sum_directly(members, send.unbind(), receive[0])

    def _all_reduce(self, members: tuple[int, ...], send: torch.Tensor, receive: torch.Tensor) -> Exchange:
        if len(members) > MOST_DIRECT_MEMBERS or send.nbytes * (len(members) - 1) > MOST_DIRECT_SUM_BYTES:
            return Exchange([(self._group(members).allreduce([receive]), None)])
        # The total would overwrite a later member's term too soon.
        own = send[0] if members.index(self._rank) < 2 else send[0].clone()
        return self._sum_directly(members, [own] * len(members), receive[0])

    def _sum_directly(
        self, members: tuple[int, ...], sends: Sequence[torch.Tensor], total: torch.Tensor
    ) -> Exchange:
        terms = [
            send if rank == self._rank else torch.empty_like(send)
            for rank, send in zip(members, sends, strict=True)
        ]
        return Exchange(self._trade(members, sends, terms, _DATA), lambda: _add(terms, total))

    def _permute(self, route: tuple[int, ...], send: torch.Tensor, receive: torch.Tensor) -> Exchange:
        source, destination = route
        incoming = self._world.recv([receive], source, _DATA)
        return Exchange([(incoming, source), (self._world.send([send], destination, _DATA), destination)])


def _add(terms: Sequence[torch.Tensor], total: torch.Tensor) -> None:
    """In the order of the members, so that all get the same bits."""
    torch.add(terms[0], terms[1], out=total)
    for term in terms[2:]:
        total += term


def _difference(rank: int, intent: list[int], other: int, theirs: list[int]) -> str:
    if intent[0] == theirs[0] != 0:
        return (
            f"processes {rank} and {other} hold different values in a tensor or number that is not sharded. "
            "Every process must use the same seed and the same data, and then shard it"
        )

    return (
        f"the processes run different programs: process {rank} {_doing(intent, 'one')}, but process {other} "
        f"{_doing(theirs, 'another')}. All must run the same ops on the same shapes, and keep and read "
        "the same tensors"
    )


def _doing(intent: list[int], program: str) -> str:
    if intent[0] != 0:
        return f"runs {program}"
    return "has ended" if _ACTIONS[intent[1]] == _ENDING else f"wants to {_ACTIONS[intent[1]]} a checkpoint"


for _method in (Peers.announce, Peers.confirm, Peers.conclude, Peers.start, Peers.wait):
    hide_from_dynamo(_method, callees_too=True)
