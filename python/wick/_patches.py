"""The registry of all that Wick changes in PyTorch, in other libraries and in the process.

A change is a member of `Patch`, and is made by that member's methods. Its value names its row in
docs/patches.md; tests/test_patches.py checks that page, and that nothing is replaced in another way.
"""

import enum
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_MISSING = object()


class Change(NamedTuple):
    patch: "Patch"
    owner: object  # the module or class whose attribute was set, or the function that installed a hook
    attribute: str | None


changes: list[Change] = []  # the lasting ones so far


@enum.unique
class Patch(enum.Enum):
    # Either front end
    # Counts the signal on its way to Python's default handler, so that Ctrl-C can stop a program. Holds it
    # back, with `SIGTERM`, `SIGALRM`, `SIGHUP` and the user signals, while Wick lowers a call, registers the
    # device or resizes a storage.
    SIGINT = "`SIGINT`"
    PROFILER = "The profiler"
    # Once the backend is loaded
    # In a trace for Wick, an op's results get the strides that eager's kernel gives them. Other traces stay
    # as they are.
    FAKE_STRIDES = "Fake tensors"
    # In a trace for Wick, `wick.export`'s included, it may keep fewer than two boxes. Its shape function
    # promises two.
    NMS_COUNT = "torchvision's `nms`"
    # In a trace for Wick, Dynamo enters `nn.LSTM`, `nn.GRU` and `nn.RNN` although `allow_rnn` is not set.
    # Other traces stay as they are.
    RECURRENT = "Recurrent layers"
    # In a trace for Wick, a recurrent layer or a `ctc_loss` becomes one op of Wick's, and `cholesky`, `inv`,
    # `solve` and `lu_factor` of small matrices check inside the program. Other traces stay as they are. An
    # export for Wick makes the same change until it ends.
    COMPOSITES = "Composite ops"
    # Code that Dynamo generates for Wick leaves this event out of a profile. Other backends keep it.
    PREGRAPH = "The `Pregraph bytecode` event"
    # While a graph is traced
    FLOATS = "Python floats"
    OVERLAP = "Inputs that overlap"
    WRITES = "In-place ops"
    INTERPOLATE = "`interpolate`"
    # While `wick.export` runs
    # `batched_nms`, `BoxCoder.decode`, `MultiScaleRoIAlign` and the padding of images get forms with the same
    # results that can be traced for any number of boxes and any size.
    DETECTORS = "torchvision's detectors"
    ROOTS = "`math.sqrt`"
    # While `wick.load_gguf` runs
    # Gives Transformers the numbers of a matrix's rows in place of its floats, for the formats that Wick
    # keeps.
    GGUF = "`gguf.dequantize`"
    # wick.generate
    # From the first use of the name `wick.generate`: hands it the streamer, the assistant and the tokenizers,
    # which Transformers keeps from a custom function. Other calls stay as they are.
    GENERATION_ARGUMENTS = "Transformers' `generate`"
    COMPILING = "`torch.compiler.is_compiling`"
    # With `freeze`
    FROZEN_STEPS = "Fused optimizers"
    # That of tensors and storages, and `resize_as_`, first end a frozen weight's copy-on-write state, which
    # PyTorch's resizing mishandles.
    FROZEN_RESIZING = "`resize_`"
    # The device
    CUSTOM_DEVICE = "The custom device"
    # Six of its C++ methods are replaced with C functions. PyTorch's call Python where they may not throw, so
    # Ctrl-C would abort the process.
    GUARD = "The device guard"
    # The device's entries in the dispatcher for `as_strided`, `view` and four more get the addresses of the
    # CPU's C++ functions, so that a view does not pass through Python.
    VIEWS = "Views"
    # Each thread's default dtype for the device is bfloat16. It is set when the thread starts, or else at its
    # first `torch.autocast`.
    AUTOCAST = "`torch.autocast`"
    DENORMALS = "`torch.set_flush_denormal`"
    # Wick's kernels, and the `prims` ops that it lowers through, stay registered for exit handlers and
    # destructors. While Python shuts down, a tensor or storage that C++ still uses is not freed.
    EXIT = "Exit"
    # Goes on reporting what it did before, so `DataLoader(pin_memory=True)` is as harmless as on the CPU.
    ACCELERATOR = "`torch.accelerator`"
    BACKWARD = "`backward`"
    # Global hooks end a step with a barrier, and put the optimizer's state back if it fails. They ignore
    # optimizers without parameters on the device.
    OPTIMIZERS = "Optimizers"
    # On the device it updates rows without counting the distinct ones, so that a step is one program for all
    # batches of a size. The results are the same.
    SPARSE_ADAM = "`SparseAdam`"
    # Restores the device's generator and autocast even if no argument is on the device, and makes each
    # recomputation start a program.
    CHECKPOINT = "`torch.utils.checkpoint`"
    # Called outside `torch.compile`, they trace their bodies with Dynamo and run them uncompiled. For tensors
    # on the device that need no gradient, Wick's backend compiles them.
    LOOPS = "`scan`, `map` and `while_loop`"
    GENERATOR = "`torch.Generator`"
    PINNING = "Pinned memory"
    COLLECTIVES = "Collectives"
    DATA_PARALLEL = "`DistributedDataParallel`"
    # Creating, resizing, cloning, pickling and saving work for the device's, and `share_memory_` refuses
    # them. A `torch.device` that is sent to another process registers the device there. Other devices behave
    # as before.
    STORAGES = "Storages"
    SAVING = "`torch.save`"
    PRINTING = "Printing"
    HUB_KERNELS = "Hugging Face's `kernels`"
    # Its `safe_int_mm` multiplies bytes on the device, without first printing them.
    TORCHAO = "torchao"
    # wick.integrations
    ACCELERATE = "Accelerate"
    TRAINER = "Transformers' `Trainer`"
    LIGHTNING = "Lightning"
    SAFETENSORS = "safetensors"
    # wick.spmd
    CHECKPOINT_SHARDS = "`torch.distributed.checkpoint`"
    # wick.lazy
    LAZY_BINDINGS = "`torch._lazy`"
    NONZERO = "`nonzero`"
    # torch_xla
    IS_XLA = "`Tensor.is_xla`"
    DYNAMO_SHAPES = "Dynamo's defaults"
    XLA_KERNELS = "`torch.library`"
    PREEMPTION = "`SIGTERM`"
    XLA_GROUP = "The `xla` process group"

    def set(self, owner: object, attribute: str, value: object) -> None:
        setattr(owner, attribute, value)
        if (change := Change(self, owner, attribute)) not in changes:
            changes.append(change)

    def wrap(self, owner: object, attribute: str, wrapper: Callable[[Any], object]) -> None:
        """Replaces the attribute with `wrapper(attribute)`."""
        self.set(owner, attribute, wrapper(getattr(owner, attribute)))

    def call(
        self, install: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result:
        """For a change that a function makes, such as one that registers a hook or a kernel."""
        result = install(*args, **kwargs)
        changes.append(Change(self, install, None))
        return result

    @contextmanager
    def set_meanwhile(self, owner: object, attribute: str, value: object) -> Iterator[None]:
        """A module may lack the attribute, which then hides a builtin from it."""
        original = getattr(owner, attribute, _MISSING)
        try:
            setattr(owner, attribute, value)
            yield
        finally:
            delattr(owner, attribute) if original is _MISSING else setattr(owner, attribute, original)

    def on_import(self, module: str, apply: Callable[[ModuleType], None]) -> None:
        """For a library that the program may never import: calls `apply` once that module has run."""
        if module in sys.modules:
            apply(sys.modules[module])
        else:
            if not _awaited:
                self.call(sys.meta_path.insert, 0, _Finder())
            _awaited.setdefault(module, []).append(apply)


_awaited: dict[str, list[Callable[[ModuleType], None]]] = {}


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for apply in _awaited[self.name]:
            apply(module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _awaited else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec
