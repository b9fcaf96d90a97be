"""What a partitioned program costs, for tests and benchmarks."""

from typing import NamedTuple

from wick import _native


class Cost(NamedTuple):
    """Of one run, on one device."""

    collectives: dict[str, tuple[int, int]]  # by kind: how many, and the bytes that the device sends
    multiplies: int
    temporary_bytes: int
    unpartitioned_ops: int
    partition_ns: int

    @property
    def counts(self) -> dict[str, int]:
        return {kind: count for kind, (count, _) in self.collectives.items()}

    @property
    def bytes_sent(self) -> int:
        return sum(sent for _, sent in self.collectives.values())


class Program(NamedTuple):
    costs: list[Cost]  # for each local device
    text: str


def take_last() -> Program | None:
    """The partitioned program that ran last, if one has run since the previous call."""
    found = _native.spmd_take_last_program()
    return None if found is None else Program([Cost(*cost) for cost in found[0]], found[1])
