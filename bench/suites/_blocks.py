"""The transformer blocks that the suites on sharding split."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

HEAD_WIDTH = 64
# Tensor parallelism splits the first by their outputs and the second by their inputs.
COLUMN_LAYERS, ROW_LAYERS = ("query", "key", "value", "up"), ("mix", "down")


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        # The number of heads is left open, as under DTensor each process sees only its own.
        query, key, value = (
            layer(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        x = x + self.mix(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return torch.add(x, self.down(F.gelu(self.up(self.mlp_norm(x)))))


def blocks(width: int, count: int) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width) for _ in range(count)))
