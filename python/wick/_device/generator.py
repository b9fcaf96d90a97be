"""Where the device's random numbers meet PyTorch's CPU generators."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from wick import _native
from wick._device import identity, module
from wick._patches import Patch
from wick._torch_private import hide_from_dynamo, tree_leaves

_BLOCK = 4  # the counter-based generator's words in a block


def draw_seed(generator: torch.Generator) -> int:
    """The seed of one call that was given a CPU generator, which moves on."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def split_off() -> torch.Generator:
    """A CPU generator for one fallback. It follows from the device's state, which moves on."""
    digest = hashlib.blake2b(repr(_native.device_advance_generator(_BLOCK)).encode(), digest_size=8).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest))


@contextmanager
def as_default() -> Iterator[None]:
    """For a fallback that takes no generator: PyTorch's default one draws from the device's state."""
    saved = torch.default_generator.get_state()
    torch.default_generator.set_state(split_off().get_state())
    try:
        yield
    finally:
        torch.default_generator.set_state(saved)


class Generator(torch.Generator):
    """`torch.Generator(device)`: a CPU generator, which seeds each call, under the device's name."""

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return identity.current() or torch.device("cpu")

    def clone_state(self) -> torch.Generator:
        return Generator().set_state(self.get_state())

    def __reduce__(self) -> Any:
        return Generator, (), *super().__reduce__()[2:]


def allow_generators() -> None:
    """PyTorch asks C++ for a device's generator, which a device that is registered from Python cannot give.
    The class is closed to changes, but its metaclass is not."""

    def construct(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls is torch.Generator:
            match *args, *kwargs.values():
                case [str() | torch.device() as device] if identity.exists(torch.device(device)):
                    return Generator()
        return type.__call__(cls, *args, **kwargs)

    hide_from_dynamo(construct, callees_too=True)
    Patch.GENERATOR.set(type(torch.Generator), "__call__", construct)


def replay_in_checkpoints(device_type: str) -> None:
    """Activation checkpointing restores a device's generator and autocast only if an argument is on it."""

    def extend(checkpoint: ModuleType) -> None:
        states_of = checkpoint.get_device_states

        def get_device_states(*args: Any) -> Any:
            devices, states = states_of(*args)
            if devices or checkpoint.DefaultDeviceType.get_device_type() != device_type or _has_meta(args):
                return devices, states
            return [0], [module.get_rng_state()]

        Patch.CHECKPOINT.call(checkpoint.DefaultDeviceType.set_device_type, device_type)
        Patch.CHECKPOINT.set(checkpoint, "get_device_states", get_device_states)

    Patch.CHECKPOINT.on_import("torch.utils.checkpoint", extend)


def _has_meta(args: object) -> bool:
    return any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in tree_leaves(args))


hide_from_dynamo(draw_seed, callees_too=True)
