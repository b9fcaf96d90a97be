"""Trains a small transformer on several devices. The ways to split it differ only in `annotate`.

WICK_NUM_DEVICES=4 python examples/train_sharded.py --split tensor
torchrun --standalone --nproc-per-node 4 examples/train_sharded.py --split full

The model learns to continue, byte by byte, the source of Python's `argparse`.
"""

import argparse
import inspect
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import trange

import wick
from wick import spmd

SPLITS = ("data", "tensor", "full", "none")
BATCH_SIZE, LENGTH, HEADS, LAYERS, BYTES = 16, 32, 4, 2, 256


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            layer(normed).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        heads = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return torch.add(x, self.down(F.gelu(self.up(self.mlp_norm(x)))))


class Transformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(BYTES, width), nn.Embedding(LENGTH, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTES))

    def forward(self, text: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.bytes(text) + self.positions.weight))
        return logits


def annotate(split: str, model: Transformer, mesh: spmd.Mesh) -> tuple[str | None, ...]:
    """Shards the weights, and returns the spec for a batch."""
    for name, weight in model.named_parameters():
        layer, rest = name.split(".")[-2], (None,) * (weight.dim() - 1)
        if split == "full" or (split == "tensor" and layer in ("query", "key", "value", "up")):
            spmd.mark_sharding(weight, mesh, ("devices", *rest))
        elif split == "tensor" and layer in ("mix", "down") and weight.dim() == 2:
            spmd.mark_sharding(weight, mesh, (None, "devices"))
    return ("devices", None) if split in ("data", "full") else (None, None)


class Trainer:
    """A one-device training loop. Every process runs it with the same seed, and so sees the same batches."""

    def __init__(self, split: str, width: int = 64, compiled: bool = False) -> None:
        self.device = wick.device()
        count = spmd.device_count()
        self.mesh = spmd.Mesh(range(count), (count,), ("devices",))
        self.text = torch.tensor(list(inspect.getsource(argparse).encode()))
        torch.manual_seed(0)
        with self.device:  # The weights are only recorded here, so each device will draw just its shards.
            self.model = Transformer(width)
        self.batch_spec = annotate(split, self.model, self.mesh)
        self.forward = torch.compile(self.model, backend="wick") if compiled else self.model
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3)
        self.losses: list[float] = []

    def batch(self) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(len(self.losses))
        starts = torch.randint(len(self.text) - LENGTH, (BATCH_SIZE, 1), generator=generator)
        places = starts + torch.arange(LENGTH)
        inputs, labels = (self.text[places + shift].to(self.device) for shift in (0, 1))
        return spmd.mark_sharding(inputs, self.mesh, self.batch_spec), labels

    def step(self) -> float:
        inputs, labels = self.batch()
        loss = F.cross_entropy(self.forward(inputs).flatten(0, 1), labels.flatten())
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())
        return self.losses[-1]

    def state(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, "losses": self.losses}

    def resume(self, folder: Path) -> None:
        state = self.state()
        spmd.load(state, folder)
        self.losses = state["losses"]


def main(command_line: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--split", choices=SPLITS, default="data", help="the batch, the layers, or all weights"
    )
    parser.add_argument("--steps", type=int, default=100, help="in all, those of a resumed run included")
    parser.add_argument("--width", type=int, default=64, help=f"of the model; a multiple of {HEADS}")
    parser.add_argument("--compile", action="store_true", help="run the model through torch.compile")
    parser.add_argument("--resume", type=Path, metavar="FOLDER", help="start from this checkpoint")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write a checkpoint at the end")
    arguments = parser.parse_args(command_line)
    if arguments.width <= 0 or arguments.width % HEADS:
        parser.error(f"the width must be a positive multiple of {HEADS}")

    trainer = Trainer(arguments.split, arguments.width, arguments.compile)
    if arguments.resume:
        trainer.resume(arguments.resume)
    is_first = os.environ.get("RANK", "0") == "0"
    done = len(trainer.losses)
    bar = trange(
        done, arguments.steps, initial=done, total=arguments.steps, unit="step", disable=not is_first
    )
    for _ in bar:
        bar.set_postfix(loss=f"{trainer.step():.4f}", refresh=False)
    if arguments.save:
        spmd.save(trainer.state(), arguments.save)
    picture = spmd.draw_sharding(trainer.model.get_parameter("blocks.0.down.weight"))
    if is_first and trainer.losses:
        print(f"The loss went from {trainer.losses[0]:.4f} to {trainer.losses[-1]:.4f}.")
        print(f"The first block's last weight, {picture}")


if __name__ == "__main__":
    main()
