"""WICK_CHECK: each op runs alone, in eager and in Wick, on the same inputs.

So rounding never adds up from op to op, and the first difference lies in the op that is named.

An element is wrong if it is off by more than a share of the result's largest (1e-4 in float32), and is also
16 times farther from a float64 run than eager ever is. Integers must be equal. Random ops are not compared.
Under `torch.compile` the fused program's results are compared too, loosely (10%), since rounding adds up.
"""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from wick import _function, _ops
from wick._compile import nodes
from wick._compile.fallback import with_eager_strides
from wick._compile.region import Region
from wick._device import transfers
from wick._ops.probes import leaves, map_tree, meta_of, numbered_leaves
from wick._ops.registry import aten, base_name
from wick._reports import sources
from wick._torch_private import OpOverload, plain_dispatch

Arguments = tuple[Sequence[Any], Mapping[str, Any]]

# Of a result's largest finite element.
_TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-4, torch.float64: 1e-9}
# Where terms cancel, eager is itself far from the exact result. Wick may be this many times farther.
_LEEWAY = 16
# For a whole graph, in which one ReLU that flips can move a gradient by percents.
_GRAPH_TOLERANCE = 0.1

_SCRIPT = '''"""{summary}"""

from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

import wick


def run(device):
    args, kwargs = torch.load(Path(__file__).with_name("arguments.pt"), map_location=device)
    if "device" in kwargs:
        kwargs["device"] = device
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, (torch.ops.{op}(*args, **kwargs), args))


torch.testing.assert_close(run(wick.device()), run(torch.device("cpu")), equal_nan=True)
'''


def _map(function: Callable[[Tensor], Any], call: Arguments) -> Arguments:
    def apply(leaf: Any) -> Any:
        if isinstance(leaf, torch.device):
            return torch.device("cpu")
        return function(leaf) if isinstance(leaf, Tensor) else leaf

    return map_tree(apply, call[0]), map_tree(apply, call[1])


def _copy(tensor: Tensor) -> Tensor:
    """On the CPU, with the same strides, so that the same views of it can be taken."""
    if tensor.is_conj():
        return _copy(tensor.conj()).conj()
    values = transfers.readable(tensor).detach().cpu()
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    positions = torch.arange(copy.untyped_storage().nbytes() // copy.itemsize, device="cpu")
    # Elements may share memory, which copy_ refuses.
    copy.as_strided(positions.shape, (1,))[positions.as_strided(tensor.shape, tensor.stride())] = values
    return copy


def _in_wick(lowered: _ops.Lowered, flat: list[Any]) -> tuple[Tensor, ...]:
    """The fragment's outputs."""
    given = ((flat[source.leaf], source.dtype) for source in lowered.inputs)
    inputs = tuple(
        _function.stacked(x) if isinstance(x, Tensor) else torch.tensor(x, dtype=dtype, device="cpu")
        for x, dtype in given
    )
    return _function.of_graph(lowered.fragment, len(inputs), [None] * len(lowered.outputs))(*inputs)


def _in_eager(op: OpOverload, lowered: _ops.Lowered, call: Arguments) -> dict[int, Tensor]:
    """By the number of the fragment's output."""
    args, kwargs = call
    results = zip(leaves(lowered.result), leaves(op(*args, **kwargs)), strict=True)
    fresh = {form.output: value for form, value in results if isinstance(form, _ops.Fresh)}
    flat = numbered_leaves(args, kwargs)
    outputs = fresh | {output: flat[leaf] for leaf, output in lowered.writes}
    return {output: _function.stacked(value) for output, value in outputs.items()}


def _distance(actual: Tensor, expected: Tensor) -> Tensor:
    """Zero between NaNs, and infinite from a NaN to a number."""
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return (actual.double() - expected.double()).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def _wrong_elements(actual: Tensor, expected: Tensor, exact: Callable[[], Tensor]) -> Tensor:
    if not expected.is_floating_point() or expected.numel() == 0:
        return actual != expected
    allowed = _TOLERANCES[expected.dtype] * expected.double().nan_to_num(0, 0, 0).abs().max()
    wrong = _distance(actual, expected) > allowed
    if wrong.any():
        eagers_error = _distance(expected, exact()).nan_to_num(0, 0).max()
        wrong &= _distance(actual, exact()) > allowed + _LEEWAY * eagers_error
    return wrong


def _widened(tensor: Tensor) -> Tensor:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return tensor.to(
        torch.promote_types(tensor.dtype, torch.float64) if is_inexact else tensor.dtype, copy=True
    )


def _is_determined(op: OpOverload) -> bool:
    """Not one that draws numbers, or leaves memory unset."""
    return torch.Tag.nondeterministic_seeded not in op.tags and "empty" not in base_name(op)


def check_op(op: OpOverload, given: Arguments, stack: Callable[[], list[sources.Source]]) -> None:
    """Raises if Wick differs from eager."""
    if not _is_determined(op) or op.name() == "aten::_neg_view":  # Its sign is in no memory.
        return
    call = _map(_copy, given)
    lowered = _ops.lower(op, *_map(meta_of, call), variable_scalars=True)
    if lowered is None or lowered.random_count:
        return
    try:
        expected = _in_eager(op, lowered, _map(_copy, call))
    except (RuntimeError, IndexError):
        return  # The call itself will raise.
    actual = _in_wick(lowered, numbered_leaves(*call))
    for output, eagers in expected.items():

        def exact(output: int = output) -> Tensor:
            try:
                return _in_eager(op, lowered, _map(_widened, call))[output]
            except RuntimeError:
                return expected[output]

        wrong = _wrong_elements(actual[output], eagers, exact)
        if wrong.any():
            first = tuple(wrong.nonzero()[0].tolist())
            summary = (
                f"{op.name()} differs from eager in {int(wrong.sum())} of {wrong.numel()} elements. "
                f"At {list(first)} Wick has {actual[output][first].item()}, and eager {eagers[first].item()}."
            )
            source = sources.own(stack())
            raise RuntimeError(
                f"wick: at {source}, {summary} To see it again, run {_reproducer(op, call, summary)}"
            )


def _reproducer(op: OpOverload, call: Arguments, summary: str) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="wick-check-"))
    torch.save((list(call[0]), dict(call[1])), folder / "arguments.pt")
    script = folder / "reproduce.py"
    script.write_text(_SCRIPT.format(summary=summary, op=op))
    return script


def device_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    with plain_dispatch(), torch.no_grad():
        check_op(aten(name), (args, kwargs), sources.running)


def checked(region: Region, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a segment. Then checks its ops in turn, and its results."""
    with plain_dispatch(), torch.no_grad():
        given = zip(region.inputs, arguments, strict=True)
        values = {node: _as_in_eager(node, argument, region) for node, argument in given}
    results = function(*arguments)
    with plain_dispatch(), torch.no_grad(), torch.random.fork_rng([]):
        for node in region.nodes:
            args, kwargs = _map(lambda tensor: tensor, map_arg((node.args, node.kwargs), values.__getitem__))
            if isinstance(node.target, OpOverload) and nodes.tensors_in(nodes.example(node)):
                check_op(node.target, (args, kwargs), partial(sources.traced, node))
            values[node] = nodes.op_of(node)(*args, **kwargs)
        expected = [values[node] for node in region.outputs]
        ops = (node.target for node in region.nodes if isinstance(node.target, OpOverload))
        repeats = all(map(_is_determined, ops))
        for node, actual, eagers in zip(region.outputs, results, expected, strict=True):
            if repeats and isinstance(actual, Tensor) and actual.is_floating_point():
                _check_fused(node, _copy(actual), eagers, expected)
    return results


def _as_in_eager(node: Node, argument: Any, region: Region) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return with_eager_strides(node, _copy(argument)) if node in region.any_layout else _copy(argument)


def _check_fused(node: Node, actual: Tensor, expected: Tensor, peers: Sequence[Any]) -> None:
    """A result that is mere noise beside the others, as the gradient of a bias before a norm is, passes."""

    def size(tensor: Tensor) -> float:
        return float(_function.stacked(tensor).double().nan_to_num(0, 0, 0).norm())

    error = float(_distance(actual, expected).norm())
    if error <= _GRAPH_TOLERANCE * size(expected):
        return
    if error > _TOLERANCES[torch.float32] * max(size(peer) for peer in peers if isinstance(peer, Tensor)):
        raise RuntimeError(
            f"wick: the result of {sources.own(sources.traced(node))} differs from eager's, though each op "
            "agrees alone. To find the pass at fault, switch some off with WICK_DISABLE_PASSES."
        )
