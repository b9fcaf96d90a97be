"""Compiles the graphs that AOTAutograd makes of one Dynamo graph."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from wick import _device, _native, _stats
from wick import _torch_private as private
from wick._compile import counts, cuda, fallback, nodes, plan, positions, shardings, writes
from wick._compile.cuda import lowering, replay
from wick._compile.frozen import orientations
from wick._compile.options import Options
from wick._compile.region import Region
from wick._ops import dequantized

Boxed = Callable[[list[Any]], list[Any]]
Planned = _native.Function | plan.Calibrated


class Compiler:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.mutated_inputs: Sequence[bool] = ()
        self.versioned_inputs: Sequence[int] = ()
        self.whole: Planned | None = None  # an inference graph whose outputs need no more work
        self._base_weights: dict[str, int] = {}

    def inference(self, module: GraphModule, _: object) -> Boxed:
        trace = self._finish_trace()
        planned = inference_plan(module.graph, _constants(module), trace.state_inputs, self._options)
        # Tokens order side effects.
        takes_tokens = len(_placeholders(module.graph)) > len(trace.mutated_inputs)
        if not (trace.has_epilogue or takes_tokens) and _is_on_cpu(module.graph):
            self.whole = planned
        return self._boxed(module.graph, planned)

    def forward(self, module: GraphModule, _: object) -> Boxed:
        trace, inputs, outputs = self._finish_trace(), _placeholders(module.graph), _outputs(module.graph)
        visible = trace.visible_output_count
        # Tokens and the parts of tensor subclasses would shift the inputs' numbers.
        if self._options.weights and len(inputs) == len(trace.trained_inputs):
            constant = [inputs[index] for index in trace.state_inputs if not trace.trained_inputs[index]]
            self._base_weights = orientations(module.graph, constant)
        saved = {node for node in outputs[visible:] if isinstance(node, Node) and node.op != "placeholder"}
        return self._compile(module, any_layout=saved - set(outputs[:visible]), visible_count=visible)

    def backward(self, module: GraphModule, _: object) -> Boxed:
        inputs = _placeholders(module.graph)
        gradients = [
            index for index, node in enumerate(inputs) if private.is_tangent(node) and nodes.is_tensor(node)
        ]
        saved = [node for node in inputs if not private.is_tangent(node)]
        # On the device a cut would be a barrier, which the marks of sharded gradients must not meet.
        computed = [node for node in saved if not private.is_primal(node)] if _is_on_cpu(module.graph) else []
        run = self._compile(module, any_layout=saved, saved=computed, patience=2 * replay.STEADY_CALLS)

        def run_on_plain_gradients(arguments: list[Any]) -> list[Any]:
            # No guard covers a gradient's negative bit, and a program cannot see it.
            for index in gradients:
                if arguments[index] is not None:  # the token that orders ops with side effects
                    arguments[index] = arguments[index].resolve_neg()
            if private.is_in_forward_mode():
                return fallback.run_with_tangents(module, arguments, nodes.free_layouts(saved))
            return run(arguments)

        # Dynamo may be watching, if a compiled function calls backward().
        return private.boxed(torch.compiler.disable(run_on_plain_gradients))

    def _finish_trace(self) -> private.TraceFacts:
        trace = private.finish_trace()
        self.mutated_inputs, self.versioned_inputs = trace.mutated_inputs, trace.versioned_inputs
        return trace

    def _compile(
        self,
        module: GraphModule,
        any_layout: Collection[Node],
        saved: Collection[Node] = (),
        **replaying: int,
    ) -> Boxed:
        marks, graph = self._base_weights, module.graph
        frozen = {node: marks[node.name] for node in _placeholders(graph) if node.name in marks}
        planned = _plan(graph, _constants(module), self._options, any_layout, frozen, saved)
        return self._boxed(graph, planned, **replaying)

    def _boxed(
        self,
        graph: Graph,
        planned: Planned,
        visible_count: int | None = None,
        patience: int = replay.STEADY_CALLS,
    ) -> Boxed:
        mutated = [index for index, node in enumerate(_placeholders(graph)) if nodes.is_mutated(node)]
        if any(_device.is_device(nodes.device_of(node)) for node in graph.nodes):
            return private.boxed(partial(_between_barriers, planned, mutated))
        gpus = cuda.devices_in(graph)
        # What a higher-order op does may depend on values, or be unseen by a dispatch mode.
        has_bodies = any(isinstance(node.target, private.HigherOrderOperator) for node in graph.nodes)
        if len(gpus) != 1 or has_bodies or not self._options.cuda_graphs:
            return private.boxed(planned.consume)
        visible_count = len(_outputs(graph)) if visible_count is None else visible_count
        return private.boxed(replay.Replayer(planned.consume, gpus.pop(), mutated, visible_count, patience))


def inference_plan(
    graph: Graph, constants: dict[Node, Any], state_inputs: Sequence[int], options: Options
) -> Planned:
    """`constants` has each get_attr node's value, and `state_inputs` numbers the parameters and buffers."""
    inputs = _placeholders(graph)
    state = [inputs[index] for index in state_inputs] if options.freeze else []
    return _plan(graph, constants, options, frozen={node: 0 for node in state if not nodes.is_mutated(node)})


def _plan(
    graph: Graph,
    constants: dict[Node, Any],
    options: Options,
    any_layout: Collection[Node] = (),
    frozen: Mapping[Node, int] | None = None,
    saved: Collection[Node] = (),
) -> Planned:
    with _stats.compiling():
        shardings.apply(graph)
        if cuda.devices_in(graph):
            lowering.widen_mixed_ops(graph)
        else:  # These two lead to kernels that only the CPU has.
            counts.make_explicit(graph)
            dequantized.fuse(graph)
        positions.make_data(graph)
        constants = {node: _compile_if_body(node, constant, options) for node, constant in constants.items()}
    with _stats.compiling(), private.plain_dispatch():
        writes.hoist(graph)
        for node, constant in constants.items():
            node.meta.setdefault("val", constant)
        region = Region(
            inputs=[*_placeholders(graph), *constants],
            nodes=[node for node in graph.nodes if node.op == "call_function"],
            outputs=_outputs(graph),
            any_layout=nodes.free_layouts(any_layout),
            frozen={node: mark for node, mark in (frozen or {}).items() if nodes.is_tensor(node)},
            options=options,
            saved=frozenset(saved),
        )
        if region.frozen and options.samples and options.samples.float_weights:
            return plan.Calibrated(region, constants, options.samples)
        return plan.make(region, constants)


def _compile_if_body(node: Node, constant: Any, options: Options) -> Any:
    """A branch of `torch.cond` or the body of a loop gets a plan of its own, which gives a tuple."""
    if not (isinstance(constant, GraphModule) and all(map(fallback.is_control_flow, node.users))):
        return constant
    results = nodes.tensors_in([nodes.example(each) for each in constant.graph.output_node().all_input_nodes])
    planned = _plan(constant.graph, _constants(constant), options)
    if not any(each.is_conj() or each.is_neg() for each in results):
        return planned
    # What reads them next would not see the bits.
    return lambda *arguments: tuple(
        each.resolve_conj().resolve_neg() if isinstance(each, torch.Tensor) else each
        for each in planned(*arguments)
    )


def _placeholders(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def _constants(module: GraphModule) -> dict[Node, Any]:
    return {
        node: operator.attrgetter(str(node.target))(module) for node in module.graph.find_nodes(op="get_attr")
    }


def _outputs(graph: Graph) -> list[Any]:
    outputs = graph.output_node().args[0]
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def _is_on_cpu(graph: Graph) -> bool:
    return all(nodes.device_of(node).type == "cpu" for node in graph.nodes)


def _between_barriers(planned: Planned, mutated: Sequence[int], arguments: list[Any]) -> list[Any]:
    written = [arguments[index] for index in mutated]
    results: list[Any] = planned.consume(arguments)
    tensors = nodes.tensors_in(results + written)
    _device.bound_compiled_call([tensor for tensor in tensors if _device.is_device(tensor.device)])
    return results
