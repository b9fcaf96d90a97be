"""Lightning's Trainer and Fabric, under both of their packages' names.

An accelerator can be registered, but the connectors give any that they don't know the CPU as its device and
CUDA as its autocast. The classes are made for each package, since their bases are that package's.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

import wick
from wick._device import identity, module
from wick._patches import Patch


class _Accelerator:
    def setup_device(self, device: torch.device) -> None:
        if not identity.is_device(device):
            raise ValueError(f"the accelerator 'wick' needs a strategy on {wick.device()}, not on {device}")

    def teardown(self) -> None:
        wick.sync()

    def get_device_stats(self, device: object) -> dict[str, Any]:
        return dict(wick.metrics.counters())

    @staticmethod
    def parse_devices(devices: object) -> int:
        if devices not in (1, "1", [0], -1):
            raise ValueError(
                f"Wick has one device, which uses all the cores, so `devices` cannot be {devices!r}"
            )
        return 1

    @staticmethod
    def get_parallel_devices(devices: object) -> list[torch.device]:
        return [wick.device()]

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "wick"


class _Generators:
    """A callback that puts the generators in checkpoints. Lightning leaves them out, so a resumed run would
    drop and shuffle otherwise than an uninterrupted one."""

    state_key = "wick.generators"

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {
            "cpu": torch.get_rng_state(),
            **({"wick": module.get_rng_state()} if identity.current() else {}),
        }

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        torch.set_rng_state(state["cpu"].cpu())
        if "wick" in state and identity.current():
            module.set_rng_state(state["wick"])


@functools.cache
def _subclass(ours: type, theirs: type) -> type:
    """Its objects can be pickled, as a Trainer that spawns processes needs."""
    reduce = {"__reduce__": lambda self: (_new, (ours, theirs))}
    return type(f"Wick{ours.__name__.lstrip('_')}", (ours, theirs), {"__module__": __name__, **reduce})


def _new(ours: type, theirs: type) -> object:
    return _subclass(ours, theirs)()


def _extend_connector(connector_name: str, registry_name: str, names: ModuleType) -> None:
    def on_device(choose_strategy: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def choose(connector: Any) -> Any:
            strategy = choose_strategy(connector)
            if (
                isinstance(connector.accelerator, _Accelerator)
                and type(strategy) is names.SingleDeviceStrategy
            ):
                return names.SingleDeviceStrategy(device=wick.device())
            return strategy

        return choose

    def with_autocast(choose_precision: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def choose(connector: Any) -> Any:
            precision = choose_precision(connector)
            if (
                isinstance(connector.accelerator, _Accelerator)
                and getattr(precision, "device", None) == "cuda"
            ):
                return names.MixedPrecision(precision.precision, wick.device().type)
            return precision

        return choose

    accelerator = _subclass(_Accelerator, names.Accelerator)
    Patch.LIGHTNING.call(getattr(names, registry_name).register, "wick", accelerator, description="Wick")
    Patch.LIGHTNING.wrap(getattr(names, connector_name), "_choose_strategy", on_device)
    Patch.LIGHTNING.wrap(getattr(names, connector_name), "_check_and_init_precision", with_autocast)


def _add_callback(names: ModuleType) -> None:
    callback = _subclass(_Generators, names.Callback)
    Patch.LIGHTNING.wrap(
        names, "_load_external_callbacks", lambda load: lambda group: [*load(group), callback()]
    )


def install() -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        extend = functools.partial(_extend_connector, "_AcceleratorConnector", "AcceleratorRegistry")
        Patch.LIGHTNING.on_import(f"{package}.trainer.connectors.accelerator_connector", extend)
        Patch.LIGHTNING.on_import(f"{package}.trainer.connectors.callback_connector", _add_callback)
    for package in ("lightning.fabric", "lightning_fabric"):
        extend = functools.partial(_extend_connector, "_Connector", "ACCELERATOR_REGISTRY")
        Patch.LIGHTNING.on_import(f"{package}.connector", extend)
