"""Runs a program in eager and on Wick, and tells a fault from rounding."""

import contextlib
import gc

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import wick
from fuzz import programs

SHAKES = 24
# By the size of a float: a result within so many roundings of eager's is right without further ado.
ROUNDINGS = {2: 1, 4: 32, 8: 32}
# These give the same bits everywhere. Views do too.
EXACT = [
    "_to_copy",
    "abs",
    "add",
    "cat",
    "clamp",
    "clamp_min",
    "clone",
    "constant_pad_nd",
    "copy",
    "fill",
    "flip",
    "floor",
    "full_like",
    "gather",
    "index",
    "index_fill",
    "index_put",
    "index_select",
    "masked_fill",
    "mul",
    "neg",
    "new_zeros",
    "ones_like",
    "relu",
    "roll",
    "round",
    "scatter",
    "sign",
    "slice_backward",
    "stack",
    "sub",
    "select_backward",
    "threshold_backward",
    "tril",
    "triu",
    "trunc",
    "where",
    "zero",
    "zeros",
    "zeros_like",
    "_unsafe_view",
    "empty",
    "empty_like",
    "new_empty",
    "new_empty_strided",
    "empty_strided",
    "scalar_tensor",
    "sort",
]


class Shaking(TorchDispatchMode):
    """Moves each rounded result by as much as another order of its operations might."""

    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)
        self.cancels = seed % 4 == 3  # What is within rounding of zero may be zero.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        floats = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.is_floating_point()]
        result = op(*args, **(kwargs or {}))
        is_exact = op.overloadpacket.__name__.rstrip("_") in EXACT and "alpha" not in (kwargs or {})
        if op.is_view or (is_exact and torch._C._current_graph_task_id() < 0):
            return result
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel() and 0 not in x.stride():
                self.shake(x, floats if torch.Tag.pointwise not in op.tags else [], is_exact)
        return result

    def shake(self, x, sources, is_exact):
        sizes = [each.double().nan_to_num(0, 0, 0).abs() for each in (x, *sources) if each.numel()]
        scale = sizes[0] if is_exact else sizes[0] + (max(s.max() for s in sizes) if sources else 0.25)
        noise = torch.randn(x.shape, generator=self.generator, dtype=torch.float64)
        rounding = 2 * torch.finfo(x.dtype).eps * scale
        if self.cancels:
            x.data.masked_fill_(sizes[0].lt(rounding) & x.isfinite(), 0)
        else:
            x.data.add_((rounding * noise).to(x.dtype))


def _moved(tensor, device):
    """With the same strides, gaps included."""
    moved = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return moved.copy_(tensor)


def outcome(program, runner):
    """By name: the results, the inputs afterwards, and the gradients."""
    function, tensors = program.function(), program.arguments()
    if runner in ("device", "sharded"):
        tensors = [_moved(tensor, wick.device()) for tensor in tensors]
    elif runner == "cuda_eager":
        tensors = [_moved(tensor, "cuda") for tensor in tensors]
    elif runner != "eager":
        torch.compiler.reset()
        tensors = [_moved(tensor, "cuda") for tensor in tensors] if program.front_end == "cuda" else tensors
        backend = "aot_eager" if runner == "aot_eager" else "wick"
        function = torch.compile(function, backend=backend, dynamic=program.front_end == "dynamic")
    pairs = [programs.as_argument(tensor, program.differentiates) for tensor in tensors]
    results = function(*(argument for _, argument in pairs))
    named = dict(zip(program.results, results, strict=True))
    if varying := [x for x in results if x.requires_grad]:
        weights = [programs.make(n, x.shape, x.dtype).to(x.device) for n, x in enumerate(varying)]
        torch.autograd.backward(varying, weights)
    for name, (leaf, argument) in zip(program.used_inputs(), pairs, strict=True):
        named[f"{name} afterwards"] = argument
        if leaf is not None:
            named[f"{name}.grad"] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    return {name: (_geometry(name, x), x.detach().cpu()) for name, x in named.items()}


def _geometry(name, x):
    strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1 and x.numel()]
    return x.dtype, tuple(x.shape), None if name.endswith(".grad") else strides


def _distance(a, b):
    same = (a == b) | (a.isnan() & b.isnan())
    distance = (a.double() - b.double()).abs().nan_to_num(torch.inf, torch.inf)
    return (distance if a.is_floating_point() else distance.clamp_min(1)).masked_fill(same, 0)


def _far(actual, expected):
    """Each element's distance, or 0 where that is a few roundings."""
    distance = _distance(actual, expected)
    if not actual.is_floating_point():
        return distance
    size = expected.double().abs().nan_to_num(0, 0, 0) + 0.25
    return distance.masked_fill(
        distance <= torch.finfo(actual.dtype).eps * ROUNDINGS[actual.itemsize] * size, 0
    )


def _difference(program, actual, expected):
    """An element may stray as far as it does in eager when eager's roundings are disturbed."""
    misshapen = [name for name in actual if actual[name][0] != expected[name][0]]
    far = {name: _far(x, expected[name][1]) for name, (_, x) in actual.items() if name not in misshapen}
    for seed in range(SHAKES):
        far = {name: distance for name, distance in far.items() if distance.any()}
        if not (far or misshapen):
            return None
        try:
            with Shaking(seed):
                shaken = outcome(program, "eager")
        except programs.ERRORS:
            return None
        if any(x.shape != expected[name][1].shape for name, (_, x) in shaken.items()):
            return None  # A size depends on rounding.
        for name, distance in far.items():
            distance[distance <= 4 * _distance(shaken[name][1], expected[name][1])] = 0
    for name in misshapen:
        return f"geometry: {name} is {actual[name][0]}, and in eager {expected[name][0]}"
    for name, distance in far.items():
        if (wrong := distance > 0).any():
            ours, theirs = (each[name][1][wrong][:4].tolist() for each in (actual, expected))
            return f"values: {name} has {ours} for {theirs}, in {wrong.sum()} of {wrong.numel()} elements"
    return None


def _forget_pending_work():
    gc.collect(1)
    with contextlib.suppress(*programs.ERRORS):
        wick.sync()


def _fault_of(program, runner, expected):
    try:
        actual = outcome(program, runner)
        wick.sync()
    except Exception as error:
        fault = f"{type(error).__name__}: {str(error)[:300]}"
    else:
        return _difference(program, actual, expected)
    _forget_pending_work()
    return fault


class InvalidProgram(Exception):
    """Eager does not run it, as when it writes to what the backward pass needs; or tracing gets it wrong."""


def fault(program):
    """What Wick gets wrong, or None. The text up to the colon is the kind of fault."""
    try:
        expected = outcome(program, "eager")
    except (*programs.ERRORS, NameError) as error:
        raise InvalidProgram from error
    found = _fault_of(program, program.front_end, expected)
    if found and program.front_end == "cuda":
        return _fault_on_gpu(program, expected)
    is_traced = found and program.front_end in ("compile", "dynamic") and not found.startswith("geometry")
    if is_traced and _fault_of(program, "aot_eager", expected):
        raise InvalidProgram
    return found


def _fault_on_gpu(program, on_cpu):
    """Where PyTorch's own kernels depart from the CPU's, as in their strides, Wick may follow them."""
    try:
        traced, eager = outcome(program, "aot_eager"), outcome(program, "cuda_eager")
    except Exception as error:
        raise InvalidProgram from error
    found = _fault_of(program, "cuda", traced) and _fault_of(program, "cuda", eager)
    if not found or not found.startswith("geometry"):
        return found
    # The mock takes its strides from fake tensors, which are sometimes wrong where the CPU's are a GPU's.
    ours = outcome(program, "cuda")
    either = {name: (eager if ours[name][0] == eager[name][0] else on_cpu)[name] for name in ours}
    return _difference(program, ours, either)
