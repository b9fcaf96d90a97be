"""Classifies a photo with a pretrained ResNet-18, in eager PyTorch and with Wick, and compares them."""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from importlib import resources
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import Tensor, nn

import wick

MODEL = "resnet18.a1_in1k"
SAMPLE_PHOTO = "chelsea.png"
SAMPLE_CREDIT = "Chelsea the cat, by Stefan van der Walt (CC0), from scikit-image"
ROUNDS = 20
# Of the largest logit.
TOLERANCE = 1e-5

Classify = Callable[[Tensor], Tensor]


def load_model() -> nn.Module:
    try:
        model: nn.Module = timm.create_model(f"hf-hub:timm/{MODEL}", pretrained=True)
        print(f"Model: timm/{MODEL}, from the Hugging Face hub")
    except Exception as error:  # The hub's client has many ways to say that it has no connection.
        model = timm.create_model(MODEL, pretrained=False)
        print(
            f"Model: ResNet-18 with random weights, so the labels mean nothing. The download of timm/{MODEL}"
        )
        print(f"       failed with {type(error).__name__}.")
    return model.eval()


def load_photo(path: Path | None) -> Image.Image:
    sample = resources.files("skimage.data") / SAMPLE_PHOTO
    with (path or sample).open("rb") as file:
        photo = Image.open(file).convert("RGB")
    print(f"Photo: {path or SAMPLE_CREDIT}")
    return photo


def on_device(model: nn.Module) -> Classify:
    device = wick.device()
    moved = copy.deepcopy(model).to(device)
    return lambda images: moved(images.to(device)).cpu()


def seconds(classify: Classify, images: Tensor) -> float:
    start = time.perf_counter()
    classify(images)
    return time.perf_counter() - start


def print_labels(logits: Tensor) -> None:
    labels = timm.data.ImageNetInfo()
    probabilities, classes = logits[0].softmax(0).topk(5)
    print()
    for probability, index in zip(probabilities.tolist(), classes.tolist(), strict=True):
        print(f"  {probability:6.1%}  {labels.index_to_description(index)}")
    print()


@torch.no_grad()
def compare(model: nn.Module, images: Tensor) -> bool:
    """Prints Wick's labels and a row for each way to run the model. Returns whether all agree with eager."""
    ways: dict[str, Classify] = {
        "eager": model,
        "torch.compile": torch.compile(model, backend="wick"),
        "torch.compile, frozen": torch.compile(model, backend="wick", options={"freeze": True}),
        "wick.device()": on_device(model),
    }
    first_call, compile_time = {}, {}
    for name, classify in ways.items():
        wick.metrics.reset()
        first_call[name] = seconds(classify, images)
        compile_time[name] = wick.metrics.timers()["compile"]
    print_labels(ways["torch.compile"](images))

    rounds = [{name: seconds(classify, images) for name, classify in ways.items()} for _ in range(ROUNDS)]
    median = {name: statistics.median(times[name] for times in rounds) for name in ways}
    expected = model(images)
    difference = {name: (classify(images) - expected).abs().max().item() for name, classify in ways.items()}
    print(f"{'':21}  {'time':>9}  speed-up  difference  first call  Wick's compile")
    for name in ways:
        print(
            f"{name:21}  {median[name] * 1e3:6.1f} ms  {median['eager'] / median[name]:7.2f}×"
            f"  {difference[name]:10.1e}  {first_call[name]:8.2f} s  {compile_time[name]:12.2f} s"
        )
    print(f"\nMedians of {ROUNDS} calls on {torch.get_num_threads()} threads. The difference is the largest")
    print("between a logit and eager's. The first call of torch.compile includes PyTorch's own tracing.")
    return all(value <= TOLERANCE * expected.abs().max().item() for value in difference.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, help="default: a cat, from scikit-image")
    try:
        photo = load_photo(parser.parse_args().photo)
    except OSError as error:
        parser.error(str(error))
    model = load_model()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    if not compare(model, transform(photo).unsqueeze(0)):
        sys.exit("Wick's result differs from eager's by more than rounding explains.")


if __name__ == "__main__":
    main()
