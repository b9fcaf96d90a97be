"""Where the device's random numbers meet PyTorch's CPU generators."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from wick import _native
from wick._torch_private import hide_from_dynamo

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


hide_from_dynamo(draw_seed, callees_too=True)
