"""The runners that take a model out of PyTorch. Each exports it at its first call, which is when compilers
trace theirs, into the folder for temporary files: that is kept between runs only where caches are warm."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Call = Callable[..., Tensor]


def _file(model: nn.Module, inputs: tuple[Tensor, ...], suffix: str, export: Callable[[Path], None]) -> Path:
    """The exported model, named after its weights and the inputs' shapes."""
    name = "-".join(
        [
            f"{sum(float(weight.detach().double().sum()) for weight in model.parameters()):.6e}",
            *("x".join(map(str, x.shape)) for x in inputs),
        ]
    )
    return kept(f"model{name}{suffix}", export)


def kept(name: str, write: Callable[[Path], object], is_stale: bool = False) -> Path:
    """A file or folder in the runner's cache, which is written unless an earlier run has finished it."""
    path = Path(tempfile.gettempdir(), name)
    done = path.with_name(f"{path.name}.done")
    if is_stale or not done.exists():
        write(path)
        done.touch()
    return path


def onnx_file(model: nn.Module, inputs: tuple[Tensor, ...]) -> Path:
    def export(path: Path) -> None:
        program = torch.onnx.export(model, inputs, verbose=False)
        assert program is not None
        program.save(path, external_data=False)

    return _file(model, inputs, ".onnx", export)


def wick_file(model: nn.Module, inputs: tuple[Tensor, ...]) -> Path:
    import wick

    return _file(model, inputs, ".wick", lambda path: wick.export(model, inputs, path))


def wick_loaded(model: nn.Module, inputs: tuple[Tensor, ...]) -> Call:
    return load_wick(wick_file(model, inputs))


def load_wick(path: Path) -> Call:
    import wick

    loaded = wick.load(path, threads=torch.get_num_threads())
    return lambda *given: torch.from_numpy(loaded(*[x.numpy() for x in given]))


def onnx_runtime(model: nn.Module, inputs: tuple[Tensor, ...]) -> Call:
    return load_onnx(onnx_file(model, inputs))


def load_onnx(path: Path) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    return lambda *given: torch.from_numpy(
        session.run(None, {name: x.numpy() for name, x in zip(names, given, strict=True)})[0]
    )


def openvino_model(model: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
    import openvino

    converted = openvino.convert_model(torch.export.export(model, inputs))
    converted.reshape({index: list(x.shape) for index, x in enumerate(inputs)})
    return converted


def openvino(model: nn.Module, inputs: tuple[Tensor, ...], precision: str) -> Call:
    import openvino

    def export(path: Path) -> None:
        openvino.save_model(openvino_model(model, inputs), path, compress_to_fp16=False)

    return load_openvino(_file(model, inputs, ".xml", export), precision)


def load_openvino(path: Path, precision: str = "f32") -> Call:
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # A virtual machine's cores may pass for threads of one.
    }
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    request = compiled.create_infer_request()
    return lambda *given: torch.from_numpy(
        request.infer([x.numpy() for x in given], share_inputs=True, share_outputs=True)[0]
    )


class AtFirstCall:
    def __init__(self, load: Callable[[nn.Module, tuple[Tensor, ...]], Call], model: nn.Module) -> None:
        self.load = load
        self.model = model
        self.call: Call | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        self.call = self.call or self.load(self.model, inputs)
        return self.call(*inputs)
