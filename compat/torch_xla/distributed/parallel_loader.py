"""Loaders that put each batch on the device, and end a step before they give the next.

No thread copies ahead: that would take a core from the programs, to hide what is one `memcpy`. Workers of the
wrapped `DataLoader` still prepare batches ahead.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch

from torch_xla import _analysis, _moving, _steps

_END = object()


class ParallelLoader:
    """Deals the loader's batches to the devices in turn; a last round that falls short is dropped."""

    def __init__(
        self,
        loader: Iterable[Any],
        devices: Sequence[torch.device | str],
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 8,
        host_to_device_transfer_threads: int = 1,
        input_sharding: Any = None,
    ) -> None:
        if batches_per_execution < 1:
            raise ValueError(f"batches_per_execution must be at least 1, not {batches_per_execution}")
        self._loader: Any = loader
        self._batches = iter(loader)
        self._dealt = {torch.device(device): deque[Any]() for device in devices}
        self._input_sharding = input_sharding
        self.batches_per_execution = batches_per_execution

    def per_device_loader(self, device: torch.device | str) -> "PerDeviceLoader":
        if torch.device(device) not in self._dealt:
            raise ValueError(
                f"{device} is not among this loader's devices, {', '.join(map(str, self._dealt))}"
            )
        return PerDeviceLoader(self, torch.device(device))

    def per_device_samples(self) -> int:
        return len(self._loader) // len(self._dealt)

    def _next_batch(self, device: torch.device) -> Any:
        if not self._dealt[device]:
            batches = [next(self._batches, _END) for _ in self._dealt]
            if any(batch is _END for batch in batches):
                return _END
            for waiting, batch in zip(self._dealt.values(), batches, strict=True):
                waiting.append(batch)
        return _moving.to_device(self._dealt[device].popleft(), device, self._input_sharding)

    def close(self) -> None:
        self._batches = iter(())
        for waiting in self._dealt.values():
            waiting.clear()


class PerDeviceLoader:
    def __init__(self, loader: ParallelLoader, device: torch.device) -> None:
        self._loader, self._device = loader, device
        self._given = 0

    def __len__(self) -> int:
        return self._loader.per_device_samples()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        ends_step = self._given % self._loader.batches_per_execution == 0
        if ends_step:
            _end_step()
        batch = self._loader._next_batch(self._device)
        if batch is _END:
            if not ends_step:
                _end_step()
            raise StopIteration
        self._given += 1
        return batch

    next = __next__


def _end_step() -> None:
    with _analysis.caused_by(_analysis.LOADER):
        _steps.sync()


class MpDeviceLoader:
    """The loader of one replica. The keyword arguments are `ParallelLoader`'s."""

    def __init__(self, loader: Iterable[Any], device: torch.device | str, **kwargs: Any) -> None:
        self._loader: Any = loader
        self._device = device
        self._parallel_loader_kwargs = kwargs

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> PerDeviceLoader:
        loader = ParallelLoader(self._loader, [self._device], **self._parallel_loader_kwargs)
        return loader.per_device_loader(self._device)
