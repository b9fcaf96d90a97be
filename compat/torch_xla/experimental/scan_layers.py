"""A stack of alike layers, which Wick's device finds by itself."""

from collections.abc import Iterable
from typing import Any

import torch


def scan_layers(
    layers: Iterable[torch.nn.Module],
    input_data: Any,
    partition_fn: object = None,
    is_layer_pure: bool = False,
) -> Any:
    for layer in layers:
        input_data = layer(input_data)
    return input_data
