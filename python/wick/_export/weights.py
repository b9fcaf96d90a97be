"""Quantizes a graph's weights ahead of time, so that its file holds them in place of the floats."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from wick import _native, _quantized
from wick import _torch_private as private
from wick._calibration import Calibration
from wick._compile import nodes
from wick._export.programs import Stored
from wick._precision import Precision

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _as_weight(matrix: Tensor) -> Tensor:
    """The second operand of a product, as [batch, columns, channels]."""
    return (matrix if matrix.dim() == 3 and matrix.stride(0) else matrix[(0,) * (matrix.dim() - 2)][None]).mT


def _identity(weight: Tensor) -> Hashable:
    return weight.data_ptr(), weight.dtype, weight.shape, weight.stride()[len(weight) == 1 :]


class Quantizer:
    """Graphs that share one share their weights."""

    def __init__(self, precision: Precision, calibration: Calibration | None = None) -> None:
        self._precision = self._weights = precision
        self._calibration = calibration or Calibration()
        # The floats stay, so that no other tensor takes their address.
        self._made: dict[Hashable, tuple[int, Stored, Tensor]] = {}

    def rewrite(self, graph: Graph, stored: dict[Node, Stored], operands: Precision) -> None:
        """`operands` is the option `precision`. `stored` gains the new placeholders. A weight that nothing
        else reads is left without users."""
        takes_filters = operands == Precision.W8A8
        if takes_filters and not self._precision:
            self._precision = operands
        if not self._precision:
            return
        fixed = {node for node, each in stored.items() if not each.is_state}
        for node in graph.nodes:
            is_pure = isinstance(node.target, private.OpOverload) and not nodes.is_random(node)
            if is_pure and node.all_input_nodes and fixed.issuperset(node.all_input_nodes):
                fixed.add(node)
        # Products come first, since a table that one of them reads is quantized whatever its shape.
        for target in (*_PRODUCTS, aten.embedding.default):
            for node in graph.find_nodes(op="call_function", target=target):
                if node not in fixed and not node.kwargs and nodes.example(node).dtype in _DTYPES:
                    with graph.inserting_before(node):
                        self._replace(node, fixed, stored)
        for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
            if takes_filters and node not in fixed and node.args[1] in fixed:
                self._replace_convolution(node, stored)

    def made(self, name: str, weight: Tensor, is_table: bool = False) -> tuple[int, Stored] | None:
        """The format and the bytes of [batch, columns, channels], unless it stays as it is."""
        key = _identity(weight)
        if not self._precision or self._calibration.keeps_float(weight, self._weights):
            return None
        if key not in self._made:
            format = _native.choose_format(self._precision, weight.shape[1], weight.shape[2], is_table)
            if format is None or not len(weight):
                return None
            data = _quantized.quantize(
                weight.cpu(), format, self._calibration.importance(weight, weight.shape[2])
            )
            self._made[key] = format, Stored(f"{name}.{_native.FORMATS[format]}", data, False), weight
        return self._made[key][:2]

    def _replace(self, node: Node, fixed: set[Node], stored: dict[Node, Stored]) -> None:
        is_table = node.target is aten.embedding.default
        arguments: Any = node.args
        source, operand = (arguments[1], arguments[0]) if is_table else arguments[-2:]
        while operand not in fixed and _repeats(operand):
            operand = nodes.first_input(operand)
        if operand not in fixed:
            return
        with private.plain_dispatch(), torch.no_grad():
            matrix, name = _evaluate(operand, stored)
            weight = matrix[None] if is_table else _as_weight(matrix)
            if (made := self.made(name, weight, is_table)) is None:
                return
        format, data = made
        given = _add_placeholder(node, data, stored)
        if is_table:
            node.target = _quantized.embedding
            node.args = source, given, format, *weight.shape[1:], weight.dtype
        else:
            node.target = _quantized.linear
            node.args = source, given, arguments[0] if len(arguments) == 3 else None, format, weight.shape[1]
        _erase_unused(arguments[0 if is_table else -1])

    def _replace_convolution(self, node: Node, stored: dict[Node, Stored]) -> None:
        arguments: Any = node.args
        source, operand, bias, *lists, is_transposed, _, groups = arguments
        result = nodes.example(node)
        if is_transposed or result.dim() > 4 or result.dtype not in _DTYPES:
            return
        if not all(isinstance(number, int) for each in lists for number in each):
            return
        geometry = [
            number
            for each, neutral in zip(lists, (1, 0, 1), strict=True)
            for number in (each[0] if result.dim() == 4 else neutral, each[-1])
        ]
        with private.plain_dispatch(), torch.no_grad():
            floats, name = _evaluate(operand, stored)
            weight = floats if floats.dim() == 4 else floats[:, :, None]
            type = _native.filter_type(weight.shape, [*geometry, groups])
            if type is None or self._calibration.keeps_float(weight, self._weights):
                return
            if (key := _identity(weight)) not in self._made:
                importance = self._calibration.importance(weight, weight.shape[1])
                data = _quantized.quantize_as(weight.cpu(), type, importance)
                self._made[key] = type[0], Stored(f"{name}.{_native.FORMATS[type[0]]}", data, False), weight
        given = _add_placeholder(node, self._made[key][1], stored)
        node.target = _quantized.convolution
        channels_last = nodes.is_same_number(result.stride(1), 1)
        node.args = source, given, bias, *lists, groups, [*floats.shape], channels_last
        _erase_unused(operand)


def _add_placeholder(user: Node, data: Stored, stored: dict[Node, Stored]) -> Node:
    with user.graph.inserting_before(next(iter(user.graph.nodes))):
        given = user.graph.placeholder(f"quantized_{len(stored)}")
    with private.faking(nodes.example(user)):
        given.meta["val"] = torch.empty(data.tensor.shape, dtype=torch.uint8, device="cpu")
    stored[given] = data
    return given


def _repeats(node: Node) -> bool:
    """Whether the node is a view that only repeats one matrix, as for a batch whose size varies."""
    if not nodes.is_view(node):
        return False
    whole, part = nodes.example(node), nodes.example(nodes.first_input(node))
    facts = [(*each.shape[-2:], *each.stride()[-2:], each.storage_offset()) for each in (whole, part)]
    steps = [
        (size, step)
        for each in (whole, part)
        for size, step in zip(each.shape[:-2], each.stride(), strict=False)
    ]
    return (
        part.dim() >= 2
        and all(map(nodes.is_same_number, *facts))
        and all(nodes.is_same_number(size, 1) or nodes.is_same_number(step, 0) for size, step in steps)
    )


def _evaluate(node: Node, stored: Mapping[Node, Stored]) -> tuple[Tensor, str]:
    """Its value, and the name of the first weight that goes into it."""
    if node in stored:
        return stored[node].tensor.detach(), stored[node].name
    operands = {each: _evaluate(each, stored) for each in node.all_input_nodes}
    args, kwargs = map_arg((node.args, node.kwargs), lambda each: operands[each][0])
    return nodes.op_of(node)(*args, **kwargs), next(iter(operands.values()))[1]


def _erase_unused(node: Node) -> None:
    if not node.users and node.op == "call_function" and nodes.is_tensor(node):
        operands = node.all_input_nodes
        node.graph.erase_node(node)
        for each in operands:
            _erase_unused(each)
