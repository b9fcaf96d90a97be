"""The `torch.compile` backend.

Dynamo's graph is made into functional graphs of aten ops: by `direct` where that is simple, else by
`autograd`, which gives one for inference, or two that `partition` has split for training. Each becomes a
`plan`: `placement` says which nodes Wick compiles, `schedule` groups them, and every group is a `segment` of
a `wk_function`, whose calls `builder` lowers. `fallback` leaves to PyTorch what Wick cannot run.

From Dynamo's call to the first kernel, a CPU graph without gradients runs in C and allocates only its
outputs. Python only checks for forward-mode differentiation, and runs fallbacks, random ops, branches and the
checks before a write to an input. A program whose steps are all small stays on the calling thread. Each part
of a live graph keeps its latest program beyond the cache's bound, so a static graph never compiles twice.

Fallbacks get tensors with eager's strides. Independent ones share one cut, unless their tensors are 1 MiB or
more: those are made and freed in eager's order. PyTorch draws random values in eager's order just before the
program that takes them, so dropout cuts no program; with `fused_random`, each run takes one Philox key from
its generator.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from wick import _stats
from wick import _torch_private as private
from wick._compile import attention, autograd, composites, direct, fakes, fallback, graphs, nodes
from wick._compile.options import Options, parse
from wick._compile.saving import Savable
from wick._reports import startup
from wick._reports.graphs import telling_of_break

__all__ = ["backend"]


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    if private.may_be_saved(module):
        return Savable.compile(partial(_backend, mode=mode, options=options), module, example_inputs)
    return _backend(module, example_inputs, mode, options)


def _backend(
    module: GraphModule, example_inputs: Sequence[Any], mode: str | None, options: Mapping[str, object] | None
) -> Callable[..., Any]:
    parsed = parse(mode, options)
    startup.start()
    run = fallback.for_whole_graph(module) or _compile(module, example_inputs, parsed)
    return telling_of_break(fallback.unless_in_forward_mode(run, module), module)


@fakes.corrected()
def _compile(module: GraphModule, examples: Sequence[Any], options: Options) -> Callable[..., Any]:
    private.drop_guarded_floats()
    if all(map(nodes.is_ordinary, nodes.tensors_in(examples))):
        attention.keep_whole(module, options.fused_random)
    with _stats.compiling():
        traced = direct.trace(module)
    return graphs.inference_plan(*traced, options) if traced else autograd.compile(module, examples, options)


fakes.correct_for(backend)
composites.replace_for(backend)
private.skip_pregraph_event_if(partial(fakes.is_tracing_for, backend))
