"""Judging one entry, in one dtype, on one front end."""

import time
import warnings
from collections import Counter
from dataclasses import replace

import torch
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch.testing._comparison import default_tolerances

from opinfo import exceptions, front_ends

_CALLS_IN_A_GRAPH = 24
_FAILURES_KEPT = 4
_VARIANTS = ("special", "in-place", "out")


class Mismatch(Exception):
    def __init__(self, aspect, detail, size=None, is_finite=True):
        super().__init__(f"{aspect}: {detail}")
        self.aspect = aspect  # error, shape, strides, aliasing, values or gradients
        self.size = size  # the largest difference between finite values, over eager's largest or 1
        self.is_finite = is_finite  # whether all the values that differ are


def _dense(x):
    return x.to_dense() if x.layout != torch.strided else x.resolve_conj().resolve_neg()


def _wide(x):
    return _dense(x).to(torch.complex128 if x.is_complex() else torch.float64)


class _Comparison:
    """Of one call's outcome with eager's. `excuses` collects the exceptions that it took."""

    def __init__(self, entry, call, expected, dtype):
        self._entry, self._call, self._expected, self._dtype = entry, call, expected, dtype
        self._exact = None
        self.excuses = set()

    def check(self, actual, compares_values):
        expected = self._expected
        if expected.error or actual.error:
            return self._errors(actual.error, expected.error)
        self._all("results", "values", actual, compares_values)
        self._all("inputs", "values", actual, compares_values)
        if expected.gradient_error or actual.gradient_error:
            self._errors(actual.gradient_error, expected.gradient_error)
        else:
            self._all("gradients", "gradients", actual, compares_values)
        if actual.aliases != expected.aliases:
            raise Mismatch("aliasing", f"results show inputs {actual.aliases}, not {expected.aliases}")
        for y, ours, eagers in zip(expected.results, actual.strides, expected.strides, strict=True):
            if ours != eagers and y.numel():
                if any(a != b and size > 1 for a, b, size in zip(ours, eagers, y.shape, strict=True)):
                    raise Mismatch("strides", f"{ours}, not {eagers}")
                self.excuses.add(exceptions.IDLE_STRIDES)
        return None

    def _errors(self, ours, eagers):
        # Dynamo has an exception of its own for what fake tensors refuse.
        while_tracing = isinstance(ours, TorchDynamoException) and not isinstance(ours, BackendCompilerFailed)
        if not (eagers and (isinstance(ours, type(eagers)) or while_tracing)):
            raise Mismatch("error", f"{ours!r:.300}, where eager has {eagers!r:.200}")

    def _all(self, part, aspect, actual, compares_values):
        ours, eagers = getattr(actual, part), getattr(self._expected, part)
        if len(ours) != len(eagers):
            raise Mismatch("shape", f"{len(ours)} {part}, not {len(eagers)}")
        for position, (x, y) in enumerate(zip(ours, eagers, strict=True)):
            if part == "gradients" and (x is None) != (y is None):  # no gradient stands for zeros
                x, y = (torch.zeros_like(y), y) if x is None else (x, torch.zeros_like(x))
            if isinstance(x, float | complex) and type(x) is type(y):
                x, y = torch.tensor(x), torch.tensor(y)
            if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
                if type(x) is not type(y) or x != y:
                    raise Mismatch(aspect, f"{part}[{position}] is {x!r:.80}, not {y!r:.80}")
            elif (x.dtype, x.shape, x.layout) != (y.dtype, y.shape, y.layout):
                raise Mismatch("shape", f"{part}[{position}] is {x.dtype} {x.shape}, not {y.dtype} {y.shape}")
            elif compares_values:
                self._values(part, position, aspect, _dense(x), _dense(y))

    def _values(self, part, position, aspect, x, y):
        if y.dtype != torch.complex32 and torch.equal(x, y):
            return
        if y.is_floating_point() or y.is_complex():
            rtol, atol = map(max, default_tolerances(y), self._entry.tolerance(self._dtype))
            x, y = _wide(x), _wide(y)
            is_close = torch.isclose(x, y, rtol, atol, equal_nan=True)
            if is_close.all() or self._is_rounding(part, position, x, y, is_close, (rtol, atol)):
                return
        else:
            is_close = x == y
        first = tuple((~is_close).nonzero()[0].tolist())
        where = f"{(~is_close).sum()} of {y.numel()} in {part}[{position}], at {first}"
        detail = f"{where} {x[first].item()}, not {y[first].item()}"
        differences, scale = (_wide(x) - _wide(y))[~is_close].abs(), _wide(y).abs().nan_to_num(0, 0).max()
        size = differences.nan_to_num(0, 0).max() / scale.clamp(min=1)
        raise Mismatch(aspect, detail, size.item(), bool(differences.isfinite().all()))

    def _is_rounding(self, part, position, x, y, is_close, tolerance):
        """Asks eager again in float64: a difference may be eager's own error."""
        self._exact = self._exact or front_ends.eager(self._call, widen=True)
        values = getattr(self._exact, part)
        if position >= len(values) or values[position] is None or self._expected.is_random:
            return False
        exact = _wide(values[position])
        if exact.shape != x.shape:
            return False
        is_close = is_close | torch.isclose(x, exact, *tolerance, equal_nan=True)
        if is_close.all():
            self.excuses.add(exceptions.NEARER)
            return True
        eagers_error = (y - exact).abs().nan_to_num(0, 0, 0).max()
        if (is_close | ((x - exact).abs() <= 2 * eagers_error)).all():
            self.excuses.add(exceptions.AS_NEAR)
            return True
        return False


def _batches(calls, dtype):
    """Calls with eager's outcomes, in groups that may share a graph."""
    refused_kinds, groups = set(), {}
    for call in calls:
        expected = front_ends.eager(call)
        is_variant = call.kind in _VARIANTS
        if expected.error and is_variant:
            if call.kind in refused_kinds:
                continue  # most are refused for one reason, such as the result's dtype
            refused_kinds.add(call.kind)
        if expected.error:
            call = replace(call, kind="error")
        if expected.error or expected.gradient_error or expected.is_random:
            yield [(call, expected)]
        elif len(group := groups.setdefault(is_variant, [])) + 1 < _CALLS_IN_A_GRAPH:
            group.append((call, expected))
        else:
            yield [*groups.pop(is_variant), (call, expected)]
    yield from groups.values()


def _judge(entry, dtype, front_end, call, expected, actual):
    """The exceptions that the call needs. Raises Mismatch if none covers it."""
    comparison = _Comparison(entry, call, expected, dtype)
    no_values = exceptions.why_no_values(entry.name, front_end, expected.is_random)
    try:
        comparison.check(actual, compares_values=not no_values)
    except Mismatch as mismatch:
        if known := exceptions.find(entry.name, dtype, front_end, call.kind, mismatch):
            return {known}
        if front_end != "device" and _is_lost_in_tracing(
            comparison, call, front_end, mismatch, not no_values
        ):
            return {exceptions.TRACING}
        raise
    return comparison.excuses | ({no_values} - {None})


def _is_lost_in_tracing(comparison, call, front_end, mismatch, compares_values):
    """Whether PyTorch's own kernels differ in the same way after Dynamo and AOTAutograd."""
    try:
        comparison.check(
            front_ends.ALL_FRONT_ENDS[front_end]([call], backend="aot_eager")[0], compares_values
        )
    except Mismatch as theirs:
        return theirs.aspect == mismatch.aspect
    return False


def check(entry, dtype, front_end, limits, seed):
    """A record of what ran, what fell back, which exceptions applied, and what failed."""
    start = time.process_time()
    counts, excuses, failures = Counter(), Counter(), []
    fallbacks = {"samples": set(), "gradients": set(), "variants": set()}
    with warnings.catch_warnings(action="ignore"):
        for batch in _batches(entry.calls(dtype, limits, seed), dtype):
            outcomes = front_ends.ALL_FRONT_ENDS[front_end]([call for call, _ in batch])
            for (call, expected), actual in zip(batch, outcomes, strict=True):
                counts.update([call.kind, *["gradient"] * bool(expected.gradients)])
                if call.kind != "error":
                    part = "variants" if call.kind in _VARIANTS else "samples"
                    fallbacks[part] |= actual.fallbacks | ({"refused"} if actual.error else set())
                    fallbacks["gradients"] |= actual.gradient_fallbacks
                try:
                    excuses.update(_judge(entry, dtype, front_end, call, expected, actual))
                except Mismatch as mismatch:
                    failures.append(f"{call}: {mismatch}")
    return {
        "calls": dict(counts),
        "fallbacks": {part: sorted(names) for part, names in fallbacks.items()},
        "exceptions": dict(excuses),
        "failed": len(failures),
        "failures": failures[:_FAILURES_KEPT],
        "seconds": round(time.process_time() - start, 2),
    }
