"""Trains a convolutional network on scikit-learn's small handwritten digits.

The data is by E. Alpaydin, from the UCI Machine Learning Repository.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import trange

import wick

FRONT_ENDS = ("device", "compile", "eager")
BATCH_SIZE = 64
TEST_SIZE = 360


def load_data() -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Images and labels, for training and for testing."""
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)[order]
    labels = torch.tensor(digits.target)[order]
    return (images[TEST_SIZE:], labels[TEST_SIZE:]), (images[:TEST_SIZE], labels[:TEST_SIZE])


def make_model(dropout: float) -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    features = [block(1, 32), block(32, 32), nn.MaxPool2d(2), block(32, 64), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(dropout), nn.Linear(64 * 2 * 2, 10))


class Trainer:
    """An ordinary training loop. The front end decides only `self.device` and `self.forward`."""

    def __init__(self, front_end: str, dropout: float = 0.0, seed: int = 0) -> None:
        self.device = wick.device() if front_end == "device" else torch.device("cpu")
        torch.manual_seed(seed)
        self.training_data, self.test_data = load_data()
        self.model = make_model(dropout).to(self.device)
        self.forward = torch.compile(self.model, backend="wick") if front_end == "compile" else self.model
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, gamma=0.995)
        self.losses: list[float] = []

    def step(self) -> float:
        batch = torch.randint(len(self.training_data[0]), (BATCH_SIZE,))
        images, labels = (data[batch].to(self.device) for data in self.training_data)
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.forward(images), labels)
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        wick.sync()  # On the device, this runs the whole step as one program.
        return loss.item()

    def train(self, steps: int) -> None:
        """Goes on until `steps` have been taken in all."""
        self.model.train()
        bar = trange(len(self.losses), steps, initial=len(self.losses), total=steps, unit="step")
        for _ in bar:
            self.losses.append(self.step())
            bar.set_postfix(loss=f"{self.losses[-1]:.4f}", refresh=False)

    @torch.no_grad()
    def accuracy(self) -> float:
        self.model.eval()
        images, labels = (data.to(self.device) for data in self.test_data)
        return float((self.forward(images).argmax(1) == labels).float().mean())

    def save(self, path: Path) -> None:
        """The file loads on any front end, and without Wick."""
        state = {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "schedule": self.schedule.state_dict(),
            "losses": self.losses,
            "cpu_random": torch.get_rng_state(),
        }
        if self.device.type != "cpu":
            state["device_random"] = torch.get_device_module(self.device).get_rng_state()
        torch.save(state, path)

    def resume(self, path: Path) -> None:
        state = torch.load(path, map_location="cpu")
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.schedule.load_state_dict(state["schedule"])
        self.losses = state["losses"]
        torch.set_rng_state(state["cpu_random"])
        if self.device.type != "cpu" and "device_random" in state:
            torch.get_device_module(self.device).set_rng_state(state["device_random"])


def main(command_line: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--front-end", choices=FRONT_ENDS, default="device", help="what runs the model")
    parser.add_argument("--steps", type=int, default=200, help="in all, those of a resumed run included")
    parser.add_argument("--dropout", type=float, default=0.0, help="the probability of dropping a feature")
    parser.add_argument("--seed", type=int, default=0, help="for the weights, the batches and dropout")
    parser.add_argument("--resume", type=Path, metavar="FILE", help="start from this checkpoint")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write a checkpoint at the end")
    arguments = parser.parse_args(command_line)
    if arguments.resume and not arguments.resume.is_file():
        parser.error(f"there is no checkpoint at {arguments.resume}")
    if arguments.save and not arguments.save.parent.is_dir():
        parser.error(f"there is no directory {arguments.save.parent} to save in")

    trainer = Trainer(arguments.front_end, arguments.dropout, arguments.seed)
    if arguments.resume:
        trainer.resume(arguments.resume)
    trainer.train(arguments.steps)
    if arguments.save:
        trainer.save(arguments.save)
    print(
        f"Accuracy on {TEST_SIZE} unseen digits after {len(trainer.losses)} steps: {trainer.accuracy():.1%}"
    )
    if arguments.front_end != "eager":
        compiles, fallbacks = wick.metrics.counters()["compiles"], wick.metrics.fallbacks()
        print(f"Programs compiled: {compiles}. Ops that fell back to PyTorch: {fallbacks or 'none'}.")


if __name__ == "__main__":
    main()
