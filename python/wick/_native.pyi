"""The C extension. Ops and dtypes are numbered by their place in OPS and DTYPES."""

import builtins
from collections.abc import Callable, Sequence
from typing import Any

import torch

# The lazy device (device*.c)

class Recipe:
    """A fragment that calls can replay; calling it records it on those leaves.

    An input is (leaf, limits). A target is (output, leaf, strides), with leaf -1 for a new tensor; those come
    first. `result` is None, a target's number, ~leaf, or a tuple or list of these. With `allow_equal`, an
    argument may be the very tensor that is written to.
    """

    def __init__(
        self,
        fragment: Graph,
        inputs: list[tuple[int, tuple[float, float] | None]],
        targets: list[tuple[int, int, tuple[int, ...]]],
        result: Any,
        random_count: int,
        allow_equal: bool,
        device_index: int,
        name: str,
        /,
    ) -> None: ...
    def __call__(self, *leaves: Any) -> Any: ...

class Kernel:
    """Records calls of `op`. Both functions take (op, args, kwargs).

    `lower` gives a recipe or None, and a byte for each leaf that says whether its value may vary. `run` gets
    the calls that cannot be recorded.
    """

    def __init__(
        self,
        op: str,
        lower: Callable[..., tuple[Recipe | None, bytes]],
        run: Callable[..., Any],
        sees_negation: bool,
        /,
    ) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def take_counts(self) -> tuple[int, int]:
        """How many calls it has recorded, and how many it has lowered, since it was last asked."""
    def force_fallback(self, forced: bool, /) -> None: ...

def device_start(
    get_num_threads: Callable[[], int],
    get_default_dtype: Callable[[], torch.dtype],
    describe_failure: Callable[[int, float, bool], Exception],
    draw_seed: Callable[[torch.Generator], int],
    generator_type: type,
    constant_types: tuple[type, ...],
    /,
) -> None: ...
def device_empty(
    sample: torch.Tensor, sizes: Sequence[int], strides: Sequence[int], index: int, /
) -> torch.Tensor:
    """A device tensor with the dtype of `sample`."""

def device_upload(source: torch.Tensor, take_over: bool, index: int, /) -> torch.Tensor:
    """A device tensor laid out as the CPU tensor `source`, on its memory or on a copy."""

def device_lend(address: int, writable: bool, /) -> torch.Tensor:
    """The bytes of a whole storage, as a CPU tensor."""

def device_peek(tensor: torch.Tensor, /) -> torch.Tensor | None:
    """The values as a read-only CPU tensor of any strides; None if empty, or if the IR lacks the type."""

def device_copy_storage(destination: int, source: int, /) -> None: ...
def device_set_precision(address: int, precision: int, /) -> None: ...
def device_compute(objects: tuple[object, ...], flat: bool, /) -> None: ...
def device_sync() -> None: ...
def device_pending() -> int: ...
def device_advance_generator(count: int, /) -> tuple[int, int]:
    """Gives the seed and the offset from before."""

def device_set_generator(seed: int, offset: int, /) -> None: ...
def device_forget_recipes() -> None: ...
def device_before_each_op(hook: Callable[..., object] | None, /) -> None: ...
def device_set_source(source: int, /) -> None: ...
def device_after_each_op(hook: Callable[[], object] | None, /) -> None: ...
def device_watch(listener: Callable[..., object] | None, /) -> None:
    """After each program of a barrier, it gets the fields of wk_program_report."""

def device_describe(address: int, /) -> tuple[int, bool]:
    """A storage's serial, and whether its value is pending."""

def device_capture(
    graph: Graph, tensors: tuple[torch.Tensor, ...] = ..., /
) -> tuple[list[tuple[int, int, torch.Tensor]], list[tuple[str, list[int], list[int]]], list[int]]:
    """Builds what the tensors have pending, or all that is, in an empty graph.

    Returns the inputs as (node, holder, value), the records as (name, operands, outputs), and the outputs.
    """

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
    def reduce_precision(self, weights: bytes, for_all: int, /) -> None:
        """As `wk_reduce_precision`."""
    def freeze(self, flags: builtins.bytes, /) -> None:
        """Promises that the inputs with a nonzero byte stay as they are."""
    def bytes(self) -> int: ...
    def text(self) -> str: ...

def counters() -> dict[str, int]: ...
def reset_counters() -> None: ...
def supported_isas() -> tuple[str, ...]: ...
def override_settings(isa: str | None, disabled_passes: str | None, /) -> None: ...
def clear_program_cache() -> None: ...
def fail_new_allocations(armed: bool, /) -> int: ...
def heed_interrupts(main_thread: int, /) -> None: ...
def call_uninterrupted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Signal handlers wait until the function has returned."""

def replace_guard_methods(guard_address: int, device_type: int, /) -> None: ...
def fail_allocation_after(count: int, /) -> bool: ...
def pool_bytes_in_use() -> int: ...
def pool_most_bytes_in_use() -> int: ...

# A new shape under torch.compile (specialize.c)

def specialize(
    graph: Graph, arguments: tuple[Any, ...], template: tuple[Any, ...], /
) -> tuple[tuple[Any, ...], tuple[tuple[float, ...] | None, ...], list[Any], int]:
    """Adds the template's nodes to an empty graph.

    Gives its outputs, each a number or (id, dtype, shape, strides); the arguments' limits; the sources of the
    graph's further inputs; and how far it moves the generator's offset.
    """

# The compiled call (signature.c, pack_cache.c, executable.c, variants.c, plan.c)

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

def peek_through(means: object, /) -> None:
    """From now on, tensors that are only read are read through `_torch_private.read_only_export()`."""

class PackCache:
    """Serves that tensor until its memory, its layout or its contents change.

    `watch` is its storage's alarms, a function that tells whether a tensor is armed, and one that arms it.
    """

    def __init__(self, tensor: torch.Tensor, watch: tuple[list[object], Any, Any], /) -> None: ...
    def serves(self, tensor: torch.Tensor, /) -> bool: ...

class Executable:
    """Runs a graph, with one input for each argument. An output without an allocator comes from the pool.

    `binding` is [a tuple with a PackCache or None for every input]; emptied, it matches no call.
    """

    def __init__(
        self,
        signature: Signature,
        graph: Graph,
        allocators: tuple[Callable[[], torch.Tensor] | None, ...],
        describe_fault: Callable[[int, float], Exception],
        numbers: tuple[Any, ...] = (),
        binding: list[Any] | None = None,
        /,
    ) -> None: ...
    def matches(self, first_arguments: tuple[Any, ...], /) -> bool: ...
    def compile(self) -> int:
        """Does now what the first call would. Gives the bytes that the executable then holds."""
    def __call__(self, arguments: tuple[Any, ...], /) -> tuple[Any, ...] | None:
        """The outputs that go into no input, then `numbers`; None, having done nothing, on a mismatch."""

class Variants:
    """A step of a plan. For arguments that none of its variants takes, `specialize` gives one more.

    A variant is called as an Executable is. With it come its size in bytes, and a byte for each argument that
    says whether it serves only that number's value, or that very tensor.
    """

    def __init__(
        self, specialize: Callable[[tuple[Any, ...]], tuple[Any, bytes, int]], result_count: int, /
    ) -> None: ...

def variant_bytes() -> int: ...
def limit_variants(byte_limit: int, /) -> int:
    """For tests: empties the table of variants and sets its bound. Gives the bound from before."""

class Plan:
    """A step is a function or a Variants, with the slots that it reads; ~i stands for constant i.

    The inputs fill the first slots, and each step's results the next.
    """

    def __init__(
        self,
        input_count: int,
        constants: tuple[Any, ...],
        steps: tuple[tuple[Variants | Callable[..., Any], tuple[int, ...]], ...],
        outputs: tuple[int, ...],
        /,
    ) -> None: ...
    def __call__(self, *inputs: Any) -> tuple[Any, ...]: ...
    def consume(self, inputs: list[Any], /) -> list[Any]:
        """Empties the list, so that each input can die after its last use."""

# Sharding (spmd.c, spmd_peers.c). A sharding is a number of src/spmd's, and a tensor is the device's.

def spmd_requested_devices() -> int: ...
def spmd_configure(count: int, rank: int, peers: object, /) -> None:
    """With `peers`, this process runs only the device `rank`; with None, all of them."""

def spmd_sharding(
    device_ids: tuple[int, ...], shape: tuple[int, ...], axes: tuple[tuple[int, ...], ...], /
) -> int: ...
def spmd_tiling(sharding: int, /) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The tiles along each dimension, and the devices by tile."""

def spmd_mark(tensor: torch.Tensor, sharding: int, /) -> None: ...
def spmd_unmark(tensor: torch.Tensor, /) -> None: ...
def spmd_state(tensor: torch.Tensor, /) -> tuple[str, int]:
    """A state of src/trace/marks.h, and the sharding."""

def spmd_lend_shard(tensor: torch.Tensor, device: int, writable: bool, /) -> tuple[int, torch.Tensor] | None:
    """The sharding, and a CPU tensor on the device's shard; None for a view of another geometry."""

def spmd_take_last_program() -> tuple[tuple[Any, ...], str] | None: ...

# Profiles (profile.c)

def rehearse(on: bool, /) -> None: ...
def start_profile() -> None: ...
def end_profile() -> list[tuple[str, tuple[int, ...]]]:
    """The fields of each wk_timing: its program's description, and the times."""

def measure_limits(threads: int, /) -> tuple[float, float]: ...
def show_steps(range_type: object, /) -> None:
    """From now on each step runs inside `with range_type(name)`, unless that is None."""

def debugs(topic: str, /) -> bool: ...
def current_isa() -> str: ...
