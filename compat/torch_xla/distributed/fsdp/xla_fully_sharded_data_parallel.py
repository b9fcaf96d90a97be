"""The wrapper. Its names and padding are those in PyTorch/XLA's checkpoints, so that those load."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_xla._collectives import Groups
from torch_xla._slices import Slicer, clip_norm
from torch_xla.distributed.fsdp._shard import Member, Shard
from torch_xla.distributed.fsdp.wrap import Wrapper, recursive_wrap
from torch_xla.utils.utils import for_each_instance, for_each_instance_rewrite
from wick import _device

_FLAT = "_fsdp_wrapped_module.flat_param_0"
# They steer XLA's compiler, or repeat what `sharding_groups` says.
_HINTS = {
    "coalesce_all_gather_ops",
    "execute_sharding_on_init",
    "mark_step_on_finalization",
    "optimization_barrier_in_backward",
    "optimization_barrier_in_forward",
    "pin_layout_in_collective_ops",
    "reduce_scatter_bucket_size_mb",
    "sharding_rank",
    "sharding_world_size",
    "_use_xla_patched_linear",
}


class XlaFullyShardedDataParallel(Wrapper):
    """Keeps a slice of each parameter that no inner wrapper has, and gathers the whole for each pass.

    Make the optimizer afterwards, and call its `step` directly: gradients are already averaged.
    """

    def __init__(
        self,
        module: nn.Module,
        reshard_after_forward: bool = True,
        flatten_parameters: bool = False,
        *,
        disable_reshard_on_root: bool = True,
        compute_dtype: torch.dtype | None = None,
        buffer_dtype: torch.dtype | None = None,
        fp32_reduce_scatter: bool = False,
        sharding_groups: Groups = None,
        shard_param_on_dim_0: bool = False,
        auto_wrap_policy: Callable[..., bool] | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        param_init_fn: Callable[[nn.Module], None] | None = None,
        _shard_size_multiple: int = 128,
        **hints: Any,
    ) -> None:
        options = {**locals()}
        if unknown := sorted(hints.keys() - _HINTS):
            raise TypeError(f"XlaFullyShardedDataParallel has no argument {unknown[0]!r}")
        super().__init__(module)
        if auto_wrap_policy is not None:
            for name in ("self", "module", "auto_wrap_policy", "auto_wrapper_callable", "hints", "__class__"):
                del options[name]
            wrap = functools.partial(auto_wrapper_callable or XlaFullyShardedDataParallel, **options)
            recursive_wrap(module, auto_wrap_policy, wrap, XlaFullyShardedDataParallel)
        if any(parameter.is_meta for parameter in module.parameters()):
            if param_init_fn is None:
                raise ValueError("the module has parameters on `meta`, so FSDP needs a `param_init_fn`")
            param_init_fn(module)
        for _, inner in _wrappers_in(module):
            inner._keeps_whole = not inner.reshard_after_forward
        self.reshard_after_forward: bool = reshard_after_forward
        self._keeps_whole: bool = disable_reshard_on_root or not reshard_after_forward
        self._fsdp_wrapped_module = nn.ModuleDict({"_fpw_module": module})
        self.compute_dtype = compute_dtype or torch.float32
        by_rows = shard_param_on_dim_0 and not flatten_parameters
        self._slicer = Slicer(sharding_groups, 1 if by_rows else _shard_size_multiple)
        self.rank, self.world_size = self._slicer.rank, self._slicer.count

        taken = self._take_parameters()
        values = {member.name: ([member], value if by_rows else value.flatten()) for value, member in taken}
        if flatten_parameters and taken:
            if len({value.requires_grad for value, _ in taken}) > 1:
                raise ValueError("flatten_parameters=True needs all parameters to be trained, or none")
            values = {_FLAT: ([member for _, member in taken], torch.cat([v for _, v in values.values()]))}
        reduced = torch.float32 if fp32_reduce_scatter else self.compute_dtype
        self._shards = {
            name: Shard(members, value, self._slicer, self.compute_dtype, reduced)
            for name, (members, value) in values.items()
        }
        for name, shard in self._shards.items():
            self.register_parameter(_stored_name(name), shard.own)
        self._place_buffers(buffer_dtype or compute_dtype)

    def _own_modules(self) -> Iterator[tuple[str, nn.Module]]:
        inner = {part for _, wrapper in _wrappers_in(self.module) for part in wrapper.modules()}
        return ((path, part) for path, part in self.named_modules() if part not in inner)

    def _take_parameters(self) -> list[tuple[Tensor, Member]]:
        found: dict[Tensor, Member] = {}
        for path, module in self._own_modules():
            for name, value in module.named_parameters(recurse=False, remove_duplicate=False):
                if getattr(value, "_is_sharded", False):
                    raise ValueError(
                        f"{name!r} is tied to a parameter in another FSDP wrapper; put both in one"
                    )
                found.setdefault(value, Member(f"{path}.{name}", value.shape)).owners.append((module, name))
        for parameter, member in found.items():
            parameter._is_sharded = True  # type: ignore[attr-defined]
            for module, name in member.owners:
                delattr(module, name)
        return [*found.items()]

    def _place_buffers(self, dtype: torch.dtype | None) -> None:
        self._buffer_dtypes = {}
        for path, module in self._own_modules():
            for name, buffer in [*module.named_buffers(recurse=False)]:
                self._buffer_dtypes[f"{path}.{name}"] = buffer.dtype
                setattr(
                    module, name, buffer.to(_device.register(), dtype if buffer.is_floating_point() else None)
                )

    @property
    def module(self) -> nn.Module:
        return self._fsdp_wrapped_module["_fpw_module"]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.compute_dtype != torch.float32:
            args, kwargs = _cast((args, kwargs), self.compute_dtype)
        for shard in self._shards.values():
            shard.before_forward()
        output = self.module(*args, **kwargs)
        tracked: list[Tensor] = []
        for_each_instance(
            output, lambda item: isinstance(item, Tensor) and item.requires_grad, tracked.append
        )
        for shard in self._shards.values():
            for tensor in tracked:
                tensor.register_hook(shard.before_backward)
            if not (tracked and self._keeps_whole):
                shard.free()
        return output

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0, groups: Groups = None) -> Tensor:
        """Use this in place of PyTorch's function, which sees only this replica's slices."""
        gradients = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
        return clip_norm(gradients, max_norm, float(norm_type), groups or self._slicer.groups)

    def get_shard_metadata(self) -> dict[str, Any]:
        """Save it beside `state_dict()`, for `consolidate_sharded_model_checkpoints`."""
        shards: dict[str, Any] = {}
        flattened = {}
        buffers: dict[str, Any] = {}
        for path, wrapper in _wrappers_in(self):
            prefix = f"{path}." if path else ""
            buffers |= {
                prefix + name: {"_orig_dtype": dtype} for name, dtype in wrapper._buffer_dtypes.items()
            }
            for name, shard in wrapper._shards.items():
                shapes = [member.shape for member in shard.members]
                counts = [shape.numel() for shape in shapes]
                size = torch.Size([sum(counts)]) if name == _FLAT else shapes[0]
                shards.setdefault(path, {})[_stored_name(name)] = {"_orig_size": size, "_orig_name": name}
                if name == _FLAT:
                    flattened[prefix + name] = (
                        [member.name.partition(".")[2] for member in shard.members],
                        shapes,
                        counts,
                    )
        place = {"world_size": self.world_size, "rank": self.rank}
        return {"shard_info": shards, "flatten_info": flattened, "buffer_info": buffers, **place}


def _stored_name(name: str) -> str:
    return f"_fsdp_shard.{name}".replace(".", "_FSDP_SHARD_SEPARATOR_")


def _wrappers_in(module: nn.Module) -> list[tuple[str, XlaFullyShardedDataParallel]]:
    return [
        (path, part) for path, part in module.named_modules() if isinstance(part, XlaFullyShardedDataParallel)
    ]


def _cast(data: Any, dtype: torch.dtype) -> Any:
    return for_each_instance_rewrite(
        data, lambda item: isinstance(item, Tensor) and item.is_floating_point(), lambda item: item.to(dtype)
    )
