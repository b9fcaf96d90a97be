"""Runs Python on tensors without memory, and notes its calls of PyTorch in a graph of aten ops.

Only a call that is new runs on fake tensors. So a model's later layers, whose calls repeat the first's, cost
little more than their Python.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from wick import _torch_private as private
from wick._compile import direct, nodes
from wick._compile.recording import require
from wick._export.programs import Stored
from wick._ops.probes import map_tree

aten = torch.ops.aten

_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}
_FACTS = frozenset(["shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cuda", "is_nested"])
_MEASURES = frozenset(
    ["size", "dim", "numel", "stride", "storage_offset", "is_contiguous", "is_floating_point"]
)


class Stand(torch.Tensor):
    """What the traced code has in place of a tensor."""

    traced: direct.Traced


class Tracer(TorchFunctionMode):
    """Needs `private.faking`. A tensor from outside is a weight, and `names` has the names of those by id."""

    def __init__(self, names: Mapping[int, str]) -> None:
        super().__init__()
        self._tracer = direct.Tracer(_SCATTERS)
        self.graph = self._tracer.graph
        self.weights: dict[Node, Stored] = {}
        # By a function's name: what takes its place, unless that gives None.
        self.replacements: dict[str, Callable[..., Any]] = {}
        self._names = names
        self._met: dict[int, direct.Traced] = {}
        self._examples: dict[Hashable, torch.Tensor] = {}
        with private.plain_dispatch():
            self._blank = torch.empty(0, device="meta")

    def _example(self, shape: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        key = dtype, *map(private.expression_of, shape)
        if key not in self._examples:
            with private.without_torch_function():
                self._examples[key] = torch.empty(shape, dtype=dtype, device="cpu")
        return self._examples[key]

    def input(self, name: str, shape: Sequence[Any], dtype: torch.dtype = torch.int64) -> Any:
        """The first input to have a variable size is the one that tells it."""
        traced = self._tracer.input(name, self._example(shape, dtype))
        self._tracer.measure(traced)
        return self._stand(traced)

    def call(self, target: Any, arguments: Sequence[Any], shape: Sequence[Any], dtype: torch.dtype) -> Any:
        """Adds a call that is no op of PyTorch's, with such a result."""
        operands = tuple(self.node(each) if isinstance(each, torch.Tensor) else each for each in arguments)
        return self._stand(self._tracer.opaque(target, operands, self._example(shape, dtype)))

    def node(self, tensor: torch.Tensor) -> Node:
        return self._traced(tensor).read()  # type: ignore[no-any-return]

    def finish(self) -> None:
        for node, tensor in self._tracer.constants.items():
            self.weights[node] = Stored("constant", tensor, is_state=False)
            node.meta["val"] = self._example(tensor.shape, tensor.dtype)

    def _traced(self, leaf: Any) -> Any:
        if type(leaf) is Stand:
            return leaf.traced
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) not in self._met:
            name = self._names.get(id(leaf), "constant")
            with private.without_torch_function():
                require(nodes.is_ordinary(leaf) and not leaf.is_meta, f"a plain tensor as {name}")
                traced = self._tracer.input("weight", self._example(leaf.shape, leaf.dtype))
            self._met[id(leaf)] = traced
            self.weights[traced.node] = Stored(name, leaf, is_state=False)
        return self._met[id(leaf)]

    def _example_of(self, tensor: torch.Tensor) -> Any:
        return tensor if private.is_fake(tensor) else nodes.example(self._traced(tensor).node)

    def _stand(self, leaf: Any) -> Any:
        if not isinstance(leaf, direct.Traced):
            return leaf
        stand = private.as_instance(Stand, self._blank)
        stand.traced = leaf
        return stand

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__" and (fact := getattr(function.__self__, "__name__", "")) in _FACTS:
            return getattr(self._example_of(args[0]), fact)
        if name in _MEASURES:
            return function(self._example_of(args[0]), *args[1:], **kwargs)
        if name == "_set_grad_enabled":
            return None
        if name in self.replacements:
            with self:
                if (result := self.replacements[name](*args, **kwargs)) is not None:
                    return result
        result = self._tracer.call(function, map_aggregate((args, kwargs), self._traced))
        result = map_tree(self._stand, result)
        return getattr(torch.return_types, name, tuple)(result) if type(result) is tuple else result
