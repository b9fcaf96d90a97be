"""What stands in for the C++ functions that `torch._lazy` calls."""

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from wick import _device
from wick import _torch_private as private
from wick._device import capture, instrumentation
from wick.lazy import _bounded

_forced_op = ""
# For each eager tensor that stands for a graph's constant input, by id: its version, and the device's tensor.
_originals: dict[int, tuple[int, torch.Tensor]] = {}


@functools.cache
def install() -> None:
    instrumentation.start("lazy")
    instrumentation.set_counts_reuse(os.environ.get("LTC_REUSE_IR", "0") != "0")
    _bounded.set_enabled("LTC_ENABLE_SYMBOLIC_SHAPES" in os.environ)
    _force_fallback(os.environ.get("LTC_FORCE_FALLBACK", ""))
    functions: dict[str, Callable[..., Any]] = {
        "_init": lambda: None,
        "_get_default_device_type": lambda: "CPU",
        "_mark_step": _mark_step,
        "_wait_device_ops": lambda devices=(): None,  # a barrier has always waited for its programs
        "_sync_multi": _sync_multi,
        "_reset_metrics": _reset_metrics,
        "_counter_names": lambda: list(instrumentation.counters()),
        "_counter_value": lambda name: instrumentation.counters().get(name),
        "_metrics_report": instrumentation.report,
        "_get_force_fallback": lambda: _forced_op,
        "_set_force_fallback": _force_fallback,
        "_set_reuse_ir": instrumentation.set_counts_reuse,
        "_clear_ir_cache": instrumentation.forget_lowerings,
        "_dump_ir_cache": _dump_ir_cache,
        "_get_symbolic_shape_mode": _bounded.is_enabled,
        "_set_symbolic_shape_mode": _bounded.set_enabled,
        "_get_tensor_id": capture.tensor_id,
        "_get_tensors_text": lambda tensors: capture.Capture(tensors).text(),
        "_get_tensors_dot": lambda tensors: capture.Capture(tensors).dot(),
        "_get_tensors_backend": lambda tensors: capture.Capture(tensors).graph.text(),
        "_get_graph_hash": lambda tensors: capture.Capture(tensors).keep(),
        "_get_tensors_ts_device_data_node": _graph_inputs,
        "_run_cached_graph": _run_cached_graph,
        "_get_latest_computation_graph": _refuse_torchscript,
    }
    private.replace_lazy_bindings(functions, _on_cpu_examples)


def _mark_step(device: str = "", devices: Sequence[str] = (), wait: bool = True) -> None:
    instrumentation.count("MarkStep")
    if path := os.environ.get("LTC_SAVE_TENSORS_FILE"):
        capture.append_pending(path)
    _device.sync()


def _sync_multi(
    tensors: Sequence[torch.Tensor], devices: Sequence[str], wait: bool = True, sync_ltc_data: bool = True
) -> None:
    _device.materialize(tensors)


def _reset_metrics() -> None:
    instrumentation.clear_counters()
    instrumentation.clear_metrics()


def _force_fallback(op: str) -> None:
    """`op`, such as "aten::sub", runs through PyTorch in all its forms; "" ends that."""
    global _forced_op
    _forced_op = op
    for name, kernel in instrumentation.KERNELS.items():
        kernel.force_fallback(instrumentation.family(f"aten::{name}") == instrumentation.family(op))


def _dump_ir_cache(filename: str) -> None:
    """Wick remembers each call apart from its neighbours, so the graph has no edges."""
    nodes = [
        f'  "aten::{name}" [label="aten::{name} x{count}"]\n'
        for name, count in instrumentation.lowerings().items()
    ]
    Path(filename).write_text(f"digraph G {{\n{''.join(nodes)}}}\n")


def _graph_inputs(tensors: Sequence[torch.Tensor]) -> tuple[list[int], list[torch.Tensor]]:
    sources = capture.Capture(tensors).sources
    return [source.holder for source in sources], [_eager_copy(source.tensor) for source in sources]


def _eager_copy(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):
        copy = tensor.cpu()
    _originals[id(copy)] = private.version_of(copy), tensor
    weakref.finalize(copy, _originals.pop, id(copy), None)
    return copy


def _on_device(tensor: torch.Tensor) -> torch.Tensor:
    """A constant that comes back unchanged costs no copy, and a weight stays packed."""
    if (known := _originals.get(id(tensor))) and known[0] == private.version_of(tensor):
        return known[1]
    return tensor.detach().to("lazy")


def _run_cached_graph(hash_str: str, graph_inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The results are eager tensors, unless an input is lazy. An unchanged input comes back as itself."""
    replay = capture.replay(hash_str)
    results = replay([_on_device(tensor) for tensor in graph_inputs])
    device = "lazy" if any(_device.is_device(tensor.device) for tensor in graph_inputs) else "cpu"
    return [
        result.to(device) if source is None else graph_inputs[source]
        for result, source in zip(results, replay.unchanged, strict=True)
    ]


def _refuse_torchscript() -> NoReturn:
    raise RuntimeError(
        'Wick makes no TorchScript; torch._lazy.debug.dump_ir(tensors, "backend") shows its graph'
    )


def _on_cpu_examples(extract: Callable[..., Any]) -> Callable[..., Any]:
    """Lazy examples could be pending or share a value, and would then not be inputs of the captured graph."""

    @functools.wraps(extract)
    def extract_compiled_graph(model: torch.fx.GraphModule, example_inputs: Sequence[torch.Tensor]) -> Any:
        return extract(model, [example.cpu() for example in example_inputs])

    return extract_compiled_graph
