"""Takes the place of PyTorch's CUDA kernels, which are machine code.

Each op runs the CPU's kernel on CPU aliases of the device's memory. Its results come from PyTorch's CUDA
allocator, with the dtypes and strides that fake CUDA tensors predict. It runs at once, after the current
stream's earlier work, and so raises the CPU's errors where a GPU would assert later. During a capture it is
recorded instead, with the addresses and host values of that moment, and runs at each replay.
"""

import ctypes
import warnings
from contextlib import contextmanager
from functools import partial

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from cuda.mock import driver
from cuda.mock.stand_ins import STAND_INS
from wick._torch_private import hide_from_dynamo

aten = torch.ops.aten
Key, KeySet = torch._C.DispatchKey, torch._C.DispatchKeySet

# Their CUDA kernels launch nothing, so they stay.
HOST_OPS = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "_efficientzerotensor"),
    *("_local_scalar_dense", "_fused_sdp_choice", "_resize_output_", "_nested_view_from_buffer"),
    *("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"),
}
# Their indices may be on the CPU.
INDEXING = {"index", "_index_put_impl_"}

_library = torch.library.Library("aten", "IMPL")
_draw_on_cuda = torch.library.get_kernel(aten.uniform_.default, "CUDA")
_fake_mode = FakeTensorMode(allow_fallback_kernels=False)
_default_keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
_recorded = []


@contextmanager
def _plain_dispatch():
    """Hides the work inside a kernel from autograd, autocast and the caller's modes."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._ForceDispatchKeyGuard(*_default_keys),
    ):
        yield


def _host_address(address, size):
    found = driver.library().mock_host_address(address, size) if size else 0
    if found is None:
        raise RuntimeError(f"{size} bytes at {address:#x} have been freed")
    return found


class _Place:
    """Where a CUDA tensor is. Like a kernel's arguments, it does not keep the memory alive."""

    def __init__(self, tensor):
        storage = tensor.untyped_storage()
        self.memory = storage.data_ptr(), storage.nbytes()
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.dtype, self.is_conj, self.is_neg = tensor.dtype, tensor.is_conj(), tensor.is_neg()

    def alias(self, storages):
        if self.memory not in storages:
            make = torch._C._construct_storage_from_data_pointer
            storages[self.memory] = make(_host_address(*self.memory), torch.device("cpu"), self.memory[1])
        tensor = torch.empty(0, dtype=self.dtype, device="cpu").set_(storages[self.memory], *self.layout)
        torch._C._set_conj(tensor, self.is_conj)
        torch._C._set_neg(tensor, self.is_neg)
        return tensor


def _as_argument(value):
    if isinstance(value, torch.Tensor):
        return _Place(value) if value.is_cuda else value.clone()
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return None if isinstance(value, torch.Generator) else value


def _as_fake(tensor):
    meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return FakeTensor(_fake_mode, meta, tensor.device)


def _call(op, args, kwargs):
    """A number that was wrapped as a tensor reaches Python bare, and may then need another overload."""
    pairs = zip(op._schema.arguments, args, strict=False)
    bare = any(
        isinstance(a.type, torch.TensorType) and isinstance(v, int | float | complex) for a, v in pairs
    )
    return (op.overloadpacket if bare else op)(*args, **kwargs)


def _predict(op, args, kwargs):
    """None if the sizes depend on values, or the arguments are bad, or fake tensors do not know the op."""
    args, kwargs = tree_map_only(torch.Tensor, _as_fake, (args, kwargs))
    try:
        with _fake_mode, warnings.catch_warnings(action="ignore"):
            return [_call(op, args, kwargs)]
    except Exception:
        return None


def _device_of(op, args, kwargs):
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    anywhere = op.overloadpacket.__name__ in INDEXING
    devices = {t.device for t in tensors if t.is_cuda or (t.dim() and not anywhere)}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {devices}")
    device = devices.pop() if devices else kwargs["device"]
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _random_state(device, generator, capturing):
    """Advances the generator as a CUDA kernel does. Returns a function that gives a seed for the CPU's."""
    state = (ctypes.c_uint64 * 3)()
    driver.library().mock_spy_on_launch(state, ctypes.sizeof(state))
    try:
        _draw_on_cuda.call_boxed(KeySet(Key.CUDA), torch.empty(1, device=device), generator=generator)
    finally:
        driver.library().mock_spy_on_launch(None, 0)

    def seed():
        key, offset, within_graph = state
        if capturing:  # The first two are then addresses, which PyTorch fills before each replay.
            key, offset = (ctypes.c_uint64.from_address(_host_address(at, 8)).value for at in (key, offset))
        return hash((key, offset + within_graph)) % 2**63

    return seed


def _run_on_cpu(op, arguments, seed):
    args, kwargs = tree_map_only(_Place, partial(_Place.alias, storages={}), arguments)
    # An alias cannot be resized.
    outs = {a.name for a in op._schema.arguments if a.is_out}
    kwargs |= tree_map(lambda t: t if t.numel() else t.new_empty(0), {name: kwargs[name] for name in outs})
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed:
            torch.default_generator.manual_seed(seed())
        return STAND_INS[op](*args, **kwargs) if op in STAND_INS else _call(op, args, kwargs)


def _allocate(op, args, kwargs, like, device):
    """The op's results: arguments that it writes, or new tensors laid out as those in `like`."""
    schema = op._schema
    given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs

    def new(model):
        return torch.empty_strided(model.shape, model.stride(), dtype=model.dtype, device=device)

    def result(returned, model):
        if not returned.alias_info:
            return tree_map_only(torch.Tensor, new, model)
        names = returned.alias_info.before_set
        argument = next(a for a in schema.arguments if a.alias_info and a.alias_info.before_set == names)
        tensor = given[argument.name]
        if tensor.shape != model.shape:
            tensor.resize_(model.shape)
        return tensor

    if len(schema.returns) == 1:
        return result(schema.returns[0], like)
    return tuple(map(result, schema.returns, like)) if schema.returns else None


def _store(values, places):
    """Some ops have a result for their backward that is empty on one of the two devices."""
    for value, place in zip(tree_leaves(values), tree_leaves(places), strict=False):
        if isinstance(place, _Place) and value is not None and value.numel():
            target = place.alias({})
            if target.numel() and target.data_ptr() != value.data_ptr():
                target.copy_(value.reshape(target.shape))


@driver.HostFunction
def _replay(index):
    device, job = _recorded[index or 0]
    try:
        with _plain_dispatch():
            job()
    except Exception as error:
        driver.library().mock_assert(device.index, f"a captured op failed: {error}".encode())


def _kernel(op, *args, **kwargs):
    with _plain_dispatch():
        device = _device_of(op, args, kwargs)
        stream = torch.cuda.current_stream(device)
        status = driver.library().mock_catch_up(device.index, stream.cuda_stream)
        if status > 0:
            raise torch.AcceleratorError(f"CUDA error {status}: {driver.last_failure()}")
        capturing, seed = status < 0, None
        if torch.Tag.nondeterministic_seeded in op.tags:
            generators = [g for g in (*args, *kwargs.values()) if isinstance(g, torch.Generator)]
            seed = _random_state(device, generators[0] if generators else None, capturing)

        def runner():
            return partial(_run_on_cpu, op, tree_map(_as_argument, (args, kwargs)), seed)

        if not capturing:
            values = runner()()
            # Results that are arguments, or no tensors, have nothing to predict.
            is_new = any(not r.alias_info and "Tensor" in str(r.type) for r in op._schema.returns)
            (like,) = (is_new and _predict(op, args, kwargs)) or [values]
            results = _allocate(op, args, kwargs, like, device)
            _store(values, tree_map_only(torch.Tensor, _Place, results))
            return results

        predicted = _predict(op, args, kwargs)
        if predicted is None:
            stream.synchronize()  # The CUDA kernel would fetch a value, which fails like this.
        results = _allocate(op, args, kwargs, predicted[0], device)
        run, places = runner(), tree_map_only(torch.Tensor, _Place, results)
        _recorded.append((device, lambda: _store(run(), places)))
        if driver.library().mock_capture_call(stream.cuda_stream, _replay, len(_recorded) - 1):
            raise torch.AcceleratorError(
                "CUDA error: operation failed due to a previous error during capture"
            )
        return results


def _copy(target, source, non_blocking=False):
    """Between devices, PyTorch's own code copies bytes, and comes back here to convert on either side."""
    if isinstance(source, torch.Tensor) and source.device != target.device:
        return aten.copy_.default._op_dk(Key.CompositeExplicitAutograd, target, source, non_blocking)
    return _kernel(aten.copy_.default, target, source)


def register():
    # After a graph break, Dynamo would compile the inside of a kernel.
    for entry in (_kernel, _copy):
        hide_from_dynamo(entry, callees_too=True)
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    pairs = (name.removeprefix("aten::").partition(".") for name in names if name.startswith("aten::"))
    ops = {
        getattr(getattr(aten, name), overload or "default")
        for name, _, overload in pairs
        if name not in HOST_OPS
    }
    with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
        for op in ops | STAND_INS.keys():
            if not op.is_view:
                _library.impl(op, partial(_kernel, op), "CUDA")
        _library.impl(aten.copy_.default, _copy, "CUDA")
