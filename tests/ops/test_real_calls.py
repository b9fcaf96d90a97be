"""Each rule against eager, on the calls that vmap, derivatives and composites make, and on variations."""

import contextlib
import math
import random
import re

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from op_checker import OpChecker, execute
from real_calls import Call, Recorder, other_shapes, other_types, record
from wick import _ops
from wick._ops.probes import leaves, map_tree, meta_of

pytestmark = pytest.mark.filterwarnings("ignore")

# Under a dispatch mode, PyTorch itself crashes on the derivatives of ldexp.
ENTRIES = [entry for entry in op_db if not re.match(r"ldexp|jiterator|sparse\.|.*_lowrank", entry.name)]
PARTS = 40

# These kernels trust that their operands belong together. Given others, they read outside them.
UNCHECKED = re.compile(
    r".*(pool\dd(_with_indices)?|pad\dd|_norm|margin_loss|nll_loss2d|[cp]dist|log_sigmoid|unfold)_backward"
    r"|.*softmax_backward|_embedding_bag|_scaled_dot_product|_weight_norm|grid_sampler|mkldnn"
)
# Eager's own errors are above the tolerance: it repeats the first row if it resizes to a width of 1 with
# antialiasing, a norm over equal elements magnifies its rounding, and these functions lack digits in float64.
UNRELIABLE = re.compile(r"_upsample.*_aa|.*(batch|group)_norm|special_(bessel_[jy]|airy)|polygamma")
# Eager gives NaN for a zeta of 0, a wrong igammac of a tiny shape, and two answers for a logit of NaN.
NO_ORACLE_AT_EXTREMES = re.compile(r"special_zeta|igammac|logit_backward")

SIZES = (0, 1e-42, 1e-30, 1e-20, 1e-10, 1e-4, 0.3, 1, 1.5, 2, 7, 20, 87, 89, 200, 1e4, 1e20, 3e38, math.inf)


def lower(call):
    named = {name: map_tree(meta_of, x) for name, x in call.kwargs.items()}
    return _ops.lower(call.op, map_tree(meta_of, call.args), named, variable_scalars=True)


def with_floats(call, change):
    return Call(
        call.op, *tree_map_only(torch.Tensor, lambda x: change(x) if x.is_floating_point() else x, call[1:])
    )


def at_extremes(call):
    tensors = [x for x in tree_leaves(call[1:]) if isinstance(x, torch.Tensor)]
    if torch.Tag.pointwise in call.op.tags and all(x.dtype == torch.float32 for x in tensors):
        sizes = [size for size in SIZES if size < 1e3 or "polynomial" not in call.op.name()]
        values = torch.tensor([*sizes, *(-size for size in sizes), math.nan])
        yield with_floats(call, lambda x: values[torch.randint(len(values), (2000,))])
    elif tensors and tensors[0].dtype == torch.float32:
        for factor in (1e21, 1e-23):
            yield with_floats(call, lambda x, factor=factor: x * factor if x is tensors[0] else x)


def range_faults(call):
    """Wherever eager's float32 result is that of float64, Wick's must be too."""
    lowered = lower(call)
    if lowered is None or lowered.random_count or "empty" in call.op.name():
        return
    try:
        results = call.copy().run(), with_floats(call.copy(), torch.Tensor.double).run()
    except (RuntimeError, IndexError):
        return
    outputs = execute(lowered, list(leaves([*call.args, *call.kwargs.values()])))
    for ours, eager, exact in zip(leaves(lowered.result), *map(leaves, results), strict=True):
        if isinstance(ours, _ops.Fresh) and eager.dtype == torch.float32 and eager.numel():
            is_pointwise = torch.Tag.pointwise in call.op.tags
            floor = 1e-35 + (0 if is_pointwise else 1e-4 * eager.nan_to_num(0, 0, 0).abs().max().item())
            is_known = eager.isclose(exact.float(), 1e-4, floor / 10, True) & (
                eager.isfinite() | is_pointwise
            )
            if (is_known & ~outputs[ours.output].isclose(eager, 2e-3, floor, True)).any():
                yield f"{call.form()} leaves eager's range"


def check(entries, seed):
    chooser, recorder, checker = random.Random(seed), Recorder(), OpChecker()
    for entry in entries:
        record(recorder, entry, chooser, count=2)
    calls = list(recorder.calls.values())
    chooser.shuffle(calls)
    for call in {call.op: call for call in calls}.values():
        name = call.op.name().removeprefix("aten::")
        if UNCHECKED.match(name) or UNRELIABLE.match(name):
            continue
        variations = [*call.with_each_leaf(other_shapes), *call.with_each_leaf(other_types)]
        calls += chooser.sample(variations, min(len(variations), 12))
        for extreme in () if NO_ORACLE_AT_EXTREMES.match(name) else at_extremes(call):
            checker.faults += range_faults(extreme)
    for call in map(Call.copy, calls):
        lower(
            call
        )  # A rule's crash must not pass for eager's refusal, which the checker compares with Wick's.
        with contextlib.suppress(RuntimeError, TypeError, IndexError, ValueError):
            checker.__torch_dispatch__(call.op, (), call.args, call.kwargs)
    assert checker.faults == []
    assert checker.checked.total() > len(entries)


def test_a_slice():
    named = [
        entry for entry in ENTRIES if entry.name in ("rsub", "linalg.vector_norm", "nn.functional.mse_loss")
    ]
    check(named + random.Random(0).sample(ENTRIES, 12), seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_every_entry(part):
    check(ENTRIES[part::PARTS], seed=part)
