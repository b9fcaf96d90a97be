"""Compiles the graphs that AOTAutograd makes of one Dynamo graph."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from wick import _stats
from wick import _torch_private as private
from wick._compile import nodes, writes
from wick._compile.options import Options
from wick._compile.plan import Plan
from wick._compile.region import Region

Boxed = Callable[[list[Any]], list[Any]]


class Compiler:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.mutated_inputs: Sequence[bool] = ()
        # An inference graph whose outputs need no more work, with the number of its inputs.
        self.whole: tuple[Boxed, int] | None = None

    def inference(self, module: GraphModule, _: object) -> Boxed:
        trace = self._finish_trace()
        inputs = _placeholders(module)
        state = [inputs[index] for index in trace.state_inputs] if self._options.freeze else []
        run = self._compile(module, frozen=[node for node in state if not nodes.is_mutated(node)])
        self.whole = None if trace.has_epilogue else (run, len(inputs))
        return run

    def forward(self, module: GraphModule, _: object) -> Boxed:
        visible = self._finish_trace().visible_output_count
        outputs = _outputs(module)
        saved = {node for node in outputs[visible:] if isinstance(node, Node) and node.op != "placeholder"}
        return self._compile(module, any_layout=saved - set(outputs[:visible]))

    def backward(self, module: GraphModule, _: object) -> Boxed:
        inputs = _placeholders(module)
        gradients = [
            index for index, node in enumerate(inputs) if private.is_tangent(node) and nodes.is_tensor(node)
        ]
        run = self._compile(module, any_layout=[node for node in inputs if not private.is_tangent(node)])

        def run_on_plain_gradients(arguments: list[Any]) -> list[Any]:
            # No guard covers a gradient's negative bit, and a program cannot see it.
            for index in gradients:
                arguments[index] = arguments[index].resolve_neg()
            return run(arguments)

        # Dynamo may be watching, if a compiled function calls backward().
        return private.boxed(torch.compiler.disable(run_on_plain_gradients))

    def _finish_trace(self) -> private.TraceFacts:
        trace = private.finish_trace()
        self.mutated_inputs = trace.mutated_inputs
        return trace

    def _compile(
        self, module: GraphModule, any_layout: Collection[Node] = (), frozen: Collection[Node] = ()
    ) -> Boxed:
        with _stats.compiling(), private.plain_dispatch():
            writes.hoist(module.graph)
            attributes = [node for node in module.graph.nodes if node.op == "get_attr"]
            constants = [operator.attrgetter(str(node.target))(module) for node in attributes]
            for node, constant in zip(attributes, constants, strict=True):
                node.meta.setdefault("val", constant)
            region = Region(
                inputs=_placeholders(module) + attributes,
                nodes=[node for node in module.graph.nodes if node.op == "call_function"],
                outputs=[output if isinstance(output, Node) else None for output in _outputs(module)],
                any_layout=frozenset(
                    node
                    for node in any_layout
                    if nodes.is_tensor(node) and nodes.fills_storage(nodes.example(node))
                ),
                frozen=frozenset(filter(nodes.is_tensor, frozen)),
                options=self._options,
            )
            return private.boxed(_runner(module, region, constants))


def _placeholders(module: GraphModule) -> list[Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def _outputs(module: GraphModule) -> list[Any]:
    outputs = module.graph.output_node().args[0]
    assert isinstance(outputs, list | tuple)
    return list(outputs)


def _runner(module: GraphModule, region: Region, constants: list[Any]) -> Boxed:
    plan = Plan(region)
    literals = {
        index: value for index, value in enumerate(_outputs(module)) if not isinstance(value, Node | None)
    }
    on_device = any(nodes.device_of(node).type != "cpu" for node in (*region.inputs, *region.nodes))
    mutated = (
        [index for index, node in enumerate(region.inputs) if nodes.is_mutated(node)] if on_device else []
    )

    def run(arguments: list[Any]) -> list[Any]:
        arguments += constants
        written = [arguments[index] for index in mutated]
        results = plan.run(arguments)
        for index, value in literals.items():
            results[index] = value
        if on_device:
            _leave_nothing_pending(nodes.tensors_in(results + written))
        return results

    return run if constants or literals or on_device else plan.run


def _leave_nothing_pending(tensors: list[torch.Tensor]) -> None:
    from wick import _device

    _device.materialize([tensor for tensor in tensors if _device.is_device(tensor.device)])
