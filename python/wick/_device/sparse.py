"""Sparse tensors, whose indices and values are dense tensors on the device.

Many of PyTorch's sparse kernels only call dense ops on those, and serve as they are. Sums, masks and products
with dense tensors are written so here. The others fall back.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce, wraps
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from wick import _torch_private as private
from wick._device import counts, fallback
from wick._device.identity import is_device
from wick._ops import runs
from wick._ops.registry import aten

# The kernels that read no memory themselves: in each of their forms, for both layouts, and for one.
_UNARY = """
    abs asin asinh atan atanh ceil erf erfinv expm1 floor frac log1p neg round sign sin sinh sqrt tan tanh
    trunc
"""
_SHARED = """
    _nnz _to_dense _to_sparse.sparse_dim clone copy_ dense_dim empty.memory_format
    empty_like isinf isnan relu relu_ resize_as_sparse_ sparse_dim sum threshold_backward values zero_
"""
_COO = """
    _to_sparse _to_sparse_csr _coalesced_ _dimI _dimV _indices _values indices is_coalesced
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors copy_sparse_to_sparse_
    sparse_resize_ sparse_resize_and_clear_ zeros.out add.Tensor mul.Tensor mul_.Tensor sub.Tensor
    sub_.Tensor sub.out div.Tensor div_.Tensor div.out pow.Tensor_Scalar pow.Tensor_Scalar_out native_norm
    native_norm.ScalarOpt_dim_dtype norm.ScalarOpt_dim permute unsqueeze
"""
_COMPRESSED = "ccol_indices col_indices crow_indices row_indices resize_ mul.Scalar mul_.Scalar"


def _is_compressed(x: Tensor) -> bool:
    return x.layout in (torch.sparse_csr, torch.sparse_csc)


def _has_entries(x: Tensor) -> bool:
    return x.is_sparse or (_is_compressed(x) and x.dim() == 2 and not x.dense_dim())


def _entries(x: Tensor) -> tuple[list[Tensor], Tensor]:
    """A list of indices for each sparse dimension, and the values."""
    if x.is_sparse:
        return [*aten("_indices")(x)], aten("_values")(x)
    by_rows = x.layout == torch.sparse_csr
    starts, others = (x.crow_indices(), x.col_indices()) if by_rows else (x.ccol_indices(), x.row_indices())
    return [*aten("_convert_indices_from_csr_to_coo")(starts, others, transpose=not by_rows)], x.values()


def _like(x: Tensor, indices: Tensor, values: Tensor, is_coalesced: bool) -> Tensor:
    make = aten("_sparse_coo_tensor_with_dims_and_tensors")
    options = {"dtype": values.dtype, "layout": x.layout, "device": x.device, "is_coalesced": is_coalesced}
    return make(x.sparse_dim(), x.dense_dim(), x.shape, indices, values, **options)  # type: ignore[no-any-return]


def _coalesce(x: Tensor) -> Tensor | None:
    indices, values = _entries(x)
    sizes = x.shape[: len(indices)]
    if len(values) < 2:
        return _like(x, aten("_indices")(x).clone(), values.clone(), is_coalesced=True)
    if not indices or math.prod(sizes) >= 2**63:
        return None
    places = reduce(
        lambda total, pair: total * pair[0] + pair[1], zip(sizes[1:], indices[1:], strict=True), indices[0]
    )
    places, inverse, _ = counts.find_unique(places, sorts=True)
    sums = values.new_zeros(len(places), *values.shape[1:]).index_add_(0, inverse, values)
    rows = places.unsqueeze(0) if len(sizes) == 1 else torch.stack(torch.unravel_index(places, sizes))
    return _like(x, rows, sums, is_coalesced=True)


def _are_alike(first: Tensor, *others: Tensor) -> bool:
    return all((x.dtype, x.device) == (first.dtype, first.device) for x in others)


def _add_to_dense(dense: Tensor, x: Tensor, alpha: Any) -> Tensor:
    indices, values = _entries(x)
    if len(indices) == 1:
        return dense.index_add_(0, indices[0], values, alpha=alpha)
    return dense.index_put_(tuple(indices), values if alpha == 1 else values * alpha, accumulate=True)


def _add(first: Tensor, second: Any, *, alpha: Any = 1, out: Tensor) -> Tensor | None:
    is_valid = isinstance(second, Tensor) and first.shape == second.shape and _are_alike(first, second, out)
    if not (is_valid and _has_entries(second) and second.sparse_dim() and first.is_floating_point()):
        return None
    if first.layout == out.layout == torch.strided:
        return _add_to_dense(out if out is first else out.resize_(first.shape).copy_(first), second, alpha)
    if not (
        first.is_sparse and second.is_sparse and out.is_sparse and first.sparse_dim() == second.sparse_dim()
    ):
        return None
    indices = torch.cat([aten("_indices")(x) for x in (first, second)], 1)
    total = _like(first, indices, torch.cat([aten("_values")(first), aten("_values")(second) * alpha]), False)
    if first.is_coalesced() and second.is_coalesced():
        total = total.coalesce()
    return _assign(out, total)


def _add_compressed(first: Tensor, second: Any, *, alpha: Any = 1) -> Tensor | None:
    if not (isinstance(second, Tensor) and first.shape == second.shape and _has_entries(second)):
        return None
    if first.layout == torch.strided:
        return _add(first, second, alpha=alpha, out=torch.empty_like(first))
    are_csr = first.layout == second.layout == torch.sparse_csr and _has_entries(first)
    return first.to_sparse().add(second.to_sparse(), alpha=alpha).to_sparse_csr() if are_csr else None


def _assign(out: Tensor, new: Tensor) -> Tensor:
    return out.sparse_resize_and_clear_(new.shape, new.sparse_dim(), new.dense_dim()).copy_(new)


def _mul(x: Any, factor: Any, *, out: Tensor) -> Tensor | None:
    """By a number, or by a tensor that holds one."""
    x, factor = (x, factor) if isinstance(x, Tensor) and x.is_sparse else (factor, x)
    if not (
        isinstance(x, Tensor) and x.is_sparse and out.is_sparse and out.dtype == torch.result_type(x, factor)
    ):
        return None
    if isinstance(factor, Tensor) and (factor.dim() or factor.layout != torch.strided):
        return None
    return _assign(out, _like(x, aten("_indices")(x), aten("_values")(x) * factor, x.is_coalesced()))


def _mask(dense: Tensor, mask: Tensor) -> Tensor | None:
    is_valid = dense.layout == torch.strided and dense.shape == mask.shape and dense.device == mask.device
    if not (is_valid and _has_entries(mask) and mask.sparse_dim()):
        return None
    values = dense[tuple(_entries(mask)[0])]
    if mask.is_sparse:
        return _like(mask, aten("_indices")(mask).clone(), values, mask.is_coalesced())
    masked = mask.to(dense.dtype, copy=True)
    masked.values().copy_(values)
    return masked


def _product(first: Tensor, second: Tensor) -> Tensor | None:
    """Of two matrices, of which one is dense."""
    if not (
        first.dim() == second.dim() == 2 and first.shape[1] == second.shape[0] and _are_alike(first, second)
    ):
        return None
    if first.layout == torch.strided:
        transposed = _product(second.t(), first.t())
        return None if transposed is None else transposed.t().contiguous()
    if not (_has_entries(first) and first.sparse_dim() == 2 and second.layout == torch.strided):
        return None
    (rows, columns), values = _entries(first)
    is_sorted = first.is_coalesced() if first.is_sparse else first.layout == torch.sparse_csr
    if is_sorted and values.dtype in (torch.float32, torch.float64) and len(values) and second.numel():
        # A row is a bag of the dense matrix's rows, and needs no array of all the products.
        starts = (
            aten("_convert_indices_from_coo_to_csr")(rows, len(first))
            if first.is_sparse
            else first.crow_indices()
        )
        bags = aten("_embedding_bag_forward_only")
        return bags(second, columns.to(starts.dtype), starts, False, 0, False, values, True)[0]  # type: ignore[no-any-return]
    terms = second.index_select(0, columns) * values.unsqueeze(1)
    return second.new_zeros(len(first), second.shape[1]).index_add_(0, rows, terms)


def _vector_product(matrix: Tensor, vector: Tensor) -> Tensor | None:
    product = (
        _product(matrix, vector.unsqueeze(1))
        if vector.dim() == 1 and vector.layout == torch.strided
        else None
    )
    return None if product is None else product.squeeze(1)


def _blending(multiply: Callable[[Tensor, Tensor], Tensor | None]) -> Callable[..., Tensor | None]:
    def blend(
        addend: Tensor,
        first: Tensor,
        second: Tensor,
        *,
        beta: Any = 1,
        alpha: Any = 1,
        out: Tensor | None = None,
    ) -> Tensor | None:
        dense = [addend] if out is None else [addend, out]
        is_dense = all(x.layout == torch.strided for x in dense) and _are_alike(first, *dense)
        if not is_dense or (product := multiply(first, second)) is None:
            return None
        addend = addend.expand_as(product)
        product = product if alpha == 1 else product * alpha
        product = product if beta == 0 else product.add_(addend, alpha=beta)
        return product if out is None else out.resize_(product.shape).copy_(product)

    return blend


def _sampled_product(mask: Tensor, first: Tensor, second: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """The gradient of a product's CSR matrix."""
    fits = first.dim() == second.dim() == 2 and (*first.shape, *second.shape) == (
        len(mask),
        *[len(second)] * 2,
        mask.shape[-1],
    )
    is_dense = first.layout == second.layout == torch.strided and _are_alike(mask, first, second)
    if not (
        fits
        and is_dense
        and mask.layout == torch.sparse_csr
        and _has_entries(mask)
        and mask.is_floating_point()
    ):
        return None
    (rows, columns), values = _entries(mask)
    products = (first.index_select(0, rows) * second.t().index_select(0, columns)).sum(1) * alpha
    result = mask.clone()
    result.values().copy_(products if beta == 0 else products.add_(values, alpha=beta))
    return result


def _as_coo(x: Tensor, *, layout: torch.layout | None = None, **options: Any) -> Any:
    """Between two compressed layouts, PyTorch's kernel reads memory."""
    if layout not in (None, torch.sparse_coo):
        return None
    return _run_portable("_to_sparse", "SparseCsr", x, layout=layout, **options)


# Each gives the op's result, or None to leave the call to the fallback.
_KERNELS: dict[str, Callable[..., Tensor | None]] = {
    "add.out": _add,
    "add_.Tensor": lambda first, second, alpha=1: _add(first, second, alpha=alpha, out=first),
    "sparse_mask": _mask,
    "mm": _product,
    "mv": _vector_product,
    **dict.fromkeys(("addmm", "addmm.out"), _blending(_product)),
    **dict.fromkeys(("addmv", "addmv.out"), _blending(_vector_product)),
}
_OWN: dict[str, dict[str, Callable[..., Tensor | None]]] = {
    "Sparse": {**_KERNELS, "_coalesce": _coalesce, "mul.out": _mul},
    "SparseCsr": {
        **_KERNELS,
        "_to_sparse": _as_coo,
        "add.Tensor": _add_compressed,
        "sparse_sampled_addmm": _sampled_product,
    },
}


def adam_on_rows(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: int, options: Mapping[str, Any]
) -> None:
    """PyTorch's arithmetic, once for each entry. Those of one row have the same sum, and write the same."""
    beta1, beta2 = options["beta1"], options["beta2"]
    rows, values = aten("_indices")(grad)[0], aten("_values")(grad)
    _, _, places = runs.find_runs(rows, True)
    values = torch.zeros_like(values).index_add_(0, places, values).index_select(0, places)
    old_mean, old_square = mean.index_select(0, rows), square.index_select(0, rows)
    new_mean = (-values if options["maximize"] else values).sub(old_mean).mul_(1 - beta1).add_(old_mean)
    new_square = values.pow(2).sub_(old_square).mul_(1 - beta2).add_(old_square)
    step_size = options["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    change = new_mean.div(new_square.sqrt().add_(options["eps"])).mul_(-step_size)
    weight.index_copy_(0, rows, change.add_(weight.index_select(0, rows)))
    mean.index_copy_(0, rows, new_mean)
    square.index_copy_(0, rows, new_square)


def _without_coalescing(sparse_adam: Callable[..., None]) -> Callable[..., None]:
    """That would read a count, and each count would need a program of its own."""

    @wraps(sparse_adam)
    def update(*lists: Sequence[Any], **options: Any) -> None:
        for call in zip(*lists, strict=True):
            weight, grad, mean, square, step = call
            if (
                is_device(weight.device)
                and type(grad) is Tensor
                and grad.is_sparse
                and grad.sparse_dim() == 1
                and weight.is_floating_point()
                and _are_alike(weight, grad, mean, square)
            ):
                adam_on_rows(weight, grad, mean, square, step, options)
            else:
                sparse_adam(*([each] for each in call), **options)

    return update


def _run(name: str, function: Callable[..., Tensor | None] | None, /, *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs) if function else None
    return fallback.run(aten(name), args, kwargs) if result is None else result


def _run_portable(name: str, key: str, /, *args: Any, **kwargs: Any) -> Any:
    return private.call_sparse_kernel(aten(name), key, *args, **kwargs)


def install(library: Library, everything: Library, run_any: Callable[..., Any]) -> None:
    """Each op with a sparse kernel gets one, since PyTorch prefers an op's definition for dense tensors
    to the fallback."""
    for function in (_run, _run_portable):
        private.hide_from_dynamo(function, callees_too=True)
    unary = [f"{name}{form}" for name in _UNARY.split() for form in ("", "_", ".out")]
    for key, names in (("Sparse", _COO), ("SparseCsr", _COMPRESSED)):
        own, portable = _OWN[key], {*unary, *_SHARED.split(), *names.split()}
        for name in private.aten_ops_with_kernel(f"{key}CPU"):
            kernel = (
                partial(_run_portable, name, key) if name in portable else partial(_run, name, own.get(name))
            )
            library.impl(name, kernel, f"{key}PrivateUse1")
        everything.fallback(run_any, f"{key}PrivateUse1")
    private.wrap_sparse_adam(_without_coalescing)
