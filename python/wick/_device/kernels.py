"""What each op does on the device.

Views change only PyTorch's metadata, so their CPU kernels serve. A composite op without a lowering rule keeps
PyTorch's kernel, which calls simpler ops. Any other op gets a C kernel, which records the calls that can be
lowered and hands the rest to one of the functions here.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.library import Library

from wick import _native, _ops
from wick import _torch_private as private
from wick._device import (
    attention,
    cells,
    counts,
    failures,
    fallback,
    instrumentation,
    lowered_calls,
    packing,
    signs,
    singular,
    sparse,
    storages,
    transfers,
)
from wick._device.identity import current, index_of, is_device
from wick._ops import composites, dropped_attention, quantized_weights, runs, suppression
from wick._ops.registry import aten, rule_names

Args = Sequence[Any]
Kwargs = Mapping[str, Any]

_CPU_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_TO_SPARSE = (
    "_to_sparse",
    "_to_sparse.sparse_dim",
    "_to_sparse_csr",
)  # Their CPU kernels only call other ops.
# These alias their argument although their schemas don't say so.
_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split.Tensor", "unsafe_split_with_sizes", "lift"})
# Their composites write to a view, whose position is no part of a signature. So a loop over rows does not
# lower a call for each, and its iterations look alike.
_WRITE_TO_VIEWS = frozenset({"select_backward", "slice_backward"})
# How the names start of composite ops that read memory themselves, or refuse a device that they don't know.
_CPU_ONLY_COMPOSITES = (
    *("_nnpack_spatial", "mkldnn_convolution", "_grid_sampler_2d_cpu", "linalg_lstsq"),
    *("fbgemm_", "quantized_", "_wrapped_", "choose_qparams", "_saturate_weight", "_rowwise_prune"),
    *("_reshape_from_tensor", "_sobol_engine", "_test_parallel", "range.out"),
)
# PyTorch calls these on every device but the CPU.
_DEVICE_ONLY = (
    *("_thnn_fused_lstm_cell", "_thnn_fused_lstm_cell_backward_impl"),
    *("_thnn_fused_gru_cell", "_thnn_fused_gru_cell_backward"),
)
_QUANTILES = ("quantile", "quantile.out", "nanquantile", "nanquantile.out")
_SEE_NEGATION = frozenset({"copy_", "clone", "_to_copy"})


def install(library: Library, everything: Library, vision: Library) -> None:
    in_python: dict[str, Callable[..., Any]] = {
        "_local_scalar_dense": _item,
        "equal": _equal,
        "record_stream": _ignore_stream,
        **storages.KERNELS,
    }
    differentiable: dict[str, Callable[..., Any]] = {
        "_has_compatible_shallow_copy_type": _can_swap,
        "scaled_dot_product_attention": attention.attention,
        "tensor_split.tensor_indices_or_sections": _split_by_tensor,
        **{name: _checking_quantiles(name) for name in _QUANTILES},
        **{name: _in_wicks_way(name) for name in composites.COMPOSITES},
        **packing.KERNELS,
    }
    hooks: tuple[Callable[..., Any], ...] = (lowered_calls.lower_call, _run, _run_any)
    for function in (*hooks, *in_python.values(), *differentiable.values(), *cells.KERNELS.values()):
        private.hide_from_dynamo(function, callees_too=True)

    lower = functools.partial(_native.call_uninterrupted, lowered_calls.lower_call)
    kernels: dict[str, Callable[..., Any]] = {
        **{name: private.cpu_kernel(aten(name)) for name in (*_CPU_VIEWS, *_TO_SPARSE)},
        "_lazy_clone": torch.clone,
        "_efficientzerotensor": aten("zeros"),
        **in_python,
        **differentiable,
    }
    for name in _recorded_ops():
        if name not in kernels:
            kernel = _native.Kernel(name, lower, _run, name in _SEE_NEGATION)
            kernels[name] = instrumentation.KERNELS[name] = kernel
    for name in _ops.KEEP_STORAGE:
        kernels[name] = _keeping_storage(name, kernels[name])
    for name in singular.CHECKING_OPS:
        kernels[name] = singular.checking_if_awaited(name, kernels[name])
    _add_shortcuts(kernels)
    for name, function in kernels.items():
        library.impl(name, function, "PrivateUse1")
    for name in _CPU_VIEWS:
        private.skip_python_kernel(aten(name))
    for name, function in (differentiable | cells.KERNELS).items():
        library.impl(name, function, "AutogradPrivateUse1")
    for own in (composites, dropped_attention, quantized_weights, runs, suppression):
        for name in own.OPS:
            own.library.impl(name, _native.Kernel(name, lower, _run, False), "PrivateUse1")
    # PyTorch keeps a kernel for an op that torchvision has yet to define.
    for name in ("torchvision::nms", "torchvision::roi_align", "torchvision::_roi_align_backward"):
        vision.impl(name, _native.Kernel(name, lower, _run, False), "PrivateUse1")
    everything.fallback(_run_any, "PrivateUse1")
    sparse.install(library, everything, _run_any)


def _add_shortcuts(kernels: dict[str, Callable[..., Any]]) -> None:
    device = current()
    assert device is not None
    neutral_options = (None, False, True, torch.strided, torch.preserve_format)  # no copy pins or overlaps
    _native.device_start_shortcuts(device, torch.device(device.type), torch.device("cpu"), neutral_options)
    kernels["_to_copy"] = functools.partial(_native.device_to_copy, kernels["_to_copy"])
    kernels["_local_scalar_dense"] = functools.partial(_native.device_item, _item)


def _recorded_ops() -> Iterator[str]:
    """Works on names where it can: looking up all of the ops would double the time to a first result."""
    on_cpu = private.aten_ops_with_kernel("CPU")
    composite = private.aten_ops_with_kernel("CompositeExplicitAutograd")
    composite |= private.aten_ops_with_kernel("CompositeExplicitAutogradNonFunctional")
    differentiable = private.aten_ops_with_kernel("CompositeImplicitAutograd")
    yield from on_cpu - differentiable
    yield from (name for name in on_cpu & differentiable if _ops.has_rule(aten(name)))
    yield from _DEVICE_ONLY
    yield "_convolution"
    yield from (name for name in composite | differentiable if name.startswith(_CPU_ONLY_COMPOSITES))

    families = {name.removeprefix("aten::").partition(".")[0].rstrip("_") for name in rule_names()}
    for name in composite - on_cpu - _UNDECLARED_VIEWS - _WRITE_TO_VIEWS:
        # A composite `out=` variant calls the functional op, and is recorded through that.
        if name.partition(".")[0].rstrip("_") in families and not name.endswith("out"):
            op = aten(name)
            if _ops.has_rule(op) and not op.is_view and torch.Tag.inplace_view not in op.tags:
                yield name


def _in_wicks_way(name: str) -> Callable[..., Any]:
    def otherwise(*args: Any, **kwargs: Any) -> Any:
        return private.call_composite(aten(name), *args, **kwargs)

    function = composites.COMPOSITES[name]
    return lambda *args, **kwargs: function(otherwise, *args, **kwargs)


def _keeping_storage(name: str, recorded: Callable[..., Any]) -> Callable[..., Any]:
    """A recorded result has only its own elements, so a part of a storage takes PyTorch's composite."""
    composite = private.cpu_kernel(aten(name))

    def kernel(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return (recorded if transfers.is_whole(tensor) else composite)(tensor, *args, **kwargs)

    private.hide_from_dynamo(kernel, callees_too=True)
    return kernel


def _run_any(op: private.OpOverload, *args: Any, **kwargs: Any) -> Any:
    return fallback.run(op, args, kwargs)


def _run(name: str, args: Args, kwargs: Kwargs) -> Any:
    """A call that could not be recorded as it stands."""
    target = kwargs.get("device")
    stays = target is None or is_device(target)
    if target is not None and stays:
        index_of(target)
    if name == "_to_copy" and not (stays and _is_on(args[0], target)):
        return transfers.move(*args, **kwargs)

    op = aten(name)
    if (result := signs.apply_first(op, args, kwargs)) is not None:
        return result
    if special := _SPECIAL_CASES.get(name.partition(".")[0]):
        result = special(op, args, kwargs)
        if result is not None:
            return result
    if name in counts.KERNELS and (result := counts.KERNELS[name](*args, **kwargs)) is not None:
        return result
    if name.startswith("_foreach_"):
        with failures.all_or_nothing():
            if lowered_calls.has_long_lists(name, args):
                return lowered_calls.call_in_parts(op, args, kwargs)
            return private.cpu_kernel(op)(*args, **kwargs)  # a loop over the tensors
    # Dynamo gives zeros_like a fake tensor, which has no memory to lend, to try an op without a meta kernel.
    if not stays or "empty" in name or name.startswith("zeros_like"):
        return private.cpu_kernel(op)(*args, **kwargs)  # a composite, which calls other ops
    if lowered_calls.size_empty_outs(op, args, kwargs):
        return op(*args, **kwargs)
    return fallback.run(op, args, kwargs)


def _is_on(tensor: torch.Tensor, target: torch.device | None) -> bool:
    return is_device(tensor.device) and (target is None or index_of(target) == tensor.device.index)


def _copy(op: private.OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor | None:
    destination, source = args[:2]
    if not isinstance(source, torch.Tensor):  # PyTorch unwraps a tensor that it made from a number
        source = torch.tensor(source, dtype=destination.dtype, device="cpu")
    crosses = destination.device != source.device
    return transfers.copy_across(destination, source) if crosses else None


def _empty(op: private.OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    like = op(*args, **{**kwargs, "device": torch.device("meta")})
    return transfers.empty(like.dtype, like.shape, like.stride(), kwargs["device"])


def _index(op: private.OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Indices may be on the CPU, and masks need counting."""
    tensor, indices, *rest = args
    elsewhere = [index is not None and not is_device(index.device) for index in indices]
    if not is_device(tensor.device):
        return None
    if not any(elsewhere):
        integers = counts.without_masks(tensor, indices)
        return integers and op(tensor, integers, *rest, **kwargs)
    moved = [
        transfers.upload(index, tensor.device) if moves else index
        for index, moves in zip(indices, elsewhere, strict=True)
    ]
    return op(tensor, moved, *rest, **kwargs)


def _fill(op: private.OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor | None:
    """An expanded tensor may be filled; each element needs it once."""
    tensor: torch.Tensor = args[0]
    shape = [
        size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    if shape == list(tensor.shape):
        return None
    op(tensor.as_strided(shape, tensor.stride()), *args[1:])
    return tensor


def _histogram(op: private.OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Libraries pass integers on any device but the CPU, because CUDA's kernel takes them."""
    tensor, *rest = args
    if tensor.is_floating_point() or tensor.is_complex() or kwargs:
        return None
    return op(tensor.double(), *rest).to(tensor.dtype)


def _bag_gradient(op: private.OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """For a sparse one, the CPU's kernel only calls other ops."""
    is_sparse = args[9]
    return private.cpu_kernel(op)(*args, **kwargs) if is_sparse else None


# Each gives the op's result, or None to leave the call to the fallback.
_SPECIAL_CASES: dict[str, Callable[[private.OpOverload, Args, Kwargs], Any]] = {
    "copy_": _copy,
    "histc": _histogram,
    "_embedding_bag_backward": _bag_gradient,
    **dict.fromkeys(("empty", "empty_strided"), _empty),
    **dict.fromkeys(("index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"), _index),
    **dict.fromkeys(("fill_", "zero_"), _fill),
}


def _item(tensor: torch.Tensor) -> Any:
    instrumentation.count_fallback(
        "aten::_local_scalar_dense"
    )  # where users of those interfaces look for reads
    return transfers.readable(tensor).item()


def _equal(first: torch.Tensor, second: torch.Tensor) -> Any:
    if first.device != second.device or not _ops.is_lowered(first.dtype):
        return fallback.run(aten("equal"), (first, second), {})
    return first.shape == second.shape and transfers.readable((first == second).all()).item()


def _split_by_tensor(tensor: torch.Tensor, points: torch.Tensor, dim: int = 0) -> Any:
    """PyTorch reads the points from a CPU tensor, and from no other."""
    op = aten("tensor_split.tensor_indices_or_sections")
    return private.call_composite(op, tensor, points.cpu(), dim)


def _checking_quantiles(name: str) -> Callable[..., Any]:
    """PyTorch checks a tensor of quantiles on the CPU alone, and elsewhere extrapolates."""

    def kernel(tensor: torch.Tensor, q: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(q) in (torch.Tensor, torch.nn.Parameter):  # a traced tensor has no values
            values = q.detach().cpu()
            if not ((values >= 0) & (values <= 1)).all():
                raise RuntimeError("quantile() q values must be in the range [0, 1]")
        return private.call_composite(aten(name), tensor, q, *args, **kwargs)

    return kernel


def _ignore_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    """The device has one stream."""


def _can_swap(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Lets `.data =` move a tensor to or from the device, so that parameters stay tied across `.to()`."""
    return all(
        (tensor.is_cpu or is_device(tensor.device))
        and tensor.layout == torch.strided
        and not tensor.is_quantized
        for tensor in (old, new)
    )
