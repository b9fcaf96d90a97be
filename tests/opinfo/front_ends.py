"""Making calls, and taking their gradients: in eager PyTorch, on the device, and under torch.compile."""

import copy
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map

import wick

# Stands among the fallbacks for a call that Dynamo cannot capture whole, and so leaves in part to eager.
GRAPH_BREAK = "graph break"


@dataclass
class Outcome:
    """What a call did. The tensors are on the CPU."""

    results: list = field(default_factory=list)
    strides: list = field(default_factory=list)
    aliases: list = field(default_factory=list)  # for each result, the input whose memory it shows
    inputs: list = field(default_factory=list)  # after the call
    gradients: list = field(default_factory=list)
    error: Exception | None = None
    gradient_error: Exception | None = None
    is_random: bool = False
    fallbacks: set = field(default_factory=set)
    gradient_fallbacks: set = field(default_factory=set)


def _is_strided(x):
    return isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested


def _widest(dtype):
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


class _Run:
    """One call, with its own copy of the arguments, whose strides, offsets and aliasing it keeps."""

    def __init__(self, call, device="cpu", widen=False):
        self.call, self.outcome = call, Outcome()
        self._device, self._widen = device, widen
        self._storages, self._inputs = {}, []
        self.args, self.kwargs = tree_map(self._copy, (call.args, call.kwargs))

    def _copy(self, item):
        if isinstance(item, torch.nn.Module):
            item = copy.deepcopy(item).to(self._device, torch.float64 if self._widen else None)
            self._inputs += [*item.parameters(), *item.buffers()]
        elif isinstance(item, torch.Tensor):
            self._inputs.append(self._copy_tensor(item.detach()).requires_grad_(item.requires_grad))
            return self._inputs[-1]
        elif isinstance(item, str | torch.device) and str(item) == "cpu":
            return self._device
        elif isinstance(item, torch.dtype) and self._widen:
            return _widest(item)
        return item

    def _copy_tensor(self, x):
        dtype = _widest(x.dtype) if self._widen else x.dtype
        if not _is_strided(x) or x.is_conj() or x.is_neg() or not x.is_cpu:
            return x.to(self._device if x.is_cpu else x.device, dtype, copy=True)
        key = (x.untyped_storage(), x.dtype)
        if key not in self._storages:
            whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
            self._storages[key] = whole.to(self._device, dtype, copy=True)
        return self._storages[key].as_strided(x.shape, x.stride(), x.storage_offset()).detach()

    def keep(self, result):
        """Notes the result. Gives the tensors to differentiate, their gradients, and the inputs to reach."""
        outcome = self.outcome
        outcome.results = tree_leaves(result)
        outcome.strides = [y.stride() if _is_strided(y) else None for y in outcome.results]
        memory = [x.untyped_storage() if _is_strided(x) else None for x in self._inputs]
        outcome.aliases = [
            next((i for i, storage in enumerate(memory) if storage is y.untyped_storage()), None)
            if _is_strided(y) and y.numel()
            else None
            for y in outcome.results
        ]
        outcome.inputs = self._inputs
        sources = [x for x in self._inputs if x.requires_grad]
        if not sources or self.call.kind == "error":
            return [], [], []
        parts = tree_leaves(self.call.differentiable_part(result))
        outputs = [y for y in parts if isinstance(y, torch.Tensor) and y.requires_grad]
        generator = torch.Generator().manual_seed(self.call.number)
        # Multiples of 1/32 are exact in every dtype, so all runs of a call get the same gradients.
        seeds = [(torch.randint(-64, 65, y.shape, generator=generator) / 32).to(y.dtype) for y in outputs]
        return outputs, [seed.to(y.device) for seed, y in zip(seeds, outputs, strict=True)], sources

    def bring_home(self):
        outcome = self.outcome
        for name in ("results", "inputs", "gradients"):
            values = getattr(outcome, name)
            setattr(outcome, name, [x.detach().cpu() if isinstance(x, torch.Tensor) else x for x in values])


def _take_fallbacks():
    names = set(wick.metrics.fallbacks())
    wick.metrics.reset()
    return names


def _execute(runs, forward):
    """Runs the calls as one, so an error in any is noted for all."""
    torch.default_generator.manual_seed(0)
    state = torch.get_rng_state()
    wick.metrics.reset()
    error = gradient_error = None
    try:
        results = forward([(run.call.function, run.args, run.kwargs) for run in runs])
        fallbacks = _take_fallbacks()
        wick.sync()
        kept = [run.keep(result) for run, result in zip(runs, results, strict=True)]
    except Exception as raised:
        error, fallbacks, kept = raised, _take_fallbacks(), []
    is_random = not torch.equal(state, torch.get_rng_state())
    wick.metrics.reset()
    outputs, seeds, sources = ([x for each in kept for x in each[part]] for part in range(3))
    try:
        if outputs:
            gradients = iter(torch.autograd.grad(outputs, sources, seeds, allow_unused=True))
            wick.sync()
            for run, (own_outputs, _, own_sources) in zip(runs, kept, strict=True):
                own = [next(gradients) for _ in own_sources]
                run.outcome.gradients = own if own_outputs else []
    except Exception as raised:
        gradient_error = raised
    gradient_fallbacks = _take_fallbacks()
    for run in runs:
        outcome = run.outcome
        outcome.error, outcome.gradient_error, outcome.is_random = error, gradient_error, is_random
        outcome.fallbacks, outcome.gradient_fallbacks = fallbacks, gradient_fallbacks
        if not error:
            run.bring_home()
    return [run.outcome for run in runs]


def _each(calls):
    return [function(*args, **kwargs) for function, args, kwargs in calls]


def eager(call, widen=False):
    """With `widen`, every float is a float64."""
    return _execute([_Run(call, widen=widen)], _each)[0]


def on_device(calls):
    outcomes = []
    for call in calls:
        try:
            run = _Run(call, wick.device())
        except Exception as error:
            outcomes.append(Outcome(error=error))
        else:
            outcomes += _execute([run], _each)
    return outcomes


def _traced(calls, backend, device, fullgraph):
    torch.compiler.reset()
    function = torch.compile(_each, backend=backend, fullgraph=fullgraph, dynamic=False)
    return _execute([_Run(call, device) for call in calls], function)


def compiled(calls, backend="wick", device="cpu"):
    """Tracing costs far more than running, so the calls share a graph unless one of them fails."""
    if calls[0].kind == "error":
        return [_traced([call], backend, device, fullgraph=False)[0] for call in calls]
    outcomes = _traced(calls, backend, device, fullgraph=True)
    if not (outcomes[0].error or outcomes[0].gradient_error):
        return outcomes
    if len(calls) > 1:
        return [compiled([call], backend, device)[0] for call in calls]
    if outcomes[0].error:
        outcomes = _traced(calls, backend, device, fullgraph=False)
        outcomes[0].fallbacks.add(GRAPH_BREAK)
    return outcomes


FRONT_ENDS = {"device": on_device, "compile": compiled}
# The same with a GPU or the mock of one, which runs only when it is named.
ALL_FRONT_ENDS = {**FRONT_ENDS, "cuda": partial(compiled, device="cuda")}
