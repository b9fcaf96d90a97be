"""The C extension. Ops and dtypes are numbered by their place in OPS and DTYPES."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# The lazy device (device*.c)

class LoweredCall:
    """A fragment that calls can replay; calling it records it on those leaves.

    An input is (leaf, limits). A target is (output, leaf, strides, whether it holds a complex tensor's
    parts), with leaf -1 for a new tensor; those come first. `result` is None, a target's number, ~leaf, or a
    tuple or list of these. With `allow_equal`, an argument may be the very tensor that is written to.
    """

    def __init__(
        self,
        fragment: Graph,
        inputs: list[tuple[int, tuple[float, float] | None]],
        targets: list[tuple[int, int, tuple[int, ...], bool]],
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

    `lower` gives a lowered call or None, and a byte for each leaf that says whether its value may vary.
    `run` gets the calls that cannot be recorded.
    """

    def __init__(
        self,
        op: str,
        lower: Callable[..., tuple[LoweredCall | None, bytes]],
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
    recover: Callable[[], None],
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

def device_start_shortcuts(
    device: torch.device, unnumbered: torch.device, cpu: torch.device, neutral_options: tuple[object, ...], /
) -> None: ...
def device_to_copy(general: Callable[..., Any], source: torch.Tensor, /, **options: Any) -> torch.Tensor: ...
def device_item(general: Callable[..., Any], source: torch.Tensor, /) -> Any: ...
def device_copy_storage(destination: int, source: int, /) -> None: ...
def device_set_precision(
    address: int, precision: int, may_be_rounded: bool, importance: bytes, /
) -> None: ...
def device_get_precision(address: int, /) -> tuple[int, bool, bool]:
    """Also whether the weight may be rounded, and whether it has an importance."""

def device_compute(objects: tuple[object, ...], flat: bool, /) -> None: ...
def device_sync(update: int = 0, /) -> None:
    """This and the next five are as in src/trace/trace.h."""

def device_start_piece() -> None: ...
def device_make_checks(all: bool, /) -> None: ...
def device_now() -> int: ...
def device_drop_since(time: int, /) -> None: ...
def device_take_orphans() -> int: ...
def device_reads_may_fail() -> bool: ...
def device_pending() -> int: ...
def device_advance_generator(count: int, /) -> tuple[int, int]:
    """Gives the seed and the offset from before."""

def device_set_generator(seed: int, offset: int, /) -> None: ...
def device_before_each_op(hook: Callable[..., object] | None, /) -> None: ...
def device_set_source(source: int, /) -> None: ...
def device_after_each_op(hook: Callable[[], object] | None, /) -> None: ...
def device_watch(listener: Callable[..., object] | None, /) -> None:
    """After each program of a barrier, it gets the fields of wk_program_report."""

def device_describe(address: int, /) -> tuple[int, bool, bool]:
    """A storage's serial, whether its value is pending, and whether it is an orphan."""

def device_capture(
    graph: Graph, tensors: tuple[torch.Tensor, ...] = ..., /
) -> tuple[list[tuple[int, int, torch.Tensor]], list[tuple[str, list[int], list[int]]], list[int]]:
    """Builds what the tensors have pending, or all that is, in an empty graph.

    Returns the inputs as (node, holder, value), the records as (name, operands, outputs), and the outputs.
    """

# The graph IR (graph.c, module.c)

LOSS_TILE_ROWS: int
FEWEST_TILED_CLASSES: int
OPS: tuple[str, ...]
FORMATS: tuple[str, ...]
DTYPES: tuple[str, ...]
PASSES: tuple[str, ...]
INSTRUCTIONS: tuple[str, ...]
MAX_RANK: int
DEVICE_OFFSET_BITS: int  # the low bits of an address on the device, which count bytes in its storage

class Graph:
    """A graph under construction; src/ir/ops.def says what each op takes. A bad node is a ValueError."""

    def add(self, op: int, operands: Sequence[int], attributes: Sequence[int], /) -> int: ...
    def dtype(self, value: int, /) -> int: ...
    def shape(self, value: int, /) -> tuple[int, ...]: ...
    def output(self, value: int, /) -> None: ...
    def inline(self, fragment: Graph, inputs: Sequence[int], /) -> tuple[int, ...]: ...
    def bytes(self) -> int: ...
    def nodes(self) -> list[tuple[str, tuple[int, ...], tuple[int, ...]]]:
        """Each node's op, operands and attributes."""
    def text(self) -> str: ...

def counters() -> dict[str, int]: ...
def reset_counters() -> None: ...
def supported_isas() -> tuple[str, ...]: ...
def override_settings(isa: str | None, disabled_passes: str | None, /) -> None: ...
def clear_program_cache(byte_limit: int = 0, /) -> int:
    """As `wk_cache_reset`."""

def fail_new_allocations(armed: bool, /) -> int: ...
def heed_interrupts(main_thread: int, /) -> None: ...
def call_uninterrupted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Signal handlers wait until the function has returned."""

def replace_guard_methods(guard_address: int, device_type: int, /) -> None: ...
def fail_allocation_after(count: int, /) -> bool: ...
def pool_trim() -> None: ...
def pool_bytes_in_use() -> int: ...
def pool_most_bytes_in_use() -> int: ...

# The cache of lowered calls (memo.c)
def recall(hash: int, /) -> Any: ...
def remember(hash: int, item: object, bytes: int, /) -> None: ...
def forget_lowered_calls() -> None: ...

# Functions (function.c, host.c, weight.c)

FAULT_TEXTS: int

def start_host(
    get_num_threads: Callable[[], int],
    allocate: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor],
    dtypes: tuple[torch.dtype, ...],
    with_memory: Callable[[torch.Tensor], torch.Tensor],
    /,
) -> None:
    """`allocate` takes sizes, strides and one of `dtypes`. `with_memory` replaces a tensor without any."""

def symbolic_graph(example: Graph, tape: bytes, /, *extras: object) -> object: ...
def any_serves(graphs: list[object], operands: tuple[Any, ...], result_count: int, /) -> bool: ...

class Function:
    """A `wk_function` with Python as its host. wick._function writes the description."""

    def __init__(self, words: bytes, objects: list[object], /) -> None: ...
    def __call__(self, *inputs: Any) -> tuple[Any, ...]: ...
    def consume(self, inputs: list[Any], /) -> list[Any]:
        """Empties the list, so that each input can die after its last use."""

def repeat(
    condition: Callable[..., Any],
    body: Callable[..., Any],
    inputs: tuple[Any, ...],
    carried: int,
    stacks: bool,
    /,
) -> tuple[Any, ...]:
    """As `wk_repeat`. The condition gives a tuple. If no turn runs, what would be stacked is None."""

def scan(
    body: Callable[..., Any], inputs: tuple[Any, ...], carried: int, scanned: int, outputs: int, rows: int, /
) -> tuple[Any, ...]:
    """As `wk_scan_rows`, with the arrays among the inputs."""

def fault_tag(kind: str, message: str, is_real: bool, /) -> int: ...
def fault_text(tag: int, /) -> tuple[str, str, int]: ...
def describe_fault(tag: int, word: int, /) -> tuple[str, str]:
    """The error's kind and message."""

def overlap(arguments: tuple[Any, ...], written: tuple[bool, ...], /) -> bool:
    """Whether the range of memory that a written tensor spans meets another tensor's."""

CHANNELS_LAST: int
CHANNELS_NOT_LAST: int

def choose_format(precision: int, columns: int, channels: int, is_table: bool, /) -> int | None:
    """As `wk_choose_format`; a place in FORMATS."""

def filter_type(shape: Sequence[int], geometry: Sequence[int], /) -> tuple[int, int, int] | None:
    """As `wk_filter_type`, if `wk_filter_gains`."""

def peek_through(means: object, /) -> None:
    """From now on, tensors that are only read are read through `_torch_private.read_only_export()`."""

class Weight:
    """Serves that tensor until its memory, its layout or its contents change.

    `watch` is its storage's alarms, a function that tells whether a tensor is armed, and one that arms it.
    `importance` is empty, or has a float32 for each channel, which guides quantizing.
    """

    def __init__(
        self, tensor: torch.Tensor, watch: tuple[list[object], Any, Any], importance: bytes, /
    ) -> None: ...
    def serves(self, tensor: torch.Tensor, /) -> bool: ...

# Saved models (model.c). A port is a name, a dtype, and each size's name and range.

FORMAT_VERSION: int

def checksum(file: Any, place: int, /) -> int: ...

class Model:
    def __init__(self, path: bytes, threads: int, /) -> None: ...
    def describe(self) -> tuple[int, int, int, list[tuple[str, str, list[Any], list[Any]]]]:
        """The format's version, the threads, the weights' bytes, and each function's name, structure and
        ports."""
    def new_state(self) -> object: ...
    def read_state(self, state: object, /) -> list[tuple[str, int, tuple[int, ...], memoryview]]:
        """The memory is the state's own, and lasts as long as that."""
    def run(
        self,
        function: int,
        state: object,
        array_type: type,
        output_dtypes: tuple[Any, ...],
        input_dtypes: tuple[Any, ...] | None,
        inputs: tuple[Any, ...],
        /,
    ) -> list[Any] | None:
        """Makes each result as `array_type(shape, dtype, memory)`. Gives None unless the inputs are dense
        arrays of that type with `input_dtypes`. Without those, they are buffers of the ports' dtypes."""

# Replay (replay/*.c)

SCRIPT_WORDS: str

class Tape:
    """What this thread does on the device until `stop`. Regions and entries are named by their indices."""

    def __init__(self, tensors: list[Any], /) -> None: ...
    def __len__(self) -> int: ...
    @staticmethod
    def is_running() -> bool: ...
    def stop(self) -> None: ...
    def problem(self) -> str | None: ...
    def digests(self) -> list[int]: ...
    def numbers(self) -> list[tuple[int, int, int, float, float, float]]: ...
    def regions(self) -> list[tuple[int, int, int, int]]:
        """For each: its first given tensor or -1, its bytes, its precision, and whether it is written to."""

    def transfers(self) -> list[tuple[int, bool, int, bytes | None]]:
        """For each: its entry, whether it is a read, its region and its contents."""

    def random_count(self) -> int: ...
    def locate(self, tensor: object, /) -> tuple[int, int] | None:
        """Its region, and the bytes from that one's start."""

    def plan(
        self,
        sources: dict[int, int],
        results: dict[int, int],
        copies: dict[int, int],
        variables: dict[int, int],
        /,
    ) -> object: ...

def replay_describe(tensor: torch.Tensor, /) -> tuple[int, ...] | None: ...
def replay_script(
    plan: object, words: bytes, constants: tuple[object, ...], register_count: int, number_count: int, /
) -> object: ...
def replay_call(
    recordings: list[tuple[Any, ...]],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    otherwise: Callable[..., Any],
    /,
) -> Any: ...
def replay_take_runs(recordings: list[tuple[Any, ...]], /) -> int: ...
def replay_learn_holders(parameter: torch.Tensor, /, *queries: object) -> None: ...

# Generation (generate/). Sequences are bytes of wk_token, and other lists of tokens are bytes of int64.

def live_decoder(
    functions: list[Any], weights: dict[int, Weight], start: int, layers: int, multiple: int, most: int, /
) -> Model: ...
def generation_of(model: Model, /) -> tuple[tuple[Any, ...], tuple[str | None, ...]] | None:
    """The fields of wk_generation; and the tokenizer, the chat template and the special tokens."""

class Session:
    def __init__(self, model: Model, context: tuple[torch.Tensor, ...] = (), /) -> None: ...
    def generate(
        self, prompt: bytes, settings: tuple[Any, ...], receive: Callable[[int], object], /
    ) -> None: ...
    def search(self, *arguments: Any) -> Any: ...
    def load(self, tokens: bytes, rows: int, layers: list[tuple[int, list[torch.Tensor]]], /) -> None: ...
    def read(
        self, layer: int, plane: int, length: int, /
    ) -> tuple[int, tuple[int, ...], bytearray] | None: ...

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

def rehearse(function: Callable[[], Any], times: Any, /) -> tuple[Any, int]: ...
def team_nanoseconds() -> int: ...
def measure_hand_over(threads: int, stages: bool, /) -> int: ...
def call_described(function: Callable[[], Any], /) -> tuple[Any, str]:
    """Its result, and a line for each run of a program that has a description."""

def start_profile() -> None: ...
def end_profile() -> list[tuple[str, tuple[int, ...]]]:
    """The fields of each wk_timing: its program's description, and the times."""

def measure_limits(threads: int, /) -> tuple[float, float]: ...
def show_steps(range_type: object, /) -> None:
    """From now on each step runs inside `with range_type(name)`, unless that is None."""

def debugs(topic: str, /) -> bool: ...
def current_isa() -> str: ...

# The CUDA target (cuda/)

CUDA_ALIGNMENT: int

class CudaProgram:
    def __new__(cls, graph: Graph, device: int, allocator: Callable[..., Any], /) -> CudaProgram: ...
    def __call__(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        """Gives the outputs that go into no input. The first call compiles."""

class CudaReport:
    """Where the checks of a CUDA graph's kernels report."""

    def __new__(cls, device: int, /) -> CudaReport: ...
    def call(self, function: Callable[[], Any], /) -> Any:
        """The programs that it runs on this thread report here, and do not wait."""
    def is_used(self) -> bool: ...
    def clear(self) -> bool:
        """Whether a check has failed since the last call."""

def cuda_obstacle(device: int, /) -> str | None: ...
def cuda_lacked_op(graph: Graph, /) -> str | None: ...
def cuda_new_stream(device: int, /) -> int: ...
def cuda_signature(arguments: list[Any], device: int, moves: bytes, /) -> bytes | None:
    """The current stream, numbers, CPU scalars, layouts, and the addresses of the tensors that do not move.
    None if an argument is of another kind."""
