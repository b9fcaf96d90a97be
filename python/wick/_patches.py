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
    SIGINT = "`SIGINT`"
    PROFILER = "The profiler"
    # Once the backend is loaded
    FAKE_STRIDES = "Fake tensors"
    NMS_COUNT = "torchvision's `nms`"
    RECURRENT = "Recurrent layers"
    COMPOSITES = "Composite ops"
    # While a graph is traced
    FLOATS = "Python floats"
    OVERLAP = "Inputs that overlap"
    WRITES = "In-place ops"
    INTERPOLATE = "`interpolate`"
    # While `wick.export` runs
    DETECTORS = "torchvision's detectors"
    ROOTS = "`math.sqrt`"
    # While `wick.load_gguf` runs
    GGUF = "`gguf.dequantize`"
    # wick.generate
    GENERATION_ARGUMENTS = "Transformers' `generate`"
    COMPILING = "`torch.compiler.is_compiling`"
    # With `freeze`
    FROZEN_STEPS = "Fused optimizers"
    FROZEN_RESIZING = "`resize_`"
    # The device
    CUSTOM_DEVICE = "The custom device"
    GUARD = "The device guard"
    VIEWS = "Views"
    AUTOCAST = "`torch.autocast`"
    DENORMALS = "`torch.set_flush_denormal`"
    EXIT = "Exit"
    ACCELERATOR = "`torch.accelerator`"
    BACKWARD = "`backward`"
    OPTIMIZERS = "Optimizers"
    SPARSE_ADAM = "`SparseAdam`"
    CHECKPOINT = "`torch.utils.checkpoint`"
    LOOPS = "`scan`, `map` and `while_loop`"
    GENERATOR = "`torch.Generator`"
    PINNING = "Pinned memory"
    COLLECTIVES = "Collectives"
    DATA_PARALLEL = "`DistributedDataParallel`"
    STORAGES = "Storages"
    SAVING = "`torch.save`"
    PRINTING = "Printing"
    HUB_KERNELS = "Hugging Face's `kernels`"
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
