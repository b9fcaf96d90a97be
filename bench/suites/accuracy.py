"""What reduced precision costs pretrained models, against eager in float32.

The text is Python's language reference, which every interpreter carries; the photos are scikit-image's.
"""

import math
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

from bench import language
from bench.entry import Options
from bench.machine import has_bfloat16
from bench.process import WorkerError
from bench.report import table
from bench.suites import Section
from bench.suites._workers import worker
from bench.targets import Judge

CHOICES: dict[str, dict[str, Any]] = {
    "bf16": {"precision": "bf16"},
    "int8": {"weights": "int8"},
    "int4": {"weights": "int4"},
}
DECODERS = {"GPT-2": language.GPT2, "SmolLM2-135M": language.SMOLLM}
PASSAGES, LENGTH = 16, 256
PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field", "retina")
CROPS = 8
MOST_INT8_PERPLEXITY = 1.02


def passages(name: str, length: int, count: int = PASSAGES) -> list[Tensor]:
    """Spread evenly over the text."""
    from transformers import AutoTokenizer

    text = " ".join(" ".join(topics[topic] for topic in sorted(topics)).split())
    ids = torch.tensor(AutoTokenizer.from_pretrained(name)(text).input_ids)
    return [part[None, :length].clone() for part in ids.chunk(count)]


def crops(count: int = CROPS, seed: int = 0) -> list[Tensor]:
    """So many of each photo."""
    import skimage.data
    from torchvision import transforms

    crop = transforms.Compose(
        [
            transforms.ToTensor(),
            transforms.RandomResizedCrop(224, scale=(0.3, 1)),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    torch.manual_seed(seed)
    photos = [getattr(skimage.data, name)() for name in PHOTOS]
    return [torch.stack([crop(photo) for _ in range(count)]) for photo in photos]


def on_device(model: nn.Module, options: dict[str, Any]) -> Callable[[Tensor], Tensor]:
    import wick

    wick.set_precision(model.to(wick.device()), **options)
    return lambda x: model(x.to(wick.device())).cpu()


def perplexity(call: Callable[[Tensor], Tensor], texts: list[Tensor]) -> float:
    losses = [nn.functional.cross_entropy(call(ids)[0, :-1], ids[0, 1:]) for ids in texts]
    return math.exp(torch.stack(losses).mean())


class Models:
    @torch.no_grad()
    def perplexities(self, name: str, choices: list[str]) -> dict[str, float]:
        model, texts = (
            language.WholeSequence(language.pretrained(name, generates=True)),
            passages(name, LENGTH),
        )

        return {"f32": perplexity(model, texts)} | {
            choice: perplexity(on_device(model, CHOICES[choice]), texts) for choice in choices
        }

    @torch.no_grad()
    def cosines(self, choices: list[str]) -> dict[str, float]:
        model = language.WholeSequence(language.pretrained(language.BERT, generates=False))
        ids = torch.cat(passages(language.BERT, 64))
        exact = model(ids)
        return {
            choice: float(torch.cosine_similarity(on_device(model, CHOICES[choice])(ids), exact, -1).mean())
            for choice in choices
        }

    @torch.no_grad()
    def bf16_agreement(self) -> float:
        import timm

        model, batches = timm.create_model("resnet50.a1_in1k", pretrained=True).eval(), crops()
        exact = torch.cat([model(batch) for batch in batches]).argmax(1)
        call = on_device(model, CHOICES["bf16"])
        return float((torch.cat([call(batch) for batch in batches]).argmax(1) == exact).float().mean())


def run(options: Options) -> Section:
    judge, rows = Judge("accuracy", []), []
    section = Section("The accuracy of reduced precision (`accuracy`)", verdicts=judge.verdicts)
    choices = [choice for choice in CHOICES if choice != "bf16" or has_bfloat16(options.avx2)]
    try:
        with worker(Models, "accuracy", options) as process:
            for title, name in DECODERS.items():
                found = process.ask("perplexities", name, choices)
                changes = [
                    f"{found[choice]:.2f} ({found[choice] / found['f32'] - 1:+.1%})" for choice in choices
                ]
                rows.append(
                    [title, f"Perplexity on {PASSAGES}×{LENGTH} tokens", f"{found['f32']:.2f}", *changes]
                )
                judge.at_most(
                    MOST_INT8_PERPLEXITY,
                    f"{title}: int8's perplexity over float32's",
                    found["int8"] / found["f32"],
                )
            cosines = [f"{cosine:.5f}" for cosine in process.ask("cosines", choices).values()]
            rows.append(["BERT-base", f"Mean cosine of {PASSAGES}×64 hidden states", "1", *cosines])
            if "bf16" in choices:
                agreement = f"{process.ask('bf16_agreement'):.1%}"
                rows.append(
                    ["ResNet-50", f"Same class, of {len(PHOTOS) * CROPS} crops", "100%", agreement, "", ""]
                )
    except WorkerError as error:
        section.failure = str(error)
    section.blocks += [
        "On the device. The text is Python's language reference, and the photos are scikit-image's.",
        table(["Model", "Measure", "Eager float32", *choices], rows),
    ]
    return section
