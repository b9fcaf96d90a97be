"""Kinds of model that neither torchvision nor Transformers has."""

from itertools import pairwise

import torch
from torch import Tensor, nn


def _two_convolutions(before: int, after: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (before, after):
        layers += [nn.Conv2d(channels, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """Ronneberger et al., 2015, with batch norm, padding and half the channels."""

    def __init__(self, classes: int = 2, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()
        levels = list(pairwise(widths))
        self.first = _two_convolutions(3, widths[0])
        self.down = nn.ModuleList(_two_convolutions(narrow, wide) for narrow, wide in levels)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2) for narrow, wide in levels[::-1])
        self.up = nn.ModuleList(_two_convolutions(wide, narrow) for narrow, wide in levels[::-1])
        self.last = nn.Conv2d(widths[0], classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        x, skipped = self.first(images), []
        for down in self.down:
            skipped.append(x)
            x = down(nn.functional.max_pool2d(x, 2))
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([skipped.pop(), grow(x)], 1))
        scores: Tensor = self.last(x)
        return scores


def tiny_network() -> nn.Module:
    blocks = [(nn.Linear(64, 64), nn.LayerNorm(64), nn.Tanh()) for _ in range(4)]
    return nn.Sequential(*(layer for block in blocks for layer in block)).eval()


def _perceptron(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))


class Recommender(nn.Module):
    """DLRM (Naumov et al., 2019): bags of embeddings, their products in pairs, and two perceptrons."""

    TABLES, ROWS, BAG, WIDTH, DENSE = 26, 20_000, 20, 64, 13

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(self.ROWS, self.WIDTH) for _ in range(self.TABLES))
        self.bottom = _perceptron(self.DENSE, 512, 256, self.WIDTH)
        rows, columns = torch.tril_indices(self.TABLES + 1, self.TABLES + 1, -1)
        self.pairs = nn.Buffer(rows * (self.TABLES + 1) + columns)
        self.top = _perceptron(self.WIDTH + len(rows), 512, 512, 256).append(nn.Linear(256, 1))

    def inputs(self, batch: int) -> tuple[Tensor, Tensor]:
        return torch.randn(batch, self.DENSE), torch.randint(self.ROWS, (self.TABLES, batch, self.BAG))

    def forward(self, dense: Tensor, indices: Tensor) -> Tensor:
        x = self.bottom(dense)
        features = torch.stack([x, *(table(indices[i]) for i, table in enumerate(self.tables))], 1)
        products = (features @ features.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return torch.sigmoid(self.top(torch.cat([x, products], 1)))


class Tagger(nn.Module):
    """Scores for each word, from two LSTM layers."""

    WORDS = 10_000

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(self.WORDS, 256)
        self.lstm = nn.LSTM(256, 512, 2, batch_first=True)
        self.scores = nn.Linear(512, 64)

    def forward(self, words: Tensor) -> Tensor:
        scores: Tensor = self.scores(self.lstm(self.embedding(words))[0])
        return scores
