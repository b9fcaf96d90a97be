"""The aten calls that PyTorch really makes for its operator samples, and variations of them."""

import contextlib
import itertools
import warnings
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from op_checker import _is_plain
from wick import _ops

_MOST_ELEMENTS = 4000


def _copy(x):
    storage = x.untyped_storage().clone()
    return torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())


class Call(NamedTuple):
    op: torch._ops.OpOverload
    args: tuple
    kwargs: dict

    def copy(self):
        return Call(self.op, *tree_map_only(torch.Tensor, _copy, (self.args, self.kwargs)))

    def run(self):
        return self.op(*self.args, **self.kwargs)

    def form(self):
        """Equal for calls that differ only in values, and in which sizes above 1 they have."""

        def describe(leaf):
            if isinstance(leaf, torch.Tensor):
                return leaf.dtype, *(min(size, 2) for size in leaf.shape)
            return min(max(leaf, -1), 2) if type(leaf) is int else float if type(leaf) is float else leaf

        return self.op, repr(tree_map(describe, (self.args, self.kwargs)))

    def with_each_leaf(self, replacements):
        leaves, tree = tree_flatten((self.args, self.kwargs))
        for place, leaf in enumerate(leaves):
            for new in replacements(leaf):
                yield Call(self.op, *tree_unflatten([*leaves[:place], new, *leaves[place + 1 :]], tree))


class Recorder(TorchDispatchMode):
    """Keeps one call of each form, of the ops that have rules."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = Call(op, args, kwargs or {})
        tensors = [x for x in tree_leaves(call[1:]) if isinstance(x, torch.Tensor)]
        fits = all(
            _is_plain(x) and x.dtype in _ops.TORCH_DTYPES and x.numel() <= _MOST_ELEMENTS for x in tensors
        )
        if fits and _ops.has_rule(op) and (form := call.form()) not in self.calls:
            self.calls[form] = call.copy()
        return call.run()


def _floats(results):
    return [y for y in tree_leaves(results) if isinstance(y, torch.Tensor) and y.is_floating_point()]


def _gradients(function, *tensors):
    results, pull_back = torch.func.vjp(lambda *each: _floats(function(*each)), *tensors)
    return pull_back([y.detach().cos() for y in results])


def _backward(function, *tensors):
    """Where no graph of the backward pass is wanted, some formulas take other ops."""
    tensors = [x.detach().requires_grad_() for x in tensors]
    results = [y for y in _floats(function(*tensors)) if y.requires_grad]
    return torch.autograd.grad(results, tensors, [y.detach().cos() for y in results], materialize_grads=True)


def _second_gradients(function, *tensors):
    return _gradients(lambda *each: _gradients(function, *each), *tensors)


def _tangents(function, *tensors):
    return torch.func.jvp(lambda *each: _floats(function(*each)), tensors, tuple(x.cos() for x in tensors))


def _mapped(function, tensors, dims):
    pairs = zip(tensors, dims, strict=True)
    batches = [x if dim is None else torch.stack([x, x * 0.5, x * 0.75], dim) for x, dim in pairs]
    return torch.vmap(function, tuple(dims), randomness="same")(*batches)


def _first_mapped(function, *tensors):
    return _mapped(function, tensors, [0] + [None] * (len(tensors) - 1))


def _last_mapped(function, *tensors):
    return _mapped(function, tensors, [None] * (len(tensors) - 1) + [-1])


def _mapped_gradients(function, *tensors):
    return _mapped(lambda *each: _gradients(function, *each), tensors, [0] * len(tensors))


def _jacobian_rows(function, *tensors):
    """Only the incoming gradient is mapped, as in `jacrev`."""
    results, pull_back = torch.func.vjp(lambda *each: _floats(function(*each)), *tensors)
    return torch.vmap(pull_back)([torch.stack([y.detach().cos(), y.detach().sin()]) for y in results])


def _plain(function, *tensors):
    return function(*tensors)


TRANSFORMS = (
    _plain,
    _backward,
    _second_gradients,
    _tangents,
    _first_mapped,
    _last_mapped,
    _mapped_gradients,
    _jacobian_rows,
)


def sample_functions(entry, chooser, count, dtype=torch.float32):
    """Some samples of an OpInfo entry, each as a function of its floating-point tensors, and those."""
    samples = list(itertools.islice(entry.sample_inputs("cpu", dtype), 200))
    for sample in chooser.sample(samples, min(count, len(samples))):
        leaves, tree = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        places = [place for place, leaf in enumerate(leaves) if _floats(leaf)]

        def function(*tensors, leaves=leaves, tree=tree, places=places):
            given = dict(zip(places, tensors, strict=True))
            args, kwargs = tree_unflatten([given.get(*each) for each in enumerate(leaves)], tree)
            return entry.op(*args, **kwargs)

        yield function, [leaves[place] for place in places]


def record(recorder, entry, chooser, count):
    dtypes = [dtype for dtype in (torch.float32, torch.int64) if entry.supports_dtype(dtype, "cpu")]
    for function, tensors in sample_functions(entry, chooser, count, dtypes[0]) if dtypes else ():
        for transform in TRANSFORMS:
            # Not every op has every derivative or a batching rule.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), recorder:
                transform(function, *tensors)


def other_shapes(leaf):
    if type(leaf) is int and 0 < leaf < 100:  # perhaps a size
        yield from {1, leaf + 1} - {leaf}
    if not isinstance(leaf, torch.Tensor) or not leaf.numel():
        return
    yield leaf[None]
    yield leaf[..., None]
    yield torch.stack([leaf, leaf])
    for dim, size in enumerate(leaf.shape):
        yield torch.cat([leaf, leaf.flip(dim)], dim)
        if size > 1:
            yield leaf.narrow(dim, 0, 1).clone()
    if leaf.dim():
        yield leaf[0]
    if leaf.dim() > 1:
        yield leaf.flatten()
        yield leaf.flatten()[0]
        yield leaf.mT.contiguous()


def other_types(leaf):
    if isinstance(leaf, torch.Tensor) and leaf.numel():
        yield from (True, 2, 0.5)
        yield from (
            leaf.to(dtype) for dtype in (torch.float64, torch.int32, torch.bool) if dtype != leaf.dtype
        )
