"""Collectives among the replicas, over Gloo. They leave `torch.distributed`'s default group to the program.

Each is an op of PyTorch's, so that it can stand in a compiled graph and be differentiated.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_xla import _analysis, _processes, runtime
from wick._device import collectives

Groups = Sequence[Sequence[int]] | None
Tensors = Tensor | Sequence[Tensor]

REDUCTIONS = {
    "sum": dist.ReduceOp.SUM,
    "mul": dist.ReduceOp.PRODUCT,
    "and": dist.ReduceOp.BAND,
    "or": dist.ReduceOp.BOR,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}


def by_necessity() -> contextlib.AbstractContextManager[None]:
    return _analysis.caused_by(_analysis.COLLECTIVE)


# Groups


def members_of(groups: Groups) -> list[int]:
    """The replicas of this one's group, in the group's order."""
    everyone = list(range(runtime.world_size()))
    if not groups:
        return everyone
    if sorted(member for group in groups for member in group) != everyone:
        raise ValueError(f"the groups {groups} must hold each of the replicas {everyone} exactly once")
    return next(list(group) for group in groups if runtime.global_ordinal() in group)


@functools.cache
def _backend(*members: int) -> Any:
    timeout = _processes.timeout()
    store = dist.PrefixStore(f"torch_xla/{members}", _processes.store(timeout))
    return dist.ProcessGroupGloo(store, members.index(runtime.global_ordinal()), len(members), timeout)


os.register_at_fork(after_in_child=_backend.cache_clear)


@contextlib.contextmanager
def _on_cpu(tensor: Tensor) -> Iterator[Tensor]:
    """A contiguous tensor's memory, flat, for Gloo to read and write."""
    with by_necessity():
        (borrowed,) = collectives.borrow([tensor])
    yield borrowed.view(-1)


def _bytes(flat: Tensor) -> Tensor:
    return flat.view(torch.uint8)


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


# The ops. `members` is the caller's group.


@torch.library.custom_op("xla::all_reduce", mutates_args=())
def _all_reduce(value: Tensor, reduce_type: str, members: list[int]) -> Tensor:
    result = _fresh(value)
    if len(members) > 1:
        with _on_cpu(result) as flat:
            _backend(*members).allreduce(flat, REDUCTIONS[reduce_type]).wait()
    return result


@torch.library.custom_op("xla::all_gather", mutates_args=())
def _all_gather(value: Tensor, members: list[int]) -> Tensor:
    """Stacks the members' values."""
    if len(members) == 1:
        return _fresh(value[None])
    result = value.new_empty((len(members), *value.shape))
    with _on_cpu(_fresh(value)) as own, _on_cpu(result) as flat:
        parts = _bytes(flat).view(len(members), own.nbytes).unbind()
        _backend(*members).allgather([list(parts)], [_bytes(own)]).wait()
    return result


@torch.library.custom_op("xla::all_to_all", mutates_args=())
def _all_to_all(value: Tensor, members: list[int]) -> Tensor:
    """Sends value[i] to the i-th member, and stacks what arrives."""
    if len(members) == 1:
        return _fresh(value)
    result = value.new_empty(value.shape)
    with _on_cpu(_fresh(value)) as sent, _on_cpu(result) as received:
        _backend(*members).alltoall_base(_bytes(received), _bytes(sent), [], []).wait()
    return result


@torch.library.custom_op("xla::collective_permute", mutates_args=())
def _permute(value: Tensor, sources: list[int], targets: list[int]) -> Tensor:
    own, everyone = runtime.global_ordinal(), members_of(None)
    target = dict(zip(sources, targets, strict=True)).get(own)
    source = dict(zip(targets, sources, strict=True)).get(own)
    if len(everyone) == 1:
        return _fresh(value) if source == own else value.new_zeros(value.shape)
    backend, result = _backend(*everyone), _fresh(value) if source == own else value.new_zeros(value.shape)
    with _on_cpu(_fresh(value)) as sent, _on_cpu(result) as received:
        works = [backend.send([_bytes(sent)], target, 0)] if target not in (None, own) else []
        works += [backend.recv([_bytes(received)], source, 0)] if source not in (None, own) else []
        for work in works:
            work.wait()
    return result


def _like_input(value: Tensor, *_: object) -> Tensor:
    return value.new_empty(value.shape)


def _keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = inputs[1:]


def _all_reduce_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.arguments[0] != "sum":
        raise RuntimeError(
            f"only a sum has a gradient; for {ctx.arguments[0]!r}, use torch_xla.core.functions"
        )
    return _all_reduce(gradient, *ctx.arguments), None, None


def _all_gather_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _all_to_all(gradient, *ctx.arguments).sum(0), None


_all_reduce.register_fake(_like_input)
_all_gather.register_fake(lambda value, members: value.new_empty((len(members), *value.shape)))
_all_to_all.register_fake(_like_input)
_permute.register_fake(_like_input)
_all_reduce.register_autograd(_all_reduce_gradient, setup_context=_keep_arguments)
_all_gather.register_autograd(_all_gather_gradient, setup_context=_keep_arguments)
_all_to_all.register_autograd(
    lambda ctx, gradient: (_all_to_all(gradient, *ctx.arguments), None), setup_context=_keep_arguments
)
_permute.register_autograd(
    lambda ctx, gradient: (_permute(gradient, *reversed(ctx.arguments)), None, None),
    setup_context=_keep_arguments,
)


# What programs call. Layouts need no pinning, and there are no channels.


def _reduce(reduce_type: str, value: Tensor, members: list[int]) -> Tensor:
    if reduce_type not in REDUCTIONS:
        raise ValueError(f"unknown reduction {reduce_type!r}; there are {', '.join(REDUCTIONS)}")
    if value.dtype == torch.bool:
        any_will_do = reduce_type in ("sum", "or", "max")
        return _reduce("max" if any_will_do else "min", value.to(torch.uint8), members).bool()
    result: Tensor = _all_reduce(value, reduce_type, members)
    return result


def _is_manual(value: object) -> bool:
    """Such a tensor has every device's value, and `among` applies a collective to each group of them."""
    return isinstance(value, Tensor) and hasattr(type(value), "among")


def _reduce_stacked(reduce_type: str, stacked: Tensor) -> Tensor:
    combines: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "sum": torch.add,
        "mul": torch.mul,
        "and": torch.bitwise_and,
        "or": torch.bitwise_or,
        "min": torch.minimum,
        "max": torch.maximum,
    }
    combine = combines[reduce_type]
    return stacked.sum(0, dtype=stacked.dtype) if reduce_type == "sum" else functools.reduce(combine, stacked)


def _scaled(value: Tensor, scale: float) -> Tensor:
    return value if scale == 1 else (value * scale).to(value.dtype)


def _in_buckets(tensors: Sequence[Tensor]) -> Iterator[tuple[list[Tensor], Tensor]]:
    """The tensors of each dtype and device, and their elements in one row."""
    for kind in dict.fromkeys((tensor.dtype, tensor.device) for tensor in tensors):
        alike = [tensor for tensor in tensors if (tensor.dtype, tensor.device) == kind]
        yield alike, torch.cat([tensor.reshape(-1) for tensor in alike])


def _write_back(tensors: Sequence[Tensor], row: Tensor, scale: float = 1.0) -> None:
    for tensor, part in zip(tensors, row.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(_scaled(part.view(tensor.shape), scale))


def all_reduce(
    reduce_type: str, inputs: Any, scale: float = 1.0, groups: Groups = None, pin_layout: bool = True
) -> Any:
    """Reduces, and then scales. One tensor gives a new one; a list is changed in place."""
    if _is_manual(inputs):
        return inputs.among(
            groups, lambda each: [_scaled(_reduce_stacked(reduce_type, each), scale)] * len(each)
        )
    members = members_of(groups)
    if isinstance(inputs, Tensor):
        return _scaled(_reduce(reduce_type, inputs, members), scale)
    if len(members) > 1 or scale != 1:
        with torch.no_grad():
            for alike, row in _in_buckets(inputs):
                _write_back(alike, _reduce(reduce_type, row, members), scale)
    return inputs


def collective_broadcast(
    tensors: Sequence[Tensor], root_ordinal: int = 0, groups: Groups = None, pin_layout: bool = True
) -> None:
    """Gives the tensors, in place, the values that they have on the root."""
    members = members_of(groups)
    if root_ordinal not in members:
        raise ValueError(f"the root {root_ordinal} is not among the replicas {members}")
    with torch.no_grad():
        for alike, row in _in_buckets(tensors if len(members) > 1 else ()):
            with _on_cpu(row) as flat:
                _backend(*members).broadcast(_bytes(flat), members.index(root_ordinal)).wait()
            _write_back(alike, row)


def _each(function: Any, values: Tensors, outputs: Tensors | None) -> Any:
    """Applies a collective to a tensor or to each of a list, and stores the results in `outputs` if given."""
    if isinstance(values, Tensor):
        if outputs is None:
            return function(values)
        if not isinstance(outputs, Tensor):
            raise TypeError(f"`output` must be a tensor, as the input is, not a {type(outputs).__name__}")
        return outputs.copy_(function(values))
    if outputs is not None and (isinstance(outputs, Tensor) or len(outputs) != len(values)):
        raise ValueError(f"`output` must be a list of {len(values)} tensors, as the input is")
    results = [function(value) for value in values]  # all first, as an output may overlap a later value
    return (
        [output.copy_(result) for output, result in zip(outputs, results, strict=True)]
        if outputs
        else results
    )


def _joined(stacked: Tensor, dim: int) -> Tensor:
    return torch.cat(stacked.unbind(), dim) if stacked.dim() > 1 else stacked


def _stacked(value: Tensor, dim: int, count: int, members: list[int]) -> Tensor:
    if count != len(members):
        raise ValueError(f"cannot split into {count} parts for the {len(members)} replicas {members}")
    if value.shape[dim] % count:
        raise ValueError(f"dimension {dim} of the shape {tuple(value.shape)} is no multiple of {count}")
    return torch.stack(value.tensor_split(count, dim))


def all_gather(
    value: Any,
    dim: int = 0,
    groups: Groups = None,
    output: Tensors | None = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    """The replicas' values, concatenated along `dim`."""
    if _is_manual(value):
        return _each(
            lambda _: value.among(groups, lambda each: [_joined(each, dim)] * len(each)), value, output
        )
    members = members_of(groups)
    return _each(lambda tensor: _joined(_all_gather(tensor, members), dim), value, output)


def reduce_scatter(
    reduce_type: str,
    input: Any,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Tensors | None = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    """This replica's part, along `scatter_dim`, of what `all_reduce` gives."""

    def parts(each: Tensor) -> Sequence[Tensor]:
        total = _scaled(_reduce_stacked(reduce_type, each), scale)
        return _stacked(total, scatter_dim, shard_count, [*range(len(each))]).unbind()

    if _is_manual(input):
        return _each(lambda _: input.among(groups, parts), input, output)
    members = members_of(groups)

    def scatter(tensor: Tensor) -> Tensor:
        parts = _reduce(reduce_type, _stacked(tensor, scatter_dim, shard_count, members), members)
        return _scaled(parts[members.index(runtime.global_ordinal())].clone(), scale)

    return _each(scatter, input, output)


def all_to_all(
    value: Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Tensor:
    """Sends the i-th part along one dimension to the i-th replica, and joins what arrives along the other."""
    members = members_of(groups)
    return _joined(
        _all_to_all(_stacked(value, split_dimension, split_count, members), members), concat_dimension
    )


def collective_permute(value: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    """Sends the value along each pair (source, target). A replica that is no target gets zeros."""
    sources, targets = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    for ends in (sources, targets):
        if len(set(ends) & set(members_of(None))) != len(ends):
            raise ValueError(
                f"in {pairs}, each of the {runtime.world_size()} replicas may send and receive once"
            )
    result: Tensor = _permute(value, sources, targets)
    return result


def exchange(payload: bytes) -> list[bytes]:
    """Every replica's payload, in order."""
    everyone = members_of(None)
    if len(everyone) == 1:
        return [payload]
    sizes = _all_gather(torch.tensor(len(payload), device="cpu"), everyone).tolist()
    padded = torch.frombuffer(bytearray(payload.ljust(max(sizes) + 1)), dtype=torch.uint8)
    received = bytearray(len(everyone) * len(padded))
    torch.frombuffer(received, dtype=torch.uint8).copy_(_all_gather(padded, everyone).view(-1))
    return [bytes(received[i * len(padded) :][:size]) for i, size in enumerate(sizes)]
