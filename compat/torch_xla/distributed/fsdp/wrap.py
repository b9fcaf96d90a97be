"""What both kinds of FSDP wrapper share, and the policies that choose which submodules they wrap.

A policy takes a module, whether the question is to look inside it rather than to wrap it, and how many of its
weights' elements are not wrapped yet.
"""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn

ModuleTypes = Collection[type[nn.Module]]


class Wrapper(nn.Module):
    """Stands in for its `module`, whose attributes and items it passes on."""

    def __init__(self, module: nn.Module) -> None:
        if isinstance(module, Wrapper):
            raise RuntimeError(
                "the module is already wrapped with FSDP; wrap the inner modules first, each once"
            )
        if type(module).forward is nn.Module.forward and "forward" not in vars(module):
            raise RuntimeError(
                f"FSDP needs a module with a forward method, which {type(module).__name__} lacks"
            )
        super().__init__()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or not self._modules:
                raise
            return getattr(self.module, name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]


def always_wrap_policy(*_: object, **__: object) -> bool:
    return True


def lambda_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, lambda_fn: Callable[[nn.Module], bool]
) -> bool:
    return recurse or lambda_fn(module)


def transformer_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, transformer_layer_cls: ModuleTypes
) -> bool:
    return recurse or isinstance(module, tuple(transformer_layer_cls))


def size_based_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    min_num_params: int = 100_000_000,
    force_leaf_modules: ModuleTypes | None = None,
    exclude_wrap_modules: ModuleTypes | None = None,
) -> bool:
    if recurse:
        spared = [nn.MultiheadAttention] if force_leaf_modules is None else force_leaf_modules
    else:
        spared = [nn.ModuleList, nn.ModuleDict] if exclude_wrap_modules is None else exclude_wrap_modules
    return unwrapped_params >= min_num_params and not isinstance(module, tuple(spared))


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def recursive_wrap(
    module: nn.Module, policy: Callable[..., bool], wrap: Callable[[nn.Module], nn.Module], wrapper: type
) -> int:
    """Wraps the chosen modules below this one, the innermost first. Returns how many elements they hold."""
    if not policy(module, True, _size(module)):
        return 0
    total = 0
    for name, child in list(module.named_children()):
        wrapped = _size(child) if isinstance(child, wrapper) else recursive_wrap(child, policy, wrap, wrapper)
        if not isinstance(child, wrapper) and policy(child, False, _size(child) - wrapped):
            setattr(module, name, wrap(child))
            wrapped = _size(child)
        total += wrapped
    return total
