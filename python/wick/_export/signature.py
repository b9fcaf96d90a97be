"""What a saved function takes and gives: its arrays, their sizes, and the Python structure around them."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from wick import _torch_private as private
from wick._compile import nodes
from wick._export import pairs

LARGEST = 2**63 - 1


class Port(NamedTuple):
    name: str
    dtype: torch.dtype
    sizes: list[tuple[str, int, int]]  # a name or "", the least and the most


class Signature(NamedTuple):
    inputs: dict[Node, Port]
    outputs: list[Node]
    output_ports: list[Port]
    structure: str  # as docs/internals/format.md has it
    names: dict[Any, str]  # of the trace's symbols

    def text_of(self, formula: Any) -> str:
        return private.spelled(formula, self.names)


def dtype_of_number(number: Any) -> torch.dtype:
    if isinstance(number, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(number, int | torch.SymInt) else torch.float64


def range_of(size: Any) -> tuple[int, int]:
    """Tracing takes a size that varies to be 2 or more, and PyTorch lets the result serve 1 too."""
    formula = private.expression_of(size)
    if isinstance(formula, int):
        return formula, formula
    least, most = private.bounds_of(size)
    return int(max(min(least, 1) if least <= 2 and nodes.has_hint(size) else least, -LARGEST)), int(
        min(most, LARGEST)
    )


def _varies(node: Any) -> bool:
    """Whether it is an array of the file's, and no constant."""
    if not isinstance(node, Node):
        return False
    example = nodes.example(node)
    return isinstance(example, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def _port(name: str, node: Node, names: dict[Any, str], is_input: bool) -> Port:
    example = nodes.example(node)
    if not isinstance(example, torch.Tensor):
        return Port(name, dtype_of_number(example), [])
    if not nodes.is_plain(example):
        raise TypeError(
            f"wick: {name!r} is a {example.dtype} tensor with {example.dim()} dimensions and "
            f"{example.layout}, which no file can take or give"
        )
    sizes = []
    for size in example.shape:
        formula, (least, most) = private.expression_of(size), range_of(size)
        text = "" if isinstance(formula, int) else private.spelled(formula, names)
        sizes.append((text, max(least, int(is_input and bool(text)), 0), most))
    return Port(name, example.dtype, sizes)


def _tree(
    spec: Any, leaves: Iterator[Any], path: tuple[Any, ...], arrays: list[tuple[tuple[Any, ...], Node]]
) -> Any:
    """Adds the leaves that vary to `arrays`, each with its path."""
    branches = private.branches_of(spec)
    if branches is not None:
        kind, keyed = branches
        return kind, [(key, _tree(branch, leaves, (*path, key), arrays)) for key, branch in keyed]
    leaf = next(leaves)
    if _varies(leaf):
        arrays.append((path, leaf))
        kind = "complex" if pairs.holds_pairs(leaf) else "array" if nodes.is_tensor(leaf) else "number"
        return kind, len(arrays) - 1
    constant = leaf.meta.get("constant", nodes.example(leaf)) if isinstance(leaf, Node) else leaf
    if not (constant is None or isinstance(constant, bool | int | float | str)):
        raise TypeError(f"wick: the model takes or gives {constant!r}, which no file can hold")
    return "constant", constant


def _name_sizes(given: Sequence[Node], dimensions: Sequence[Any]) -> dict[Any, str]:
    """`dimensions` has each leaf's part of `dynamic_shapes`, if that is known."""
    names: dict[Any, str] = {}
    for node, wanted in zip(given, dimensions, strict=False):
        named = dict(enumerate(wanted)) if isinstance(wanted, list | tuple) else wanted or {}
        for axis, size in enumerate(nodes.example(node).shape if nodes.is_tensor(node) else ()):
            formula, dimension = private.expression_of(size), named.get(axis)
            name = getattr(getattr(dimension, "root", dimension), "__name__", None)
            if name and not isinstance(formula, int) and len(formula.free_symbols) == 1:
                names.setdefault(min(formula.free_symbols), name)
    return names


def describe(
    program: ExportedProgram, given: list[tuple[Node, Any]], results: list[Any], dimensions: Sequence[Any]
) -> Signature:
    """`given` has each placeholder of the caller's, with PyTorch's description of it."""
    placeholders = [node for node, _ in given]
    for node, argument in given:
        if hasattr(argument, "value"):
            node.meta["constant"] = argument.value
    names = _name_sizes(placeholders, dimensions)
    inputs: list[tuple[tuple[Any, ...], Node]] = []
    outputs: list[tuple[tuple[Any, ...], Node]] = []
    leaves = iter(placeholders)
    arguments = [(name, _tree(spec, leaves, (name,), inputs)) for name, spec in private.arguments_of(program)]
    result = _tree(program.call_spec.out_spec, iter(results), (), outputs)

    def output_name(path: tuple[Any, ...]) -> str:
        return "_".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))

    return Signature(
        {node: _port(node.name, node, names, is_input=True) for _, node in inputs},
        [node for _, node in outputs],
        [_port(output_name(path), node, names, is_input=False) for path, node in outputs],
        json.dumps({"arguments": arguments, "result": result}),
        names,
    )
