"""What is measured. A workload builds the same model and inputs in every process, from one seed."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial

import torch
from torch import Tensor, nn

from bench import language, models

Built = tuple[nn.Module, tuple[Tensor, ...]]

CHAIN_LENGTH = 1 << 20
RECORDED_OPS = 100


class Kind(Enum):
    INFERENCE = "one forward pass"
    TRAINING = "forward, backward and SGD with momentum"
    SEQUENCE = "one forward pass over all tokens"
    TABLES = "one forward pass over a batch of users"
    RECURRENT = "one forward pass over all steps"
    DECODING = "one new token after 128, in a static cache of 256"
    KERNEL = "one call"
    RECORDING = "one op, without the barrier that runs it"


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    kind: Kind
    build: Callable[[], Built]
    runners: tuple[str, ...]
    # The least traffic that a call needs, for a workload that memory limits.
    bytes_moved: int = 0
    note: str = ""
    threads: int = 0  # 0 for the run's

    @property
    def is_model(self) -> bool:
        return self.kind not in (Kind.KERNEL, Kind.RECORDING)


def vision(name: str, batch: int) -> Built:
    import torchvision  # Not at the top: it takes seconds, and most workloads do without.

    model = torchvision.models.get_model(name).eval()
    if name.startswith("vit"):
        nn.init.normal_(model.heads.head.weight, std=0.02)  # It starts as zeros, which hide any error.
    return model, (torch.randn(batch, 3, 224, 224),)


def segmentation_training() -> Built:
    return Classifier(models.UNet()), (torch.randn(2, 3, 128, 128), torch.randint(2, (2, 128, 128)))


def recommender(batch: int) -> Built:
    model = models.Recommender().eval()
    return model, model.inputs(batch)


class Classifier(nn.Module):
    """A network with its loss, so that a compiler sees both."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.network(images), labels)


def vision_training(name: str, batch: int) -> Built:
    network, (images,) = vision(name, batch)
    for module in network.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0  # The runners draw different masks, so their results could not be compared.
    return Classifier(network).train(), (images, torch.randint(1000, (batch,)))


class CausalAttention(nn.Module):
    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def causal_attention(tokens: int) -> Built:
    return CausalAttention(), tuple(torch.randn(3, 1, 12, tokens, 64).unbind())


class Encoder(nn.Module):
    """With PyTorch's default dropout of 0.1, and a loss."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 4)

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return nn.functional.mse_loss(self.layers(x), target)


def gemm(size: int) -> Built:
    return nn.Linear(size, size, bias=False).eval(), (torch.randn(size, size),)


class Chain(nn.Module):
    """Fifty element-wise ops, none of which a compiler may drop."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        for _ in range(10):
            x = (x * y + 0.5).relu() * 0.75 - y
        return x


class GatedSoftmax(nn.Module):
    """Two costly functions, and then three reductions of each row."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        z = nn.functional.gelu(x * y + 0.5) * y.sigmoid()
        return (z - z.mean(-1, keepdim=True)).softmax(-1)


class RowCache(nn.Module):
    """Writes a few rows of a large buffer and reads them back, as a decoder does with its keys."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.cache = nn.Buffer(torch.zeros(rows, 256))

    def forward(self, index: Tensor, rows: Tensor) -> Tensor:
        return self.cache.index_copy_(0, index, rows).index_select(0, index)


def row_cache(rows: int) -> Built:
    return RowCache(rows), (torch.randperm(rows)[:16].clone(), torch.randn(16, 256))


class SmallOps(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        for _ in range(RECORDED_OPS // 2):
            x = x * y + y
        return x


class Views(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        for _ in range(RECORDED_OPS // 4):
            x = x.view(1, 4, 4).transpose(1, 2).select(0, 0).t()
        return x


READERS = (
    "eager",
    "inductor",
    "inductor-frozen",
    "onnxruntime",
    "openvino",
    "wick",
    "wick-frozen",
    "wick-loaded",
    "wick-device",
)
BF16_READERS = (*READERS, "openvino-bf16", "wick-bf16")
TRAINERS = ("eager", "inductor", "wick", "wick-device", "wick-replay")
DECODERS = (
    *("eager", "inductor", "inductor-frozen", "llama.cpp", "wick", "wick-frozen", "wick-device"),
    *("wick-loaded", "llama.cpp-int8", "wick-int8", "llama.cpp-int4", "wick-int4"),
)
MULTIPLIERS = ("eager", "onnxruntime", "wick", "wick-frozen")
DEVICES = ("eager", "lazy", "wick-device")

MODELS = {
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "mobilenet_v2": "MobileNetV2",
    "mobilenet_v3_small": "MobileNetV3-Small",
    "efficientnet_b0": "EfficientNet-B0",
    "resnext50_32x4d": "ResNeXt-50",
    "regnet_y_400mf": "RegNetY-400MF",
    "densenet121": "DenseNet-121",
    "convnext_tiny": "ConvNeXt-T",
    "vit_b_16": "ViT-B/16",
}


def image_workload(name: str, batch: int, runners: tuple[str, ...] = READERS, threads: int = 0) -> Workload:
    title = f"{MODELS[name]}, batch {batch}{', 1 thread' * threads}"
    return Workload(name, title, Kind.INFERENCE, partial(vision, name, batch), runners, threads=threads)


WORKLOADS = {
    workload.name: workload
    for workload in (
        image_workload("resnet18", 4, (*READERS, "lazy")),
        image_workload("resnet50", 1, BF16_READERS),
        image_workload("resnext50_32x4d", 1),
        image_workload("regnet_y_400mf", 1, threads=1),
        image_workload("densenet121", 1),
        image_workload("mobilenet_v2", 1),
        image_workload("mobilenet_v3_small", 32),
        image_workload("efficientnet_b0", 8),
        image_workload("convnext_tiny", 1, threads=1),
        image_workload("vit_b_16", 1),
        Workload(
            "unet",
            "U-Net, one image of 256×256",
            Kind.INFERENCE,
            lambda: (models.UNet().eval(), (torch.randn(1, 3, 256, 256),)),
            READERS,
        ),
        *(
            Workload(
                name,
                f"{title}, {batch}×{length} tokens{', 1 thread' * threads}",
                Kind.SEQUENCE,
                partial(language.whole_sequence, model, model == language.GPT2, batch, length),
                runners,
                threads=threads,
            )
            for name, title, model, batch, length, threads, runners in (
                ("bert", "BERT-base", language.BERT, 1, 128, 0, BF16_READERS),
                ("minilm", "MiniLM-L6", language.MINILM, 32, 32, 0, READERS),
                ("minilm-query", "MiniLM-L6", language.MINILM, 1, 16, 1, READERS),
                ("gpt2", "GPT-2", language.GPT2, 1, 128, 0, READERS),
            )
        ),
        Workload("dlrm", "DLRM, 26 bags of 20, batch 32", Kind.TABLES, partial(recommender, 32), READERS),
        Workload(
            "lstm",
            "LSTM, 2 layers of 512, 8×32 words",
            Kind.RECURRENT,
            lambda: (models.Tagger().eval(), (torch.randint(models.Tagger.WORDS, (8, 32)),)),
            READERS,
        ),
        Workload(
            "tiny",
            "Four blocks of Linear(64), LayerNorm and Tanh, batch 1",
            Kind.INFERENCE,
            lambda: (models.tiny_network(), (torch.randn(1, 64),)),
            ("onnxruntime", "openvino", "wick-loaded"),
            note="The `calls` suite has it under `torch.compile`.",
        ),
        *(
            Workload(
                f"decode-{name}",
                f"Decoding with {title}",
                Kind.DECODING,
                partial(language.next_token, model),
                DECODERS,
                bytes_moved=4 * weights,
            )
            # GPT-2's count leaves out the table of positions, of which a step reads one row.
            for name, title, model, weights in (
                ("gpt2", "GPT-2", language.GPT2, 123_653_376),
                ("smollm", "SmolLM2-135M", language.SMOLLM, 134_515_008),
            )
        ),
        *(
            Workload(
                f"train-{name}",
                f"{MODELS[name]} training, batch 4",
                Kind.TRAINING,
                partial(vision_training, name, 4),
                TRAINERS,
            )
            for name in ("resnet18", "mobilenet_v2")
        ),
        Workload(
            "train-unet",
            "U-Net training, 2 images of 128×128",
            Kind.TRAINING,
            segmentation_training,
            TRAINERS,
        ),
        Workload(
            "train-encoder",
            "nn.TransformerEncoder training, 4 layers of width 256, 8×128 tokens",
            Kind.TRAINING,
            lambda: (Encoder(), (torch.randn(8, 128, 256), torch.randn(8, 128, 256))),
            (*TRAINERS, "wick-fused-random"),
            note="`wick` draws its dropout from eager's generator; `wick-fused-random` and `wick-device` "
            "from the fused one. Results are compared on one more step, without dropout.",
        ),
        Workload(
            "train-lora",
            "LoRA on SmolLM2-135M, 2×128 tokens",
            Kind.TRAINING,
            partial(language.lora_training, language.SMOLLM),
            TRAINERS,
        ),
        Workload(
            "train-checkpointed",
            "A Llama of 8 layers of width 256, with checkpoints, 4×256 tokens",
            Kind.TRAINING,
            language.checkpointed_training,
            TRAINERS,
        ),
        *(
            Workload(
                f"attention-{tokens}",
                f"Causal attention, 12 heads of 64, {tokens:,} tokens",
                Kind.KERNEL,
                partial(causal_attention, tokens),
                ("eager", "wick", "wick-device"),
            )
            for tokens in (2048, 4096)
        ),
        *(
            Workload(
                f"gemm-{size}", f"GEMM, M = N = K = {size}", Kind.KERNEL, partial(gemm, size), MULTIPLIERS
            )
            for size in (1024, 2048)
        ),
        Workload(
            "chain",
            "50 element-wise ops on 1M floats",
            Kind.KERNEL,
            lambda: (Chain(), (torch.randn(CHAIN_LENGTH), torch.rand(CHAIN_LENGTH))),
            ("eager", "inductor", "lazy", "wick", "wick-device"),
            bytes_moved=3 * 4 * CHAIN_LENGTH,
        ),
        Workload(
            "gated-softmax",
            "GELU, sigmoid and a centred softmax, 2048×1024",
            Kind.KERNEL,
            lambda: (GatedSoftmax(), (torch.randn(2048, 1024), torch.randn(2048, 1024))),
            ("eager", "inductor", "wick", "wick-device"),
            bytes_moved=3 * 4 * 2048 * 1024,
        ),
        *(
            Workload(
                f"index-copy-{rows}",
                f"index_copy_ of 16 rows into {rows:,}",
                Kind.KERNEL,
                partial(row_cache, rows),
                DEVICES,
            )
            for rows in (512, 51200)
        ),
        Workload(
            "record-op",
            "Recording an op",
            Kind.RECORDING,
            lambda: (SmallOps(), (torch.randn(4, 4), torch.rand(4, 4))),
            DEVICES,
        ),
        Workload(
            "record-view",
            "Recording a view",
            Kind.RECORDING,
            lambda: (Views(), (torch.randn(4, 4),)),
            DEVICES,
        ),
    )
}
