"""A piece of an FX graph, with what is known about its edges."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from wick import _torch_private as private
from wick._compile import nodes
from wick._compile.options import Options


@dataclass(frozen=True)
class Region:
    inputs: list[Node]
    nodes: list[Node]  # each after those that it uses
    outputs: list[Any]  # nodes, or constants such as None
    # The inputs and outputs that may lie in memory as the compiler likes, since no user code sees them.
    any_layout: frozenset[Node]
    # The inputs that are promised to keep their values, each with the orientation of its mark or 0.
    frozen: Mapping[Node, int]
    options: Options
    # No PyTorch will be there to run it. Programs then do all arithmetic and checks, and no strides matter.
    is_standalone: bool = False
    # The inputs that are freed after their last use: what a forward pass has computed for this backward pass.
    saved: frozenset[Node] = frozenset()
    # The frozen inputs that int8 would hurt.
    in_float: frozenset[Node] = frozenset()

    def size_inputs(self) -> set[Node]:
        """The inputs that are numbers which the shapes decide."""
        numbers = [node for node in self.inputs if isinstance(nodes.example(node), torch.SymInt)]
        symbols = nodes.size_symbols([*self.inputs, *self.nodes]) if numbers else set()
        return {node for node in numbers if private.symbols_in([nodes.example(node)]) <= symbols}
