"""Chooses what the forward pass saves for the backward pass, and what that recomputes.

Copies of the nodes to recompute go into the backward half of the joint graph. PyTorch's plain partitioner,
which saves whatever that half takes from the other, then does the split.

The user may write to an input or a result before the backward pass, so no recomputation reads one.

Results of convolutions, products, reductions and costly functions are saved. Cheap functions of up to three
saved tensors are recomputed, as is the inside of a checkpoint, except its random values. So are the logits of
a large vocabulary, which both passes then compute in tiles. The backward pass reads inputs, parameters,
buffers and results only where eager's does; a recomputation that needs a small one reads a saved copy. The
one exception is a module's quantized weight, whose floats would be several times as large.
"""

from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from wick import _native, _stats
from wick import _torch_private as private
from wick._compile import nodes, shardings

aten = torch.ops.aten

# Element-wise ops that cost less than the memory traffic which saving their results would.
_CHEAP = (
    aten._to_copy,
    aten.add,
    aten.addcmul,
    aten.clamp,
    aten.clamp_max,
    aten.clamp_min,
    aten.clone,
    aten.hardsigmoid,
    aten.hardswish,
    aten.hardtanh,
    aten.leaky_relu,
    aten.mul,
    aten.neg,
    aten.relu,
    aten.sub,
)
# What models do to their logits: they cast, shift, scale and cap them.
_ON_LOGITS = (aten._to_copy, aten.clone, aten.div, aten.mul, aten.tanh)
_BATCH_NORMS = (aten._native_batch_norm_legit_functional.default, aten.native_batch_norm.default)

_MOST_OPS = 16
# A recomputation may read this many times the bytes that it makes (enough for a residual sum of three),
_MOST_READ = 3.5
# and may save a tensor that was not yet saved if that is this many times smaller.
_SMALLER = 16
# Smaller logits are not worth a third more products.
_FEWEST_LOGIT_BYTES = 64 << 20


def partition(joint: GraphModule, inputs: Any, **keywords: Any) -> tuple[GraphModule, GraphModule]:
    with _stats.compiling():
        shardings.apply(joint.graph)
        _widen_weights_again(joint.graph, {*(keywords.get("static_lifetime_input_indices") or ())})
        _rewrite(joint.graph)
    return private.default_partition(joint, inputs, **keywords)


def _widen_weights_again(graph: Graph, state_inputs: Collection[int]) -> None:
    """A product's weight that is dequantized from a module's bytes, as in torchao, is not saved as floats."""
    inputs = graph.find_nodes(op="placeholder")
    state = {
        node for node in inputs if private.input_number(node) in state_inputs and not nodes.is_mutated(node)
    }
    for product in private.forward_nodes(graph):
        if product.target not in (aten.mm.default, aten.addmm.default):
            continue
        steps: set[Node] = set()
        leaves: set[Node] = set()
        pending: list[Any] = [product.args[-1]]
        while pending and len(steps) <= _MOST_OPS:
            if nodes.is_view(node := pending.pop()) or _is_cheap(node):
                steps.add(node)
                pending += node.all_input_nodes
            else:
                leaves.add(node)
        if (
            not pending
            and leaves <= state
            and any(nodes.example(each).dtype == torch.int8 for each in leaves)
        ):
            for step in steps:
                step.meta["wick_recompute"] = True


def _rewrite(graph: Graph) -> None:
    for node in private.forward_nodes(graph):
        if node.target in _BATCH_NORMS:
            _correct_statistics(node)
            _separate_normalization(node)
        elif node.target is aten._native_batch_norm_legit_no_training.default:
            _correct_statistics(node)
        # A GPU's poolings and products are PyTorch's, so there neither indices nor logits are rewritten.
        elif node.target is aten.max_pool2d_with_indices.default and not nodes.is_on_gpu(node):
            _narrow_indices(node)
    choice = _Choice(graph)
    for source, users in sorted(choice.copied.items()):
        first = min(users)
        with graph.inserting_before(first):
            copy = nodes.emit(first, aten.clone.default, source)
        for user in users:
            user.replace_input_with(source, copy)
    _copy_into_backward(graph, private.forward_nodes(graph), choice.recomputed)
    for node in graph.nodes:
        private.forget_checkpoint(node)


def _item(node: Node, index: int) -> Node | None:
    return next((user for user in node.users if nodes.is_item(user) and user.args[1] == index), None)


def _correct_statistics(norm: Node) -> None:
    """Under autocast, fake tensors give the saved statistics the activations' dtype; eager, the weights'."""
    vectors = [argument for argument in norm.args[1:5] if isinstance(argument, Node)]
    if not vectors or nodes.device_of(norm).type != "cpu":
        return
    dtype = nodes.example(vectors[0]).dtype
    for statistic in filter(None, (_item(norm, 1), _item(norm, 2))):
        for node in (statistic, *filter(nodes.is_view, nodes.readers(statistic))):
            node.meta["val"] = nodes.example(node).to(dtype)


def _separate_normalization(norm: Node) -> None:
    """Takes only the statistics from a training batch norm. Its output becomes x * scale + shift, which the
    backward pass can repeat bit for bit from the x that it keeps anyway."""
    x, weight, bias, _, _, training = norm.args[:6]
    output, mean, inverse_deviation = (_item(norm, index) for index in range(3))
    if not (training and output and mean and inverse_deviation and isinstance(x, Node)):
        return
    result = nodes.example(output)
    if nodes.example(mean).dtype not in (torch.float32, torch.float64) or not nodes.fills_storage(result):
        return
    last = norm
    while nodes.is_item(last.next):
        last = last.next
    with norm.graph.inserting_before(last.next):
        emit = partial(nodes.emit, output)
        scale = emit(aten.mul.Tensor, inverse_deviation, weight) if weight else inverse_deviation
        product = emit(aten.mul.Tensor, mean, scale)
        shift = emit(aten.sub.Tensor, bias, product) if bias else emit(aten.neg.default, product)
        per_channel = [-1] + [1] * (result.dim() - 2)
        scale, shift = (emit(aten.view.default, vector, per_channel) for vector in (scale, shift))
        normalized = emit(aten.addcmul.default, shift, x, scale)
        if nodes.example(normalized).dtype != result.dtype:
            normalized = emit(aten._to_copy.default, normalized, dtype=result.dtype)
    nodes.replace_if_alike(output, normalized)


def _narrow_indices(pool: Node) -> None:
    """Saves a max pool's indices as the kernels make and take them: in 32 bits, not PyTorch's 64."""
    indices = _item(pool, 1)
    image = nodes.example(nodes.first_input(pool))
    if indices is None or not nodes.is_static(image) or image.shape[-2] * image.shape[-1] >= 2**31:
        return
    gradients = [
        user for user in indices.users if user.target is aten.max_pool2d_with_indices_backward.default
    ]
    with pool.graph.inserting_before(indices.next):
        narrow = nodes.emit(indices, aten._to_copy.default, indices, dtype=torch.int32)
        wide = nodes.emit(indices, aten._to_copy.default, narrow, dtype=torch.int64)
    wide.meta["wick_recompute"] = True
    for gradient in gradients:
        gradient.replace_input_with(indices, wide)


class _Choice:
    def __init__(self, graph: Graph) -> None:
        self.recomputed: set[Node] = set()
        # Small tensors that the user can reach, with the recomputed nodes that must read a copy instead.
        self.copied: defaultdict[Node, set[Node]] = defaultdict(set)
        forward = private.forward_nodes(graph)
        self._forward = set(forward)
        self._reachable = {node for node in forward if node.op != "call_function"}
        self._reachable.update(map(nodes.owner, graph.output_node().all_input_nodes))
        self._mutated = {node for node in forward if node.op == "placeholder" and nodes.is_mutated(node)}
        self._available: set[Node] = set()
        wanted = {node for node in forward if any(map(self._reads_in_backward, node.users))}
        logits = {step for node in wanted for step in self._steps_from_logits(node)}
        for node in reversed(forward):
            if node in wanted and (node in logits or self._must_recompute(node)):
                self.recomputed.add(node)
                wanted.update(node.all_input_nodes)
        for node in forward:
            if node in wanted and (node in self.recomputed or not self._recompute_if_cheap(node)):
                self._available.add(node)

    def _reads_in_backward(self, user: Node) -> bool:
        return user not in self._forward and _is_backward_computation(user)

    def _steps_from_logits(self, node: Node) -> list[Node]:
        """For a large `log_softmax`: the nodes from it back to the product, if they can be repeated."""
        size = nodes.byte_count(node) if node.target is aten._log_softmax.default else 0
        if size < _FEWEST_LOGIT_BYTES or nodes.is_on_gpu(node):
            return []
        steps, source = [node], nodes.first_input(node)
        while nodes.is_view(source) or _changes_logits(source):
            steps.append(source)
            source = nodes.first_input(source)
        if source.target not in (aten.mm.default, aten.addmm.default):
            return []
        steps.append(source)
        rows, classes = map(nodes.size_or_guess, nodes.example(source).shape)
        is_tiled = rows > _native.LOSS_TILE_ROWS and classes >= _native.FEWEST_TILED_CLASSES
        if not is_tiled or not all(map(self._is_repeatable, steps)):
            return []
        unread = [
            operand
            for operand in source.all_input_nodes
            if self._is_reachable(operand)
            and not any(map(self._reads_in_backward, nodes.readers(nodes.owner(operand))))
        ]
        if any(nodes.byte_count(operand) * _SMALLER > size for operand in unread):
            return []
        for operand in unread:
            self.copied[operand].add(source)
        return steps

    def _must_recompute(self, node: Node) -> bool:
        """A view is free. A checkpoint's inside is the user's wish, but its random values are kept."""
        if nodes.is_view(node) or "wick_recompute" in node.meta:
            return True
        checkpoint = private.checkpoint_of(node)
        if checkpoint is None or nodes.is_number(node):
            return False
        # What leaves a checkpoint is kept, or the whole checkpoint would be redone for a later op's sake.
        users = self._forward.intersection(nodes.readers(node))
        leaves = nodes.is_tensor(node) and any(private.checkpoint_of(user) != checkpoint for user in users)
        leaves &= node not in self._reachable
        return not leaves and self._is_repeatable(nodes.strip(node, nodes.is_item))

    def _is_repeatable(self, node: Node) -> bool:
        return (
            nodes.is_builtin(node)
            and not private.is_kept_by_checkpoint(node)
            and not (_draws_numbers(node) or nodes.mutates(node) or nodes.shape_depends_on_data(node))
            and not any(nodes.owner(source) in self._mutated for source in node.all_input_nodes)
        )

    def _recompute_if_cheap(self, node: Node) -> bool:
        if not _is_cheap(node) or private.is_kept_by_checkpoint(node) or node in self._reachable:
            return False
        size = nodes.byte_count(node)
        steps, leaves, pending = {node}, set(), list(node.all_input_nodes)
        while pending and len(steps) <= _MOST_OPS:
            source = pending.pop()
            if nodes.is_number(source) or source in steps:
                continue
            if not nodes.is_tensor(source) or nodes.owner(source) in self._mutated:
                return False
            is_small = nodes.byte_count(source) * _SMALLER <= size
            if self._is_reachable(source):
                if not (is_small and nodes.is_plain(nodes.example(source))):
                    return False
                leaves.add(source)
            elif source in self._available or (is_small and not nodes.is_view(source)):
                leaves.add(source)
            elif nodes.is_view(source) or _is_cheap(source):
                steps.add(source)
                pending += source.all_input_nodes
            else:
                return False
        if pending or sum(map(nodes.byte_count, leaves)) > _MOST_READ * size:
            return False
        self.recomputed |= steps
        for source in filter(self._is_reachable, leaves):
            self.copied[source] |= steps.intersection(source.users)
        return True

    def _is_reachable(self, node: Node) -> bool:
        return nodes.owner(node) in self._reachable


def _draws_numbers(node: Node) -> bool:
    """The CPU's fused attention is tagged as random, although it takes no dropout."""
    attends = node.target is aten._scaled_dot_product_flash_attention_for_cpu.default
    return nodes.is_random(node) and not attends


def _is_cheap(node: Node) -> bool:
    return nodes.is_builtin(node) and nodes.op_of(node).overloadpacket in _CHEAP


def _changes_logits(node: Node) -> bool:
    is_unary = nodes.is_builtin(node) and node.all_input_nodes == [*node.args[:1]]
    return is_unary and nodes.op_of(node).overloadpacket in _ON_LOGITS


def _is_backward_computation(node: Node) -> bool:
    """For a node past the forward half: whether it needs its inputs' values in the backward pass."""
    return node.op == "call_function" and not nodes.is_number(node) and not private.must_be_in_forward(node)


def _copy_into_backward(graph: Graph, forward: list[Node], recomputed: set[Node]) -> None:
    """Each copy comes just before its first use, so that it lives briefly."""
    place = {node: index for index, node in enumerate(forward)}
    copies: dict[Node, Node] = {}
    for user in [node for node in graph.nodes if node not in place and _is_backward_computation(node)]:
        missing: set[Node] = set()
        pending = [user]
        while pending:
            found = recomputed.intersection(pending.pop().all_input_nodes) - missing - copies.keys()
            missing |= found
            pending += found
        with graph.inserting_before(user):
            for node in sorted(missing, key=place.__getitem__):
                copies[node] = graph.node_copy(node, lambda source: copies.get(source, source))
                private.mark_as_backward(copies[node])
        for source in user.all_input_nodes:
            if source in copies:
                user.replace_input_with(source, copies[source])
