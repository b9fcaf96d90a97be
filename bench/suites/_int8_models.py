"""The `int8` suite's pretrained models and their real inputs, and how each runner quantizes one."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import torch
from torch import Tensor, nn

from bench import exported, language
from bench.suites import accuracy

# What a model is judged on. Some dozens of crops could not rank two runners by their top classes.
CROPS_OF_A_PHOTO, PASSAGES = 80, 128
# It is calibrated on every fourth of the `accuracy` suite's inputs, which show the same photos and text.
CALIBRATION_STEP = 4
# Without a dot product of bytes, ONNX Runtime's sums saturate unless its weights have 7 bits.
SATURATES = os.environ.get("WICK_ISA") == "avx2" or {"avx512_vnni", "avx_vnni", "asimd"}.isdisjoint(
    Path("/proc/cpuinfo").read_text().split()
)


@dataclass(frozen=True)
class Model:
    name: str
    kind: Literal["encoder", "decoder", "classifier"]
    is_transformer: bool = True
    batch: int = 1
    length: int = 128

    def build(self) -> nn.Module:
        if self.kind != "classifier":
            model = language.pretrained(self.name, generates=self.kind == "decoder")
            return language.WholeSequence(model).eval()
        import timm

        classifier: nn.Module = timm.create_model(self.name, pretrained=True)
        return classifier.eval()

    def samples(self) -> list[Tensor]:
        if self.kind == "classifier":
            return [crop[None].clone() for crop in torch.cat(accuracy.crops())[::CALIBRATION_STEP]]
        return self._passages(accuracy.PASSAGES)[::CALIBRATION_STEP]

    def inputs(self) -> list[Tensor]:
        if self.kind != "classifier":
            return self._passages(PASSAGES)
        path = exported.kept(
            f"int8-crops-{CROPS_OF_A_PHOTO}.pt",
            lambda path: torch.save(torch.cat(accuracy.crops(CROPS_OF_A_PHOTO, seed=1)), path),
        )
        return [*torch.load(path, mmap=True).split(1)]

    def _passages(self, count: int) -> list[Tensor]:
        passages = accuracy.passages(self.name, self.batch * self.length, count)
        return [ids.view(self.batch, self.length) for ids in passages]


MODELS = {
    "MiniLM-L6": Model(language.MINILM, "encoder", batch=8, length=32),
    "BERT-base": Model(language.BERT, "encoder"),
    "DistilGPT-2": Model("distilbert/distilgpt2", "decoder"),
    "ViT-S": Model("vit_small_patch16_224.augreg_in21k_ft_in1k", "classifier"),
    "ResNet-18": Model("resnet18.a1_in1k", "classifier", False),
    "ResNet-50": Model("resnet50.a1_in1k", "classifier", False),
    "MobileNetV2": Model("mobilenetv2_100.ra_in1k", "classifier", False),
    "MobileNetV3": Model("mobilenetv3_large_100.ra_in1k", "classifier", False),
    "EfficientNet-B0": Model("efficientnet_b0.ra_in1k", "classifier", False),
}


def for_onnx_runtime(model: Model, samples: list[Tensor], path: Path) -> None:
    """As its manual advises: dynamic for transformers, and static for convolutions."""
    from onnxruntime import quantization

    program = torch.onnx.export(model.build(), (samples[0],), verbose=False)
    assert program is not None
    with tempfile.TemporaryDirectory() as folder:
        plain, prepared = Path(folder, "plain.onnx"), Path(folder, "prepared.onnx")
        program.save(plain, external_data=False)
        quantization.quant_pre_process(plain, prepared, skip_symbolic_shape=True)
        if model.is_transformer:
            quantization.quantize_dynamic(
                prepared, path, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=SATURATES
            )
            return
        feeds = ({program.model.graph.inputs[0].name: x.numpy()} for x in samples)
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        quantization.quantize_static(
            prepared,
            path,
            reader,
            per_channel=True,
            reduce_range=SATURATES,
            activation_type=quantization.QuantType.QUInt8,
        )


def for_openvino(model: Model, samples: list[Tensor], path: Path) -> None:
    import nncf
    import openvino

    quantized = nncf.quantize(
        exported.openvino_model(model.build(), (samples[0],)),
        nncf.Dataset([x.numpy() for x in samples]),
        subset_size=len(samples),
        model_type=nncf.ModelType.TRANSFORMER if model.is_transformer else None,
    )
    openvino.save_model(quantized, path, compress_to_fp16=False)


def for_wick(model: Model, samples: list[Tensor], path: Path, calibrates: bool = False) -> None:
    """Unless it `calibrates`, one sample gives the shape."""
    import wick

    given = samples if calibrates else None
    wick.export(model.build(), (samples[0],), path, options={"precision": "int8"}, samples=given)


@dataclass(frozen=True)
class Quantizer:
    suffix: str
    write: Callable[[Model, list[Tensor], Path], None]
    load: Callable[[Path], exported.Call]


QUANTIZERS = {
    "onnxruntime": Quantizer("-7.onnx" if SATURATES else ".onnx", for_onnx_runtime, exported.load_onnx),
    "openvino": Quantizer(".xml", for_openvino, exported.load_openvino),
    "wick": Quantizer(".wick", for_wick, exported.load_wick),
    "wick-samples": Quantizer("-samples.wick", partial(for_wick, calibrates=True), exported.load_wick),
}
PEERS = ("onnxruntime", "openvino")
