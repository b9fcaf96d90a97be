"""The names of PyTorch/XLA's extension module that programs and libraries call directly."""

from collections.abc import Sequence

import torch

from torch_xla import _devices, _moving, _random, runtime
from torch_xla.debug import metrics
from torch_xla.distributed import spmd
from torch_xla.distributed.spmd import _placement, xla_sharded_tensor
from torch_xla.distributed.spmd.mesh import OpSharding
from wick import _device
from wick._device import capture, instrumentation

_get_executed_fallback_ops = metrics.executed_fallback_ops
_get_use_eager_mode = instrumentation.is_eager
_get_xla_sharding_spec = _placement.spec_text
_get_xla_sharding_type = xla_sharded_tensor.type_of
_set_use_eager_mode = instrumentation.set_eager
_xla_clear_sharding = spmd.clear_sharding
_xla_counter_names = metrics.counter_names
_xla_counter_value = metrics.counter_value
_xla_get_devices = _xla_real_devices = _devices.real_devices
_xla_get_rng_seed = _random.get_rng_state
_xla_get_tensor_id = capture.tensor_id
_xla_increment_counter = instrumentation.count
_xla_metric_data = metrics.metric_data
_xla_metric_names = metrics.metric_names
_xla_metrics_report = metrics.metrics_report
_xla_num_devices = _devices.device_count
_xla_set_rng_seed = _random.manual_seed


def _init_computation_client() -> None:
    """Importing `torch_xla` has done that."""


def _xla_runtime_is_initialized() -> bool:
    return True


def _xla_get_default_device() -> str:
    return str(_devices.device())


def _xla_sync_multi(
    tensors: Sequence[torch.Tensor],
    devices: Sequence[str] = (),
    wait: bool = True,
    sync_xla_data: bool = True,
) -> None:
    _device.materialize(tensors)


def _xla_get_cpu_tensors(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return list(_moving.to_cpu(tensors))


def _check_tensor_need_materialization(tensors: Sequence[torch.Tensor]) -> list[bool]:
    return [capture.is_pending(tensor) for tensor in tensors]


def _is_placeholder(tensor: torch.Tensor) -> bool:
    """Whether the tensor has lost its memory to a program. On Wick none does while anything refers to it."""
    capture.tensor_id(tensor)  # refuses another device's
    return False


_is_placecholder = _is_placeholder


def _get_xla_tensor_debug_info(tensor: torch.Tensor) -> str:
    if not _moving.is_xla_tensor(tensor):
        return "Not a XLATensor\n"
    shape = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    is_pending = capture.is_pending(tensor)
    lines = [
        f"TensorID: {capture.tensor_id(tensor)}",
        f"Device: {_devices.real_devices()[tensor.device.index]}",
        f"XLA Shape: {shape}",
        f"ShardingSpec: {_get_xla_sharding_spec(tensor) or None}",
        f"IR: {'pending' if is_pending else None}",
        "XLAData: None" if is_pending else f"XLAData: \n{_describe_data(tensor, shape)}",
    ]
    return "XLATensor {\n" + "".join(f"{line}\n" for line in lines) + "}\n"


def _describe_data(tensor: torch.Tensor, shape: str) -> str:
    sharding = _placement.known_sharding(tensor)
    if sharding is None:
        return f"  Data Shape: {shape}"
    facts = "Data Device: SPMD:0", f"Data Shape: {shape}", f"OpSharding: {sharding}"
    return "\n  ".join(
        ["XLAShardedData:", *facts, f"NumShards: {runtime.addressable_runtime_device_count()}"]
    )


def _global_tensor_from_cpu_shards(
    shards: Sequence[torch.Tensor], sharding: OpSharding, global_shape: Sequence[int] | None = None
) -> torch.Tensor:
    return _placement.from_shards(shards, sharding.mesh, sharding.partition_spec, global_shape)


def _xla_mark_sharding(tensor: torch.Tensor, sharding: OpSharding) -> None:
    spmd.mark_sharding(tensor, sharding.mesh, sharding.partition_spec)


def _xla_get_auto_sharding() -> bool:
    return False


def _get_xla_tensors_text(tensors: Sequence[torch.Tensor]) -> str:
    return capture.Capture(tensors).text()


def _get_xla_tensors_dot(tensors: Sequence[torch.Tensor]) -> str:
    return capture.Capture(tensors).dot()


def _get_tensors_xla_device_data_node(
    tensors: Sequence[torch.Tensor],
) -> tuple[list[int], list[torch.Tensor]]:
    """The ids and values of the inputs of the tensors' pending work, as `_run_cached_graph` takes them."""
    sources = capture.Capture(tensors).sources
    return [source.holder for source in sources], [source.tensor.to(tensors[0].device) for source in sources]


def _get_graph_hash(tensors: Sequence[torch.Tensor]) -> bytes:
    return capture.Capture(tensors).keep().encode()


def _run_cached_graph(graph_hash: bytes, graph_inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    results = capture.replay(graph_hash.decode())([tensor.to(_devices.device()) for tensor in graph_inputs])
    index = next((tensor.device.index for tensor in graph_inputs if not tensor.is_cpu), 0)
    return [result.to(_devices.device(index)) for result in results]
