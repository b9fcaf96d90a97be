"""The entries of `op_db` and `module_db`, as calls to make."""

import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy
import torch
from torch.testing._internal import common_methods_invocations, common_modules
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.testing._internal.common_utils import noncontiguous_like
from torch.testing._internal.opinfo.core import DecorateInfo
from torch.utils._pytree import tree_map_only

# The sweep seeds each call itself. Dynamo cannot trace the wrapper that would.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

# The families that may fall back, with the entries of each that carry no prefix.
FAMILIES = {
    "linalg": r"linalg\..*|cholesky.*|geqrf|logdet|lu|lu_solve|lu_unpack|matrix_exp|norm\.nuc|ormqr|pinverse"
    r"|qr|svd|(svd|pca)_lowrank|triangular_solve",
    "FFT": r"fft\..*|i?stft",
    "sparse": r"sparse\..*|to_sparse",
    "complex": r"complex|polar|view_as_complex|view_as_real|imag|cdouble|cfloat|chalf",
}

# Entries that get no infinities or NaNs. Eager's kernels make positions from these values without a check, or
# a sample shows memory outside its tensor.
_FINITE_ONLY = re.compile("grid_sample|fractional_max_pool|as_strided")


@dataclass(frozen=True)
class Call:
    kind: str  # sample, noncontiguous, special, in-place, out or error
    number: int
    function: Callable
    args: tuple
    kwargs: dict
    # Picks the part of the result that has a well-defined gradient.
    differentiable_part: Callable = lambda result: result

    def __str__(self):
        shown = tree_map_only((torch.Tensor, torch.nn.Module), _Shown, (self.args, self.kwargs))
        return f"{self.kind} {self.number} {shown}"[:400]


class _Shown:
    def __init__(self, item):
        if isinstance(item, torch.Tensor):
            self._text = f"{str(item.dtype).removeprefix('torch.')}{list(item.shape)}"
        else:
            self._text = f"{type(item).__name__}({item.extra_repr()})"

    def __repr__(self):
        return self._text


class Limits(NamedTuple):
    """At most how many samples of an entry to take, and of how many of those the other forms. 0 is all."""

    samples: int = 0
    variants: int = 0


def _some(items, limit, chooser):
    if not 0 < limit < len(items):
        return items
    return [items[index] for index in sorted(chooser.sample(range(len(items)), limit))]


def _spread_out(call):
    def spread(x):
        return noncontiguous_like(x) if x.layout == torch.strided else x

    with torch.no_grad():
        args, kwargs = tree_map_only(torch.Tensor, spread, (call.args, call.kwargs))
    return replace(call, kind="noncontiguous", args=args, kwargs=kwargs)


def _with_special_values(call):
    """Without gradients: which of those become NaN depends on how a formula is written."""

    def spoil(x):
        x = x.detach()
        if not (x.is_floating_point() and x.layout == torch.strided):
            return x
        special = torch.tensor([0, -0.0, 1, -1, math.inf, -math.inf, math.nan], dtype=x.dtype)
        return torch.where(torch.rand(x.shape) < 0.2, special[torch.randint(len(special), x.shape)], x)

    args, kwargs = tree_map_only(torch.Tensor, spoil, (call.args, call.kwargs))
    return replace(call, kind="special", args=args, kwargs=kwargs)


class Entry:
    def __init__(self, name, info):
        self.name, self.info = name, info
        self.family = next((family for family, names in FAMILIES.items() if re.fullmatch(names, name)), None)

    def calls(self, dtype, limits, seed):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        numpy.random.seed(seed)
        chooser = random.Random(seed)
        samples = _some(list(self._samples(dtype)), limits.samples, chooser)
        varied = _some(samples, limits.variants, chooser)
        # Error inputs have dtypes of their own, so they run once.
        errors = _some(list(self._errors()), limits.samples, chooser) if dtype == self._main_dtype() else []
        return [*samples, *map(_spread_out, varied), *self._variants(varied, dtype), *errors]

    def supports(self, dtype):
        return dtype in self.info.supported_dtypes("cpu")

    def _main_dtype(self):
        usual = (torch.float32, torch.int64, torch.complex64)
        return next(filter(self.supports, usual), None)

    def tolerance(self, dtype):
        """The widest (rtol, atol) that the entry gives any of PyTorch's own tests on the CPU."""
        rtol = atol = 0
        for item in self.info.decorators:
            if isinstance(item, DecorateInfo):
                devices = [item.device_type] if isinstance(item.device_type, str) else item.device_type
                if not item.active_if or "cpu" not in (devices or ["cpu"]):
                    continue
            for override in item.decorators if isinstance(item, DecorateInfo) else [item]:
                if isinstance(override, precisionOverride) and dtype in override.d:
                    atol = max(atol, override.d[dtype])
                elif isinstance(override, toleranceOverride) and dtype in override.d:
                    rtol, atol = max(rtol, override.d[dtype].rtol), max(atol, override.d[dtype].atol)
        return rtol, atol


class Operator(Entry):
    def _samples(self, dtype):
        info = self.info
        differentiates = dtype in info.supported_backward_dtypes("cpu") and (
            dtype.is_floating_point or dtype.is_complex
        )
        for number, sample in enumerate(info.sample_inputs_func(info, "cpu", dtype, differentiates)):
            args = (sample.input, *sample.args)
            yield Call("sample", number, info.op, args, sample.kwargs, sample.output_process_fn_grad)

    def _variants(self, samples, dtype):
        for sample in samples:
            if dtype.is_floating_point and not self.family and not _FINITE_ONLY.search(self.name):
                yield _with_special_values(sample)
            args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (sample.args, sample.kwargs))
            if self.info.inplace_variant is not None:
                yield Call("in-place", sample.number, self.info.inplace_variant, args, kwargs)
            if self.info.supports_out and "requires_grad" in kwargs:
                kwargs = {**kwargs, "requires_grad": False}
            if self.info.supports_out and (out := self._out(args, kwargs)) is not None:
                yield Call("out", sample.number, self.info.op, args, {**kwargs, "out": out})

    def _out(self, args, kwargs):
        """Tensors of the results' shapes, with something in them that must not show through."""
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        try:
            result = self.info.op(*args, **kwargs)
            if isinstance(result, torch.Tensor):
                return torch.ones(result.shape, dtype=result.dtype)
            return tuple(torch.ones(each.shape, dtype=each.dtype) for each in result)
        except Exception:  # the sample itself shows what becomes of a call that eager refuses
            return None

    def _errors(self):
        errors = self.info.error_inputs_func(self.info, "cpu") if self.info.error_inputs_func else ()
        for number, error in enumerate(errors):
            sample = error.sample_input
            yield Call("error", number, self.info.op, (sample.input, *sample.args), sample.kwargs)


def _forward(module, /, *args, **kwargs):
    return module(*args, **kwargs)


class Module(Entry):
    def _samples(self, dtype):
        modes = (True, False) if self.info.train_and_eval_differ else (True,)
        inputs = [
            (training, each)
            for training in modes
            for each in self.info.module_inputs_func(
                self.info, device="cpu", dtype=dtype, requires_grad=True, training=training
            )
            if each.forward_input is not None
        ]
        for number, (training, each) in enumerate(inputs):
            yield self._call("sample", number, each, dtype, training)

    def _call(self, kind, number, inputs, dtype, training):
        constructor, forward = inputs.constructor_input, inputs.forward_input
        module = self.info.module_cls(*constructor.args, **constructor.kwargs).to(dtype).train(training)
        if self.info.is_lazy:
            module(*forward.args, **forward.kwargs)
        return Call(kind, number, _forward, (module, *forward.args), forward.kwargs)

    def _variants(self, samples, dtype):
        return ()

    def _errors(self):
        function = self.info.module_error_inputs_func
        options = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": True}
        for number, error in enumerate(function(self.info, **options) if function else ()):
            if error.error_on == common_modules.ModuleErrorEnum.FORWARD_ERROR:
                yield self._call("error", number, error.module_error_input, torch.float32, True)


def _needs_a_gpu(info):
    """The jiterator's entries claim CPU dtypes, but compile CUDA source."""
    return info.name.startswith("jiterator")


OPERATORS = [
    Operator(info.full_name, info) for info in common_methods_invocations.op_db if not _needs_a_gpu(info)
]
MODULES = [Module(info.name, info) for info in common_modules.module_db]
FOREACH = [
    Operator(info.name, info)
    for kind in ("unary", "binary", "pointwise", "reduce", "other")
    for info in getattr(common_methods_invocations, f"foreach_{kind}_op_db")
]
ENTRIES = {entry.name: entry for entry in OPERATORS + MODULES + FOREACH}
