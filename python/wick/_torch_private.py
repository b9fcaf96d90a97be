"""Every private PyTorch name that Wick uses; tests/test_torch_private.py checks what each must do.

Names from Dynamo and AOTAutograd are imported inside functions: loading those takes a second, which a
program that uses only the device should not pay.
"""

import collections
import ctypes
import functools
import importlib
import inspect
import operator
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import CodeType, FrameType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from wick._patches import Patch

# The backend runs on PyTorch 2.11 too, but the device does not.
IS_BEFORE_2_13 = torch.torch_version.TorchVersion(torch.__version__) < "2.13.0a0"

OpOverload = torch._ops.OpOverload
_Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def aten_ops_with_kernel(dispatch_key: str) -> set[str]:
    """Names such as "add.Tensor"."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(dispatch_key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def takes_numbers_for_tensors(op: OpOverload) -> bool:
    namespace, _, name = op._schema.name.partition("::")
    return namespace == "aten" and torch._C._should_allow_numbers_as_tensors(name)


def cpu_kernel(op: OpOverload) -> Callable[..., Any]:
    """Calls the op's CPU kernel, or else its composite one, whatever device the tensors are on."""
    return functools.partial(op._handle.redispatch_boxed, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU))


def call_composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Runs the kernel that defines the op in terms of others, even where another is registered."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def call_sparse_kernel(op: OpOverload, layout: str, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the CPU's kernel for "Sparse" or "SparseCsr" tensors, whatever device they are on."""
    return op._op_dk(getattr(torch._C.DispatchKey, f"{layout}CPU"), *args, **kwargs)


def call_with_derivative(op: OpOverload, *args: Any) -> Any:
    """Runs PyTorch's autograd kernel for the op, and so the device's, even where another is registered."""
    return op._op_dk(torch._C.DispatchKey.Autograd, *args)


# Takes a tuple of sizes, one of strides, and a dtype. It skips the argument parser and the dispatcher.
empty_strided_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


def is_in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_recording_derivatives() -> bool:
    """False inside a kernel that was called by an op's autograd formula."""
    return not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def default_group_timeout() -> timedelta | None:
    """What `init_process_group` was given, if its backend for the CPU has a timeout."""
    group: Any = torch.distributed.group.WORLD
    try:
        timeout: timedelta = group._get_backend(torch.device("cpu")).options._timeout
    except (RuntimeError, AttributeError):
        return None
    return timeout


def hide_from_dynamo(function: Callable[..., Any], callees_too: bool) -> None:
    """Dynamo leaves the function's frames alone. Unlike `torch.compiler.disable`, this imports nothing."""
    frames: Any = torch._C._dynamo.eval_frame
    callees = frames._FrameAction.SKIP if callees_too else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees)
    )


def private_device_name() -> str | None:
    """The name that the process has given to PyTorch's one spare device type."""
    name = torch._C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def claim_private_device(name: str, module: ModuleType) -> None:
    """Makes `name` a device type with `module` as `torch.<name>`; `torch.accelerator` stays as it was."""

    class Hooks(torch._C._acc.PrivateUse1Hooks):
        def is_available(self) -> bool:
            return True

        is_built = is_available

        def has_primary_context(self, device_index: int) -> bool:
            return True

    class Guard(torch._C._acc.DeviceGuard):
        def type_(self) -> Any:
            return torch._C._autograd.DeviceType.PrivateUse1

    for query in ("_accelerator_getAccelerator", "_get_accelerator"):
        Patch.ACCELERATOR.wrap(torch._C, query, lambda ask: partial(lambda answer, *_: answer, ask()))
    # The public function would also steer nn.Transformer to its fused CPU ops and nested tensors.
    Patch.CUSTOM_DEVICE.call(torch._C._rename_privateuse1_backend, name)
    torch._register_device_module(name, module)
    torch._C._acc.register_python_privateuseone_hook(Hooks())
    torch._C._acc.register_python_privateuseone_device_guard(Guard())


# The first virtual functions of a device guard, in the order that _native/guard.c relies on.
GUARD_METHODS = (
    *("type", "exchangeDevice", "getDevice", "setDevice", "uncheckedSetDevice", "getStream"),
    *("getDefaultStream", "getStreamFromGlobalPool", "getNewStream", "exchangeStream"),
)


def private_device_guard() -> tuple[int, int] | None:
    """The C++ guard's address and its device type's number, unless its header shows another order."""
    header = Path(torch.__file__).with_name("include") / "c10/core/impl/DeviceGuardImplInterface.h"
    if header.exists():
        methods = re.findall(r"^\s*virtual .*?(\w+)\(", header.read_text("utf-8"), re.MULTILINE)
        if tuple(methods[: len(GUARD_METHODS)]) != GUARD_METHODS:
            return None
    number = int(torch._C._autograd.DeviceType.PrivateUse1)  # type: ignore[call-overload]
    guards = ctypes.c_void_p * (number + 1)
    library = ctypes.CDLL(torch._C.__file__)
    return guards.in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")[number], number


class _KernelFunction(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in ("functor", "boxed", "unboxed", "sym_unboxed"))


class _OperatorHandle(ctypes.Structure):
    """Padded, so that it is returned through memory as the C++ class is."""

    _fields_ = (("entry", ctypes.c_void_p), ("rest", ctypes.c_void_p * 3))


# The members that those two rely on, in their order.
_DISPATCHER_LAYOUTS = {
    "boxing/BoxedKernel.h": r"private:(?s:.*)> functor_;\s+\w+\* boxed_kernel_func_;\s+};",
    "boxing/KernelFunction.h": r"\);\s+BoxedKernel \w+;\s+void\* unboxed_kernel_func_;\s+void\* sym_unboxed",
    "dispatch/Dispatcher.h": r"(?s){}\s+impl::OperatorEntry op;.*\n  Dispatcher::OperatorDef\* operatorDef_;",
}


@functools.cache
def _kernel_finder() -> Callable[[OpOverload, Any], _KernelFunction] | None:
    """Gives the dispatcher's own record of a kernel. None if PyTorch's headers or symbols have changed."""
    headers, library = Path(torch.__file__).with_name("include") / "ATen/core", ctypes.CDLL(torch._C.__file__)
    try:
        if not all(
            re.search(text, (headers / name).read_text("utf-8")) for name, text in _DISPATCHER_LAYOUTS.items()
        ):
            return None
        pointer, text = ctypes.c_void_p, ctypes.c_char_p
        dispatcher = ctypes.CFUNCTYPE(pointer)(("_ZN3c1010Dispatcher13realSingletonEv", library))()
        find_op = ctypes.CFUNCTYPE(_OperatorHandle, pointer, text, text)(
            ("_ZN3c1010Dispatcher17findSchemaOrThrowEPKcS2_", library)
        )
        find_kernel = ctypes.CFUNCTYPE(pointer, pointer, ctypes.c_uint16)(
            ("_ZNK3c104impl13OperatorEntry20kernelForDispatchKeyENS_11DispatchKeyE", library)
        )
    except (OSError, AttributeError):
        return None

    def find(op: OpOverload, key: Any) -> _KernelFunction:
        handle = find_op(dispatcher, op._schema.name.encode(), op._schema.overload_name.encode())
        return _KernelFunction.from_address(find_kernel(handle.entry, int(key)))

    return find


def skip_python_kernel(op: OpOverload) -> None:
    """For a view whose kernel on the device is `cpu_kernel(op)`: C++ calls the CPU's function directly.

    It takes effect when the device's fallback is registered, which renews the dispatcher's tables.
    """
    keys = (torch._C.DispatchKey.PrivateUse1, torch._C.DispatchKey.CPU)
    find = _kernel_finder()
    if find and all(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys):
        ours, theirs = (find(op, key) for key in keys)
        # Those of aten's own kernels ignore the functor that they are passed.
        if not torch._C._dispatch_dump(op.name()).count("CPU (inactive)"):
            for name in ("unboxed", "sym_unboxed"):
                Patch.VIEWS.set(ours, name, getattr(theirs, name))


def keep_kernels_working_at_exit(libraries: Sequence[torch.library.Library]) -> None:
    """For `atexit`. Earlier handlers run after this one, and destructors after those."""
    # A later handler removes all that was registered from Python. The program's own libraries must still go:
    # their kernels could keep its globals from being destroyed.
    for finalizer, info in list(weakref.finalize._registry.items()):  # type: ignore[attr-defined]
        library = info.weakref() if info.func is torch.library._del_library else None
        if library in libraries or (library and library.ns in ("prims", "wick", "xla")):
            Patch.EXIT.set(finalizer, "atexit", False)

    # While Python shuts down, C++ does not count its references to Python's tensors and storages. A kernel
    # that is called through Python would leave it with freed ones.
    kept: list[object] = []
    is_finalizing = sys.is_finalizing  # module globals may be gone by then

    def keeping_if(count_uses: Callable[[Any], int]) -> Callable[[Any], None]:
        return lambda self: kept.append(self) if is_finalizing() and count_uses(self) > 1 else None

    count_storage = torch._C._storage_Use_Count
    Patch.EXIT.set(torch.Tensor, "__del__", keeping_if(vars(torch._C.TensorBase)["_use_count"]))
    Patch.EXIT.set(torch.UntypedStorage, "__del__", keeping_if(lambda storage: count_storage(storage._cdata)))


def before_recomputing(call: Callable[[], None]) -> None:
    """Both forms of `torch.utils.checkpoint` will call this before they run their function again."""

    def wrap(run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        def call_before(*args: Any) -> Any:
            call()
            return run(*args)

        return call_before

    def apply(module: Any) -> None:
        Patch.CHECKPOINT.wrap(module._recomputation_hook, "__enter__", wrap)
        Patch.CHECKPOINT.wrap(module.CheckpointFunction, "backward", lambda run: staticmethod(wrap(run)))

    Patch.CHECKPOINT.on_import("torch.utils.checkpoint", apply)


def wrap_backward(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replaces the function through which `backward` and `grad` enter autograd's engine."""
    wrapped = wrap(torch.autograd.graph._engine_run_backward)
    for module in (torch.autograd, torch.autograd.graph):
        Patch.BACKWARD.set(module, "_engine_run_backward", wrapped)


def compile_loops_if(is_wanted: Callable[[Any], bool], backend: str) -> None:
    """An uncompiled `scan`, `map` or `while_loop` goes through Dynamo, with a backend that compiles nothing.
    It gets this one where its arguments are wanted, unless a mode or a transform is watching. A loop that
    needs a gradient stays as it is, since a compiled one has no second derivative."""
    loops = ("run_flattened_scan", "run_flattened_map", "_while_loop_op_wrapper")

    def unless_differentiated(graph: Any, examples: list[Any]) -> Any:
        needs_gradient = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in examples)
        return torch._dynamo.lookup_backend("eager" if needs_gradient else backend)(graph, examples)

    def patch(module: Any) -> None:
        def wrap(call: Callable[..., Any]) -> Callable[..., Any]:
            def compile_and_call(function: Any, args: Any, kwargs: Any = None) -> Any:
                is_watched = torch._C._len_torch_dispatch_stack() or is_transforming()
                if getattr(function, "__name__", "") not in loops or is_watched or not is_wanted(args):
                    return call(function, args, kwargs)
                with module.setup_compilation_env():
                    compiled = torch.compile(function, backend=unless_differentiated, fullgraph=True)
                    return compiled(*args, **(kwargs or {}))

            return compile_and_call

        if hasattr(module, "_hop_compile_and_call"):
            Patch.LOOPS.wrap(module, "_hop_compile_and_call", wrap)

    Patch.LOOPS.on_import("torch._higher_order_ops.utils", patch)


def wrap_sparse_adam(wrap: Callable[[Callable[..., None]], Callable[..., None]]) -> None:
    """Replaces the function that `SparseAdam.step` gives a group's parameters, gradients and state."""
    Patch.SPARSE_ADAM.wrap(importlib.import_module("torch.optim._functional"), "sparse_adam", wrap)


def before_saving(prepare: Callable[[object, Any], None]) -> None:
    """`torch.save`, under any name, gives `prepare` its object and pickle module before it opens the file."""

    def wrap(check: Callable[[Any], None]) -> Callable[[Any], None]:
        def check_and_prepare(file: Any) -> None:
            check(file)
            arguments = sys._getframe(1).f_locals
            prepare(arguments["obj"], arguments["pickle_module"])

        return check_and_prepare

    Patch.SAVING.wrap(torch.serialization, "_check_save_filelike", wrap)


@contextmanager
def timing_ops(nanoseconds: collections.Counter[str]) -> Iterator[None]:
    """Adds this thread's time in each outermost op, unless a profiler runs. Kineto's would print."""
    if torch.autograd._profiler_enabled():
        yield
        return
    state, experimental = torch.autograd.ProfilerState.CPU, torch._C._profiler._ExperimentalConfig()
    torch.autograd._enable_profiler_legacy(
        torch.autograd.ProfilerConfig(state, False, False, False, False, False, experimental)
    )
    try:
        yield
    finally:
        threads: Any = torch.autograd._disable_profiler_legacy()
    for records in threads:
        start = None
        for record in records:
            if start is None and record.kind() == "push" and re.fullmatch(r"\w+::\w+", record.name()):
                start = record
            elif start is not None and record.kind() == "pop" and record.handle() == start.handle():
                nanoseconds[start.name()] += round(1e3 * start.cpu_elapsed_us(record))
                start = None


def profiler_range(name: str) -> AbstractContextManager[None]:
    return torch._C._profiler._RecordFunctionFast(name)


def frames_traced() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return int(utils.counters["frames"]["total"]) if utils else 0


def follow_profiler(tell: Callable[[Any], None]) -> None:
    """While torch.profiler records, `tell` has been given the C type of its ranges; else None."""
    profiler = torch.autograd.profiler
    set_enabled = profiler._set_is_profiler_enabled

    def set_and_tell(enable: bool) -> None:
        set_enabled(enable)
        tell(torch._C._profiler._RecordFunctionFast if enable else None)

    Patch.PROFILER.set(profiler, "_set_is_profiler_enabled", set_and_tell)
    set_and_tell(profiler._is_profiler_enabled)


def graph_break_of(module: GraphModule) -> tuple[str, list[tuple[str, int]]] | None:
    """If one of Dynamo's graphs ends in a break: why, and the files and lines that led there."""
    found = getattr(module, "compile_subgraph_reason", None)
    if found is None or not found.graph_break:
        return None
    places = [(frame.filename, frame.lineno) for frame in found.user_stack]
    return found.reason.strip().partition("\n")[0], places


def prepare_printed_tensors(prepare: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """The elements that `repr` shows of a tensor are those of `prepare(tensor)`."""
    original: Any = torch._tensor_str._tensor_str
    Patch.PRINTING.set(torch._tensor_str, "_tensor_str", lambda self, indent: original(prepare(self), indent))


negated_view = torch._neg_view


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """One for the Python object, and one for each tensor on the storage."""
    return torch._C._storage_Use_Count(storage._cdata)


# What counts a tensor's holders in C++; and its storage, that one's pointer, and what counts its holders.
HOLDER_QUERIES = (
    torch.Tensor._use_count,  # type: ignore[attr-defined]
    torch.Tensor.untyped_storage,
    "_cdata",
    torch._C._storage_Use_Count,
)
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
# Functions, with their arguments, whose answers are false unless something must see each op.
_INTERCEPTORS = (
    (torch._C._len_torch_dispatch_stack,),
    (torch._C._are_functorch_transforms_active,),
    (torch._C._autograd._top_saved_tensors_default_hooks, True),
    (torch._C._is_tracing,),
)
MODE_QUERIES = (
    *_INTERCEPTORS,
    (torch._C._len_torch_function_stack,),
    (torch._C._get_deterministic_algorithms,),
    (vars(torch.autograd.forward_ad).get, "_current_level"),
)
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
increment_versions = torch._C._increment_version


def call_past_mode(function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
    """Function modes see the calls inside it, but not this one. In PyTorch 2.11 they see none."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, types, args, kwargs)
    with torch._C.DisableTorchFunction():
        return function(*args, **kwargs)


def function_modes() -> list[Any]:
    modes: list[Any] = torch.overrides._get_current_function_mode_stack()
    return modes


def is_intercepted() -> bool:
    """Whether a mode other than a default device, a transform, a tracer or a hook wants to see each op."""
    has_mode = any(type(mode).__name__ != "DeviceContext" for mode in function_modes())
    return (
        has_mode
        or is_in_forward_mode()
        or is_in_backward()
        or any(ask(*args) for ask, *args in _INTERCEPTORS)
    )


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def cuda_kernel_settings() -> tuple[Any, ...]:
    """The switches that change the results of cuBLAS's and cuDNN's calls."""
    precision = torch._C._get_fp32_precision_getter
    return (
        precision("cuda", "matmul"),
        precision("cuda", "conv"),
        torch._C._get_cudnn_enabled(),
        torch._C._get_cudnn_deterministic(),
        torch._C._get_deterministic_algorithms(),
    )


copy_each = torch._foreach_copy_


def version_if_any(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The dense tensors that a COO or CSR tensor consists of, whether or not it is coalesced."""
    if tensor.is_sparse:
        return tensor._indices(), tensor._values()
    return tensor.crow_indices(), tensor.col_indices(), tensor.values()


def is_op(function: object) -> bool:
    return isinstance(function, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def enters_compiled_code(code: CodeType) -> bool:
    """Whether this is what `torch.compile` wraps a function in."""
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


def swap_storages(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Exchanges their memory and sizes, unless those differ and neither is 0. Tensors stay where they are."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def untyped(storage: torch.UntypedStorage | torch.TypedStorage) -> torch.UntypedStorage:
    """As `storage.untyped()`, without its warning."""
    return storage._untyped_storage if isinstance(storage, torch.TypedStorage) else storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


# Methods of UntypedStorage that take the data pointer for CPU memory.
RAW_STORAGE_METHODS = ("_byteswap", "_share_fd_cpu_", "_share_filename_cpu_")


def plain_dispatch() -> AbstractContextManager[None]:
    """Ops run as in a fresh thread: any dispatch, autocast, transform or mode under way is set aside."""
    return _dispatch_state(uses_python=False)


@functools.cache
def _dispatch_keys(uses_python: bool) -> tuple[Any, Any]:
    key, key_set = torch._C.DispatchKey, torch._C.DispatchKeySet
    included = key_set(key.BackendSelect) | key_set(key.ADInplaceOrView)
    excluded = key_set(key.AutocastCPU) | key_set(key.PythonDispatcher)
    if uses_python:
        return included | key_set(key.Python), excluded
    return included, excluded | key_set(key.Python) | key_set(key.PythonTLSSnapshot)


@contextmanager
def _dispatch_state(uses_python: bool) -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch._C._ForceDispatchKeyGuard(*_dispatch_keys(uses_python)),
        torch._C.DisableTorchFunction(),
    ):
        yield


class _Interceptor:
    """The least that PyTorch takes for a dispatch mode. A TorchDispatchMode would import Dynamo."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(op, args, kwargs or {})


@contextmanager
def watched(handler: Callable[..., Any]) -> Iterator[None]:
    """Every op that is not a composite goes to `handler(op, args, kwargs)` instead of a kernel. The modes
    under way serve the ops that it calls."""
    torch._C._push_on_torch_dispatch_stack(_Interceptor(handler))  # type: ignore[arg-type]
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


@contextmanager
def intercepted(handler: Callable[..., Any]) -> Iterator[None]:
    """As `watched`, with all that is under way set aside."""
    with _dispatch_state(uses_python=True), watched(_dispatch_state(uses_python=False)(handler)):
        yield


class _Placeholder(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


def placeholder_tensor(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """A CPU tensor without memory, for use under `intercepted`."""
    return torch.Tensor._make_wrapper_subclass(
        _Placeholder, shape, strides, dtype=dtype, device=torch.device("cpu")
    )


def decomposition_of(op: OpOverload) -> Callable[..., Any]:
    """An aten op in terms of simpler ops and prims, or a prim in terms of aten ops."""
    function: Callable[..., Any] = (
        op.impl_aten if op.namespace == "prims" else torch._decomp.decomposition_table[op]  # type: ignore
    )
    return function


# torch.compile

HigherOrderOperator = torch._ops.HigherOrderOperator


def specialize_shapes_and_floats() -> None:
    """Has Dynamo trace again for each new size or float, unless it is told `dynamic=True`."""
    from torch._dynamo import config

    Patch.DYNAMO_SHAPES.set(config, "automatic_dynamic_shapes", False)
    Patch.DYNAMO_SHAPES.set(config, "specialize_float", True)


def plain_kernel(op: HigherOrderOperator) -> Callable[..., Any]:
    """What the op does on ordinary tensors, with no gradient or mode. Its bodies may be any callables."""
    from torch.utils._python_dispatch import _disable_current_modes

    kernel = op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd]

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch._C._len_torch_dispatch_stack():
            return kernel(*args, **kwargs)
        with _disable_current_modes():  # such as the one with which AOTAutograd watches a first call
            return kernel(*args, **kwargs)

    return call


def is_zero_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value._is_zerotensor()


def symbol_hint(number: _Symbolic) -> int | float | bool | None:
    """The value in the traced call, if there was one. Asking adds no guard."""
    hint = number.node.hint
    return hint if isinstance(hint, int | float) else None


def symbols_in(numbers: Iterable[object]) -> set[object]:
    """The variables on which the symbolic integers among these depend."""
    expressions = {number.node.expr for number in numbers if isinstance(number, torch.SymInt)}
    return {symbol for expression in expressions for symbol in expression.free_symbols}


def expression_of(number: Any) -> Any:
    """An int where the number is a known integer; else its formula, which can be hashed and compared."""
    if not isinstance(number, torch.SymInt):
        return number
    expression = number.node.expr
    return int(expression) if expression.is_Integer else expression


_INTEGER_FUNCTIONS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


def take_apart(expression: Any) -> tuple[Callable[[Any, Any], Any], list[Any]] | None:
    """A function of two integers and the parts that it folds into the formula, if there is one."""
    parts = [int(part) if part.is_Integer else part for part in expression.args]
    name = type(expression).__name__
    if name in ("Pow", "PowByNatural") and isinstance(parts[1], int) and parts[1] > 1:
        return operator.mul, parts[:1] * parts[1]
    return (_INTEGER_FUNCTIONS[name], parts) if name in _INTEGER_FUNCTIONS else None


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether it is a fake of a plain tensor, not of a subclass."""
    return type(tensor) is torch._subclasses.FakeTensor


def is_plain_or_traced(tensor: torch.Tensor) -> bool:
    """Whether it is a strided tensor of no subclass, or what a tracer puts in the place of one."""
    traced = (torch._subclasses.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor)
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    is_batched = torch._C._functorch.is_legacy_batchedtensor(tensor)  # as `is_grads_batched` makes them
    return is_strided and not is_batched and type(tensor) in (torch.Tensor, torch.nn.Parameter, *traced)


def wrap_fake_dispatch(wrapper: Callable[..., Any]) -> None:
    """Every op on fake tensors goes to `wrapper(run, op, args, kwargs)`, where `run()` gives its result."""

    def wrap(dispatch: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return wrapper(partial(dispatch, mode, op, types, args, kwargs), op, args, kwargs or {})

        hide_from_dynamo(wrapped, callees_too=True)
        return wrapped

    Patch.FAKE_STRIDES.wrap(torch._subclasses.FakeTensorMode, "dispatch", wrap)


def counts_from_zero() -> AbstractContextManager[None]:
    """torchvision's shape function for `nms` asks for its count in an old way, which promises 2 or more."""
    context = torch._library.fake_impl.FakeImplCtx
    return Patch.NMS_COUNT.set_meanwhile(context, "create_unbacked_symint", context.new_dynamic_size)


def functionalization_wrapped(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Ops that AOTAutograd makes functional go to `wrapper(dispatch, op, args, kwargs)`, which calls
    `dispatch(op, args, kwargs)` for that op or others."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    original = FunctionalTensorMode.__torch_dispatch__

    def wrapped(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return wrapper(lambda op, *rest: original(mode, op, types, *rest), op, args, kwargs or {})

    return Patch.WRITES.set_meanwhile(FunctionalTensorMode, "__torch_dispatch__", wrapped)


def backend_traced_for() -> object:
    """If Dynamo is tracing on this thread: the function that will get the graph, unwrapped."""
    tracing = sys.modules.get("torch._dynamo.symbolic_convert")
    found = getattr(tracing.tls, "current_tx", None) if tracing else None
    for name in (
        "output",
        "compiler_fn",
        "__self__",
        "backend_compile_fn",
        "_torchdynamo_orig_backend",
        "compiler_fn",
    ):
        found = getattr(found, name, found)
    return found


def is_composite(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def has_cuda_kernel(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CUDA)


def is_transforming() -> bool:
    """Whether forward-mode differentiation or one of torch.func's transforms is under way."""
    return is_in_forward_mode() or torch._C._are_functorch_transforms_active()


@contextmanager
def faking(example: Any) -> Iterator[None]:
    """Ops make fake tensors like that one, as they do while Dynamo traces, and record no gradient."""
    from torch._dispatch.python import enable_python_dispatcher

    with torch.inference_mode(False), torch.no_grad(), example.fake_mode, enable_python_dispatcher():
        yield


def is_state(placeholder: Node) -> bool:
    """Whether that input of Dynamo's graph is a parameter or a buffer."""
    source = getattr(placeholder, "_dynamo_source", None)
    is_buffer = source is not None and re.search(r"\._buffers\b[^.]*$", source.name) is not None
    return is_buffer or isinstance(dynamo_example(placeholder), torch.nn.Parameter)


is_copy_on_write: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def address_of(tensor: torch.Tensor) -> int:
    """Of its first element. Unlike `data_ptr`, asking ends no copy-on-write state."""
    start: int = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return start + int(tensor.storage_offset()) * tensor.itemsize


def make_copy_on_write(tensor: torch.Tensor) -> bool:
    """Until something asks its storage for a mutable pointer. False for memory that is not PyTorch's own."""
    with plain_dispatch(), suppress(RuntimeError):
        torch._lazy_clone(tensor.detach())
    return is_copy_on_write(tensor)


def read_only_export() -> object:
    """What `_native.peek_through` takes. Before PyTorch 2.14, it exports an alias."""
    if hasattr(torch._C, "_const_dlpack_exchange_api"):
        return torch._C._const_dlpack_exchange_api()

    @functools.lru_cache(maxsize=1 << 14)
    def alias(address: int, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> torch.Tensor:
        with plain_dispatch():
            unowned = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), 1 << 62)
            return torch.empty(0, dtype=dtype).set_(unowned, 0, shape, strides)

    return lambda x: alias(address_of(x), x.dtype, x.shape, x.stride()) if is_copy_on_write(x) else x


def dynamo_example(node: Node) -> object:
    return node.meta.get("example_value")


def lifted_state(module: GraphModule) -> list[torch.Tensor]:
    """The module's own tensors, which AOTAutograd puts before its inputs."""
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return [tensor for _, tensor in named]


def resizes_storage(node: Node) -> bool:
    """In Dynamo's graph or AOTAutograd's. The arguments are a tensor and a number of bytes."""
    return str(node.target).startswith("inductor.resize_storage_bytes_")


def aot_autograd(
    module: GraphModule, example_inputs: Sequence[Any], inputs_are_apart: bool = False, **compilers: Any
) -> Callable[..., Any]:
    """AOTAutograd, with writes to inputs kept in the graphs and with changing Python floats left as they are.

    Its own treatment of such floats turns a few uses into tensors and compiles anew for any other, such as
    the `alpha` that carries a learning rate.
    """
    from torch._dynamo.utils import flatten_graph_inputs
    from torch._functorch._aot_autograd import graph_compile, runtime_wrappers
    from torch._functorch.aot_autograd import aot_module_simplified

    compile_flat: Callable[..., Callable[..., Any]] = partial(
        aot_module_simplified, keep_inference_input_mutations=True, **compilers
    )
    # Dynamo also marks the other tensors that a module holds.
    for node in module.graph.find_nodes(op="placeholder"):
        node.meta.get("tensor_dict", {})["_dynamo_static_input_type"] = (
            "unguarded" if is_state(node) else None
        )
    # Where Dynamo has split a DistributedDataParallel model into pieces, it would have each answer its first
    # call with fake tensors, and count them. Both serve its own wrapper of AOTAutograd, which Wick skips.
    if context := torch._guards.TracingContext.try_get():
        context.fakify_first_call, context.ddp_optimizer_ctx = False, None
    overlapping: Callable[..., set[int]] = (
        (lambda *_: set()) if inputs_are_apart else vars(runtime_wrappers)["compute_overlapping_inputs"]
    )
    with (
        Patch.FLOATS.set_meanwhile(graph_compile, "tensorify_python_scalars", drop_guarded_floats),
        Patch.OVERLAP.set_meanwhile(runtime_wrappers, "compute_overlapping_inputs", overlapping),
    ):
        if any(isinstance(example, list | tuple | dict) for example in example_inputs):
            return flatten_graph_inputs(module, example_inputs, compile_flat)  # compiled autograd's graphs
        return compile_flat(module, example_inputs)


def may_be_saved(module: GraphModule) -> bool:
    """Whether the graph comes from `aot_compile`."""
    return hasattr(module, "_backend_id") and torch._functorch.config.force_autograd_cache


@contextmanager
def compiling_ahead(savable: type) -> Iterator[None]:
    """Has `aot_compile` accept that class, and AOTAutograd keep out of the cache that serves Inductor."""
    from torch._dynamo.aot_compile_types import SerializableCallable
    from torch._dynamo.convert_frame import compile_lock

    SerializableCallable.register(savable)
    unsaved = {"force_autograd_cache": False, "bundled_autograd_cache": False}
    with compile_lock, torch._functorch.config.patch(unsaved):
        yield


def pickled_trace(module: GraphModule, examples: Sequence[Any]) -> bytes:
    """Dynamo's graph with its fake tensors and symbols, and with no input's values."""
    from torch.fx import _graph_pickler as pickling

    class Pickler(pickling.GraphPickler):
        def reducer_override(self, each: Any) -> Any:
            if isinstance(each, _Symbolic):  # PyTorch's takes only a SymInt.
                return type(each), (each.node,)
            if isinstance(each, pickling.SymNode):
                return type(each), (each._expr, each.shape_env, each.pytype, each._hint)
            if isinstance(each, pickling.FakeTensorMode):  # PyTorch forgets that of a view's base.
                return getattr, (self._unpickle_state, "fake_mode")
            return super().reducer_override(each)

    context = torch._guards.TracingContext.get()

    def fake(example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return example
        sizes = context.tensor_to_context.get(example)
        mode: Any = context.fake_mode
        return mode.from_tensor(example, symbolic_context=sizes, source=sizes and sizes.tensor_source)

    kept = ("example_value", "stack_trace", "tensor_dict", "unbacked_bindings", "custom")
    sources = [getattr(node, "_dynamo_source", None) for node in module.graph.find_nodes(op="placeholder")]
    fakes = [*map(fake, examples)]
    numbers = [getattr(each, "item_memo", None) for each in fakes]  # A Python float arrives as a tensor.
    return Pickler.dumps((module, fakes, sources, numbers), pickling.Options(None, kept.__contains__))


@contextmanager
def unpickled_trace(data: bytes, arguments: Sequence[Any]) -> Iterator[tuple[GraphModule, list[Any]]]:
    """The graph and its examples as Dynamo gives them to a backend: with real tensors, here a call's, for
    which the fake mode remembers the trace's."""
    from torch._subclasses import FakeTensorMode
    from torch.fx._graph_pickler import GraphPickler
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = FakeTensorMode(shape_env=ShapeEnv())
    loaded: Any = GraphPickler.loads(data, mode)
    module, fakes, sources, numbers = loaded
    for part in module.modules():
        if isinstance(part, GraphModule):
            part.recompile()
    for node, source in zip(module.graph.find_nodes(op="placeholder"), sources, strict=True):
        node._dynamo_source = source
    examples = [*fakes]
    for index, (fake, number, argument) in enumerate(zip(fakes, numbers, arguments, strict=True)):
        if isinstance(fake, torch.Tensor):
            examples[index] = argument
            mode.fake_tensor_converter.set_tensor_memo(argument, fakes[index])
        if number is not None:
            fake.item_memo = number
    with torch._guards.tracing(torch._guards.TracingContext(mode)):
        yield module, examples


def drop_guarded_floats(*_: object) -> None:
    """Has Dynamo trace again, without the floats that turned out to be guarded to one value as inputs."""
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis
    from torch._dynamo.symbolic_convert import TensorifyState
    from torch.utils._sympy.symbol import SymT, symbol_is_type

    context: Any = torch._guards.TracingContext.try_get()
    shape_env = context and context.fake_mode and context.fake_mode.shape_env
    if not shape_env or not torch._guards.CompileContext.try_get():  # `aot_compile` cannot trace again.
        return
    guarded = [
        str(symbol)
        for symbol, value in shape_env.replacements.items()
        if symbol_is_type(symbol, SymT.FLOAT) and value.is_number
    ]
    new = [name for name in guarded if not TensorifyState.should_specialize(name)]
    for name in new:
        TensorifyState.specialize(name)
    if new:
        raise TensorifyScalarRestartAnalysis


def boxed(function: Callable[[list[Any]], list[Any]]) -> Callable[[list[Any]], list[Any]]:
    """Tells AOTAutograd to hand over the arguments as one list, keeping no reference to them."""
    wrapper = partial(function)
    vars(wrapper)["_boxed_call"] = True
    return wrapper


class TraceFacts(NamedTuple):
    state_inputs: list[int]  # the parameters and buffers among the graph's inputs
    mutated_inputs: list[bool]
    visible_output_count: int  # the forward graph's further outputs are saved for the backward pass
    versioned_inputs: list[int]  # those that the graph itself writes, and whose version must show that
    has_epilogue: bool  # whether AOTAutograd has more to do after the graph than to return its outputs
    trained_inputs: list[bool]  # whether each requires a gradient


def finish_trace() -> TraceFacts:
    """For a compiler that AOTAutograd has called with a forward or inference graph."""
    metadata = torch._guards.TracingContext.get().fw_metadata
    assert metadata is not None
    # Wick overwrites no saved tensor. Were some listed as donated, retain_graph would be refused.
    metadata.bw_donated_idxs = []
    mutated = [bool(info.mutates_data) for info in metadata.input_info]
    has_epilogue = bool(
        any(
            info.mutation_type.name == "MUTATED_OUT_GRAPH" or info.mutates_metadata
            for info in metadata.input_info
        )
        or any(info.output_type.name != "non_alias" for info in metadata.output_info)
        or metadata.tokens
        or metadata.num_forward != metadata.num_outputs
        or metadata.grad_enabled_mutation is not None
        or any(hasattr(info.raw_type, "__tensor_flatten__") for info in metadata.output_info)
    )
    versioned = list(metadata.mutated_graph_handled_indices_seen_by_autograd)
    trained = [bool(info.requires_grad) for info in metadata.input_info]
    return TraceFacts(
        list(metadata.static_input_indices), mutated, metadata.num_forward, versioned, has_epilogue, trained
    )


def is_tangent(node: Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


def is_primal(node: Node) -> bool:
    return node.op == "placeholder" and "primals" in str(node.target)


def input_number(node: Node) -> int | None:
    """Of the argument that a joint graph's placeholder is, or is a part of if that is a tensor subclass."""
    described = node.meta.get("desc")
    return getattr(getattr(described, "base", described), "idx", None)


def forward_nodes(joint: Graph) -> list[Node]:
    """What `default_partition` takes for the forward half."""
    every = list(joint.nodes)
    last = max(
        index
        for index, node in enumerate(every)
        if node.op == "placeholder" or node.meta.get("partitioner_tag") == "is_forward"
    )
    return [node for node in every[: last + 1] if not is_tangent(node)]


def must_be_in_forward(node: Node) -> bool:
    return bool(node.meta.get("partitioner_tag") == "must_be_in_forward")


def mark_as_backward(node: Node) -> None:
    node.meta["partitioner_tag"] = "is_backward"


def checkpoint_of(node: Node) -> int | None:
    """The number of the activation checkpoint around the node."""
    return node.meta.get("ac_graph_id", 0) if "recompute" in node.meta else None


def is_kept_by_checkpoint(node: Node) -> bool:
    """Whether a selective checkpoint's policy asks to save the node."""
    from torch.utils.checkpoint import CheckpointPolicy

    return node.meta.get("recompute") in (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


def forget_checkpoint(node: Node) -> None:
    node.meta.pop("recompute", None)


def default_partition(joint: GraphModule, inputs: Any, **keywords: Any) -> tuple[GraphModule, GraphModule]:
    from torch._functorch.partitioners import default_partition

    return default_partition(joint, inputs, **keywords)


# torch.distributed


def collective_ops() -> dict[str, OpOverload]:
    """The ops through which a process group reaches its backend; none where PyTorch has no such groups."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1")
    short = [name.removeprefix("c10d::") for name in names if name.startswith("c10d::")]
    return {name: getattr(torch.ops.c10d, name).default for name in short}


def unboxed_work(work: torch.ScriptObject) -> Any:
    """The `Work` that one of those ops returned, or None."""
    return torch.distributed.Work.unbox(work)


def rank_in(group: torch.ScriptObject) -> int:
    """This process's, in the group that one of those ops was given."""
    return torch.distributed.ProcessGroup.unbox(group).rank()


def boxed_work_of(future: torch.futures.Future[Any]) -> Any:
    """What one of those ops can return. Only the future reports a failure; the work's `wait` does not."""
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def is_backward_entry(frame: FrameType | None) -> bool:
    """Whether it is the frame that calls autograd's engine, so that its callees were called from C++."""
    return frame is not None and frame.f_code.co_name == "_engine_run_backward"


# torch._lazy and torch_xla


def replace_lazy_bindings(
    functions: Mapping[str, Callable[..., Any]], wrap_extract: Callable[[Any], Callable[..., Any]]
) -> None:
    """Puts these in place of the C++ functions of `torch._lazy`, and wraps its `extract_compiled_graph`."""
    from torch._lazy import extract_compiled_graph as extracting

    for module in (torch._C._lazy, torch._C._lazy_ts_backend):
        for name in functions.keys() & vars(module):
            Patch.LAZY_BINDINGS.set(module, name, functions[name])
    Patch.LAZY_BINDINGS.wrap(extracting, "extract_compiled_graph", wrap_extract)


def version_of(tensor: torch.Tensor) -> int:
    """How often PyTorch has seen the tensor written to."""
    return tensor._version


tree_leaves = torch.utils._pytree.tree_leaves
tree_map = torch.utils._pytree.tree_map


@contextmanager
def tracing_kernels_replaced(
    op: OpOverload,
    replace: Callable[[Callable[..., Any]], Callable[..., Any]] | None,
    patch: Patch = Patch.INTERPOLATE,
) -> Iterator[None]:
    """Replaces, or removes, the Python kernels that take an op apart before a tracer sees it."""
    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
    kernels = {key: kernel for key, kernel in op.py_kernels.items() if key not in keys}
    if replace:
        kernels |= {key: replace(op.py_kernels[key]) for key in keys if key in op.py_kernels}
    try:
        with patch.set_meanwhile(op, "py_kernels", kernels):
            op._dispatch_cache.clear()
            yield
    finally:
        op._dispatch_cache.clear()


@contextmanager
def decompositions_replaced(
    op: OpOverload, replace: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> Iterator[None]:
    """As `tracing_kernels_replaced`, for a composite whose kernel may be in C++. The decomposition that gives
    fake tensors a recurrent layer's shapes is replaced too."""
    table, key = torch._decomp.decomposition_table, torch._C.DispatchKey.CompositeImplicitAutograd
    originals: dict[Any, Any] = {op: table[op]} if op in table else {}
    try:
        table.update({each: replace(original) for each, original in originals.items()})
        with (
            Patch.COMPOSITES.set_meanwhile(op, "py_kernels", {**op.py_kernels, key: composite_kernel(op)}),
            tracing_kernels_replaced(op, replace, Patch.COMPOSITES),
        ):
            yield
    finally:
        table.update(originals)


def allow_rnn_if(is_allowed: Callable[[], bool]) -> None:
    """Dynamo then traces `nn.LSTM`, `nn.GRU` and `nn.RNN`, as it does for all if `allow_rnn` is set."""
    from torch._dynamo.variables.builder import VariableBuilder

    def wrap(wrap_module: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(builder: Any, module: Any) -> Any:
            if not (isinstance(module, torch.nn.RNNBase) and is_allowed()):
                return wrap_module(builder, module)
            with torch._dynamo.config.patch(allow_rnn=True):
                return wrap_module(builder, module)

        return wrapped

    if not IS_BEFORE_2_13:  # That Dynamo would then fail on `pad_packed_sequence`.
        Patch.RECURRENT.wrap(VariableBuilder, "wrap_module", wrap)


def skip_pregraph_event_if(is_skipped: Callable[[], bool]) -> None:
    """Dynamo's code then fetches a graph's inputs without two Python calls for a profiler's event."""
    from torch._dynamo.codegen import PyCodegen

    def wrap(make_call: Callable[..., None]) -> Callable[..., None]:
        def wrapped(*arguments: Any) -> None:
            with torch._dynamo.config.patch({"record_runtime_overhead": False} if is_skipped() else {}):
                make_call(*arguments)

        return wrapped

    Patch.PREGRAPH.wrap(PyCodegen, "make_call_generated_code", wrap)


def break_graph_unless_rnn_allowed(reason: str) -> None:
    """From a kernel that Dynamo runs on fake tensors."""
    if not torch._dynamo.config.allow_rnn:
        raise torch._dynamo.exc.Unsupported(reason)


def resized_sizes(x: torch.Tensor, scales: Sequence[float]) -> list[int]:
    """What `interpolate` makes of sizes that may be variables."""
    from torch._decomp.decompositions import upsample_compute_output_size

    sizes: list[int] = upsample_compute_output_size(x.size(), None, scales)
    return sizes


# torch.export


def fake_mode_of(graph: Graph) -> AbstractContextManager[Any]:
    from torch._guards import detect_fake_mode
    from torch._subclasses import FakeTensorMode

    return detect_fake_mode([node.meta.get("val") for node in graph.nodes]) or FakeTensorMode()


def composite_kernel(op: OpOverload) -> Callable[..., Any]:
    """What takes the op apart while a graph is traced."""
    return op.py_kernels.get(torch._C.DispatchKey.CompositeImplicitAutograd, partial(call_composite, op))


def branches_of(spec: Any) -> tuple[str, list[tuple[Any, Any]]] | None:
    """What kind of container a part of a pytree is, and its branches with their keys; None for a leaf."""
    if spec.is_leaf():
        return None
    branches, context = spec.children(), spec.context
    if spec.type in (dict, collections.OrderedDict):
        return "dict", [*zip(context, branches, strict=True)]
    if hasattr(context, "_fields"):
        return "fields", [*zip(context._fields, branches, strict=True)]
    # A dataclass lists its fields with values, and those without.
    keys = context[0] if isinstance(context, list) and context and isinstance(context[0], list) else context
    if isinstance(keys, list) and len(keys) == len(branches) and all(isinstance(key, str) for key in keys):
        return "record", [*zip(keys, branches, strict=True)]
    return "list" if spec.type is list else "tuple", [*enumerate(branches)]


def arguments_of(program: Any) -> list[tuple[str, Any]]:
    """Each argument's name and pytree, in the order of the graph's inputs."""
    positional, named = program.call_spec.in_spec.children()
    names = program.module_call_graph[0].signature.forward_arg_names or []
    numbered = [names[i] if i < len(names) else f"arg{i}" for i in range(positional.num_children)]
    return [*zip([*numbered, *named.context], [*positional.children(), *named.children()], strict=True)]


def programs_in(archive: Any) -> dict[str, Any]:
    """All those of a .pt2 file, by name. `torch.export.load` gives one, and hides why it could not."""
    from torch.export.pt2_archive._package import load_pt2

    return load_pt2(archive).exported_programs


def dimensions_of(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> list[Any]:
    """The part of `dynamic_shapes` for each leaf of the arguments; none if it has another form than those."""
    if not isinstance(dynamic_shapes, dict | list | tuple):
        return []
    try:
        if isinstance(dynamic_shapes, dict):
            names = [*inspect.signature(model.forward).bind_partial(*args).arguments, *kwargs]
            dynamic_shapes = [dynamic_shapes[name] for name in names]
        spec = torch.utils._pytree.tree_structure([*args, *kwargs.values()])
        return [*spec.flatten_up_to([*dynamic_shapes])]
    except (KeyError, TypeError, ValueError):
        return []


def export_guards(program: Any, functions: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    """What the trace assumed about the inputs' sizes beyond their ranges and formulas: texts, each with its
    test of the inputs. `functions` take the place of `torch.sym_max` and its like."""
    from unittest.mock import patch

    from torch.export import _unlift
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    if not program._guards_code:
        return {}
    # Only `module` knows how the guards' names for the inputs map to those, and it puts them last.
    with patch.object(
        _unlift, "_convert_guards_code_to_fn", wraps=_unlift._convert_guards_code_to_fn
    ) as convert:
        program.module()
    if not convert.called:
        raise ValueError("wick: the program has guards, which cannot be kept without its example inputs")
    texts, paths = convert.call_args.args
    scope, guards = {**SYMPY_INTERP, "torch": SimpleNamespace(**functions)}, {}
    for text in texts[-len(program._guards_code) :]:
        shown = re.sub(r"L\['(\w+)'\]", r"\1", text).replace(".size()", ".shape").replace("torch.sym_", "")
        for index, path in enumerate(paths):
            text = text.replace(f"L{torch.utils._pytree.keystr(path)}", f"args[{index}]")
        guards[shown] = eval(f"lambda *args: {text}", scope)  # as `module` has just done
    return guards


def bounds_of(number: Any) -> tuple[float, float]:
    bounds = number.node.shape_env.bound_sympy(number.node.expr)
    low, high = (int(end) if end.is_Integer else float(end) for end in (bounds.lower, bounds.upper))
    return low, high


def free_symbols(numbers: Iterable[Any]) -> dict[Any, Any]:
    """The variables on which these numbers depend, each with the symbolic number that is only that."""
    found = {}
    for number in numbers:
        if isinstance(number, _Symbolic):
            environment: Any = number.node.shape_env
            for symbol in sorted(number.node.expr.free_symbols, key=str):
                hint = environment.backed_var_to_val.get(symbol)
                make = environment.create_symintnode if symbol.is_integer else environment.create_symfloatnode
                found[symbol] = make(
                    symbol, hint=None if hint is None else (int if symbol.is_integer else float)(hint)
                )
    return found


def evaluated(number: Any, values: Mapping[Any, Any]) -> Any:
    """The number where its variables have those values; None if it has none there."""
    if not isinstance(number, _Symbolic):
        return number
    try:
        return _evaluator(number.node.expr, number.node.pytype)(values)
    except (TypeError, ArithmeticError):
        return None


@functools.lru_cache(maxsize=1 << 12)
def _evaluator(formula: Any, kind: type) -> Callable[[Mapping[Any, Any]], Any]:
    """SymPy is slow, so it gets only the parts that are more than integer arithmetic."""
    if isinstance(formula, int) or (formula.is_Symbol and kind is int):
        return lambda values: values.get(formula) if not isinstance(formula, int) else formula
    if kind is int and all(part.is_integer for part in formula.args) and (taken := take_apart(formula)):
        function: Any = {"Min": min, "Max": max}.get(type(formula).__name__, taken[0])
        parts = [_evaluator(part, int) for part in taken[1]]
        return lambda values: functools.reduce(function, [part(values) for part in parts])
    symbols = tuple(formula.free_symbols)
    return lambda values: _evaluated(formula, kind, *((each, values.get(each)) for each in symbols))


@functools.lru_cache(maxsize=1 << 16)
def _evaluated(formula: Any, kind: type, *values: tuple[Any, Any]) -> Any:
    import sympy

    try:
        return kind(formula.xreplace({symbol: sympy.sympify(value, strict=True) for symbol, value in values}))
    except (TypeError, ValueError, ArithmeticError, AssertionError):
        return None


def spelled(formula: Any, names: Mapping[Any, str]) -> str:
    import sympy

    by_text = {str(symbol): name for symbol, name in names.items()}
    return re.sub(r"\w+", lambda word: by_text.get(word[0], word[0]), sympy.sstr(formula))


# Tracing a step of generation

without_torch_function = torch._C.DisableTorchFunction
# A tensor of a subclass on the same memory, unseen by the modes under way.
as_instance: Callable[[type, torch.Tensor], Any] = torch.Tensor._make_subclass


def has_global_forward_hooks() -> bool:
    modules = torch.nn.modules.module
    return bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)


def seen_as_compiling() -> AbstractContextManager[None]:
    """As in `torch.export`, `torch.compiler.is_compiling()` then tells code not to read its tensors."""
    return Patch.COMPILING.set_meanwhile(torch.compiler, "_is_compiling_flag", True)


class SizeGuard(NamedTuple):
    text: str
    names: list[str]
    numbers: set[int]  # that it mentions
    holds: Callable[..., Any]  # takes the named sizes


@contextmanager
def symbolic_sizes(examples: Mapping[str, int]) -> Iterator[tuple[dict[str, Any], list[SizeGuard]]]:
    """As `faking`, in a new mode with these variables. The list then gets what was assumed of them."""
    import sympy
    from torch._dynamo.source import ConstantSource
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    class Environment(ShapeEnv):
        def _get_user_frame(self) -> None:
            """It serves only messages, and to find it PyTorch imports all of Inductor."""

    environment = Environment(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    names = {
        environment.create_symbol(size, ConstantSource(name), DimDynamic.DYNAMIC): name
        for name, size in examples.items()
    }
    sizes = {name: environment.create_symintnode(each, hint=examples[name]) for each, name in names.items()}
    guards: list[SizeGuard] = []
    mode = FakeTensorMode(shape_env=environment)
    mode.cache_enabled = False  # Making an entry costs more than the op, and the tracer repeats few.
    with faking(SimpleNamespace(fake_mode=mode)):
        yield sizes, guards

    def holds(formula: Any, symbols: list[Any], *values: int) -> Any:
        return _evaluated(formula, bool, *zip(symbols, values, strict=True))

    for formula in {guard.expr for guard in environment.guards}:
        symbols, numbers = [*formula.free_symbols], {abs(int(each)) for each in formula.atoms(sympy.Integer)}
        named = [names[each] for each in symbols]
        guards.append(SizeGuard(spelled(formula, names), named, numbers, partial(holds, formula, symbols)))
