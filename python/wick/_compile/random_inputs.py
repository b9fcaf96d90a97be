"""Random ops on CPU tensors. PyTorch draws their values just before the program that takes them as inputs
runs, so they are eager's for the same seed and cut no program. A draw that is only returned is no program's
input, and runs by itself."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.fx import Node

from wick import _function, _stats
from wick._compile import nodes
from wick._ops.lowered import TensorMeta

aten = torch.ops.aten

# These look at their tensor's metadata, but not at its values.
_LIKE_A_TENSOR = (
    aten.cauchy,
    aten.exponential,
    aten.geometric,
    aten.log_normal,
    aten.normal_functional,
    aten.rand_like,
    aten.randint_like,
    aten.randn_like,
    aten.random,
    aten.uniform,
)


@dataclass(frozen=True)
class RandomInput:
    meta: TensorMeta
    sample: Callable[[], torch.Tensor]

    def __call__(self) -> torch.Tensor:
        drawn = draw(self.sample)
        # For a tensor with gaps, the meta kernel and the real one disagree on the strides.
        drawn = drawn if drawn.stride() == self.meta.strides else empty(self.meta).copy_(drawn)
        return _function.stacked(drawn)  # type: ignore[no-any-return]


def can_draw_ahead(node: Node) -> bool:
    if not nodes.is_random(node) or not nodes.is_tensor(node):
        return False
    op = nodes.op_of(node)
    tensor_count = sum(map(nodes.is_tensor, node.all_input_nodes))
    ignores_values = op is aten.bernoulli.p or op.overloadpacket in _LIKE_A_TENSOR
    return tensor_count == 0 or (tensor_count == 1 and ignores_values)


def _leads_only_to_outputs(node: Node) -> bool:
    return bool(node.users) and all(
        user.op == "output" or (nodes.is_view(user) and _leads_only_to_outputs(user)) for user in node.users
    )


def is_only_returned(node: Node) -> bool:
    """Whether it is a draw on the CPU that no op reads or feeds. A program would only copy it."""
    return (
        can_draw_ahead(node)
        and nodes.device_of(node).type == "cpu"
        and _leads_only_to_outputs(node)
        and all(source.op == "placeholder" for source in node.all_input_nodes)
    )


def draw(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    _stats.count("random_draws")
    return op(*args, **kwargs)


def of_call(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> RandomInput:
    """The input for a call that `can_draw_ahead`, with its tensor given as a TensorMeta."""
    if op is aten.bernoulli.p and nodes.is_dense(args[0]):
        # The trace's spelling of bernoulli_, whose order of drawing may follow the tensor's strides.
        op = aten.bernoulli_.float
    on_meta = {**kwargs, "device": torch.device("meta")} if "device" in kwargs else kwargs
    meta = nodes.meta_of(_call(op, args, on_meta, "meta"))
    return RandomInput(meta, partial(_call, op, args, kwargs, "cpu"))


def _call(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], device: str) -> torch.Tensor:
    if args and isinstance(args[0], TensorMeta):
        args = (empty(args[0], device), *args[1:])
    result: torch.Tensor = op(*args, **kwargs)
    return result


def empty(meta: TensorMeta, device: str = "cpu") -> torch.Tensor:
    return torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=device)


@cache
def philox_key(device: torch.device) -> RandomInput:
    """That of one run's fused generator."""
    return RandomInput(TensorMeta(torch.int64, (), ()), partial(torch.randint, 2**63 - 1, (), device=device))


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """Eager's dropout on a CPU, bit for bit, with the mask as a random input of its own."""
    if train is False or x.device.type != "cpu" or not x.is_floating_point():
        return NotImplemented
    if p == 1:
        return x * 0, torch.zeros_like(x, dtype=torch.bool)
    mask = aten.bernoulli.p(torch.empty_like(x, dtype=torch.bool), 1 - p)
    scale = torch.ones((), dtype=x.dtype, device=x.device) / (1 - p)
    return x * (mask * scale), mask


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {aten.native_dropout.default: _dropout}
