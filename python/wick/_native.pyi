"""The C extension. Ops and dtypes are numbered by their place in OPS and DTYPES."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# The graph IR (graph.c, module.c)

OPS: tuple[str, ...]
DTYPES: tuple[str, ...]
PASSES: tuple[str, ...]
MAX_RANK: int

class Graph:
    """A graph under construction; src/ir/ops.def says what each op takes. A bad node is a ValueError."""

    def add(self, op: int, operands: Sequence[int], attributes: Sequence[int], /) -> int: ...
    def dtype(self, value: int, /) -> int: ...
    def shape(self, value: int, /) -> tuple[int, ...]: ...
    def output(self, value: int, strides: Sequence[int] | None = None, into_input: int = -1, /) -> None:
        """Adds an output: with those strides, over that input, or else laid out as the compiler likes."""
    def inline(self, fragment: Graph, inputs: Sequence[int], /) -> tuple[int, ...]: ...
    def split(self, frozen: Sequence[bool], /) -> tuple[Graph, Graph]:
        """The part that needs only the frozen inputs, and the rest.

        Both take all the inputs; the rest then takes the first part's outputs, which are row-major.
        """
    def text(self) -> str: ...

def counters() -> dict[str, int]: ...
def reset_counters() -> None: ...
def supported_isas() -> tuple[str, ...]: ...
def override_settings(isa: str | None, disabled_passes: str | None, /) -> None: ...
def clear_program_cache() -> None: ...
def fail_allocation_after(count: int, /) -> bool: ...
def pool_bytes_in_use() -> int: ...

# The compiled call (signature.c, pack_cache.c, executable.c)

def overlap(arguments: tuple[Any, ...], written: tuple[bool, ...], /) -> bool:
    """Whether the range of memory that a written tensor spans meets another tensor's."""

class Signature:
    """Matches tensors like the examples, none of which overlaps a written one, and numbers of their types.

    A number's limits are None for the example's value alone, () for any value, or else (low, high).
    """

    def __init__(
        self,
        examples: tuple[Any, ...],
        limits: tuple[tuple[float, ...] | None, ...],
        written: tuple[bool, ...],
        /,
    ) -> None: ...
    def matches(self, first_arguments: tuple[Any, ...], /) -> bool: ...

class PackCache:
    """Serves that tensor until its memory moves or, if `versioned`, PyTorch counts a write to it."""

    def __init__(self, tensor: torch.Tensor, versioned: bool, /) -> None: ...
    def serves(self, tensor: torch.Tensor, /) -> bool: ...

class Executable:
    """Runs a graph, with one input for each argument. An output without an allocator comes from the pool."""

    def __init__(
        self,
        signature: Signature,
        graph: Graph,
        allocators: tuple[Callable[[], torch.Tensor] | None, ...],
        describe_fault: Callable[[int, float], Exception],
        /,
    ) -> None: ...
    def __call__(
        self, arguments: tuple[Any, ...], packs: tuple[PackCache | None, ...] | None = None, /
    ) -> tuple[torch.Tensor, ...] | None:
        """The outputs that go into no input; None, having done nothing, if an argument does not match."""
