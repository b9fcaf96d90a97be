"""A dispatch mode that checks the lowering of every op it sees against the kernel that it lets run."""

import collections

import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from wick import _function, _ops
from wick._ops.lowering import lower_or_explain
from wick._ops.probes import leaves, map_tree, meta_of, numbered_leaves
from wick._ops.values import Unsupported

# Eager sums and rounds in another order, and in half precision it may round after every step.
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float32: 2e-5, torch.float64: 1e-10}


def _is_plain(x):
    is_special = x.is_conj() or x.is_neg() or x.is_nested or x._is_zerotensor()
    return x.layout == torch.strided and x.is_cpu and not is_special


def execute(lowered, operands):
    """The fragment's outputs, with numbers passed at run time."""
    given = (torch.as_tensor(operands[each.leaf], dtype=each.dtype).detach() for each in lowered.inputs)
    inputs = tuple(map(_function.stacked, given))
    return _function.of_graph(lowered.fragment, len(inputs), [None] * len(lowered.outputs))(*inputs)


def _assert_same(op, actual, expected):
    expected = _function.stacked(expected).resolve_neg()
    tolerance = TOLERANCES.get(expected.dtype, 0)
    if op.name().endswith("attention_for_cpu_backward"):
        # Samples have scores near 100, whose rounding the gradient magnifies, in eager as much as here.
        tolerance = max(tolerance, 5e-4)
    finite = expected[expected.isfinite()].double().abs()
    scale = max(1, finite.mean().item()) if finite.numel() else 1
    assert_close(actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def _significant_strides(meta):
    return [stride for size, stride in zip(meta.shape, meta.strides, strict=True) if size > 1]


class OpChecker(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.faults = []
        self.checked = collections.Counter()
        self.refused = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        operands = numbered_leaves(args, kwargs)
        tensors = [x for x in operands if isinstance(x, torch.Tensor)]
        if not (_ops.has_rule(op) and all(map(_is_plain, tensors))):
            return op(*args, **kwargs)
        call = map_tree(meta_of, args), {name: map_tree(meta_of, item) for name, item in kwargs.items()}
        lowered = _ops.lower(op, *call, variable_scalars=True)
        if lowered is None:
            result = op(*args, **kwargs)
            self._note_refusal(op, call)
            return result
        try:
            is_random = any(source.leaf == _ops.SEED for source in lowered.inputs)
            outputs = None if is_random else execute(lowered, operands)
        except Exception as error:
            outputs = error
        try:
            result = op(*args, **kwargs)
        except Exception as error:
            # Front ends find overlap between tensors themselves.
            if type(outputs) is not type(error) and "single memory location" not in str(error):
                self.faults.append(f"{op}{call}: eager raises {error!r}, but Wick gives {type(outputs)}")
            raise
        try:
            self._compare(op, lowered, operands, outputs, result)
        except AssertionError as error:
            self.faults.append(f"{op}{call}: {error}")
        self.checked[op] += 1
        return result

    def _note_refusal(self, op, call):
        try:
            lower_or_explain(op, *call, variable_scalars=True)
        except Unsupported as reason:
            self.refused[op, str(reason)[:80]] += 1

    def _compare(self, op, lowered, operands, outputs, result):
        assert not isinstance(outputs, Exception), f"Wick raises {outputs!r}"
        has_values = outputs is not None and "empty" not in op.name()
        for ours, expected in zip(leaves(lowered.result), leaves(result), strict=True):
            assert (ours is None) == (expected is None)
            if isinstance(ours, _ops.Fresh):
                meta = meta_of(expected)
                assert ours.meta[:2] == meta[:2], f"{ours.meta} is not {meta}"
                if expected.numel():
                    assert _significant_strides(ours.meta) == _significant_strides(meta), (
                        f"{ours.meta} is not {meta}"
                    )
                if has_values:
                    _assert_same(op, outputs[ours.output], expected.detach())
        for leaf, output in lowered.writes if has_values else ():
            _assert_same(op, outputs[output], operands[leaf].detach())
