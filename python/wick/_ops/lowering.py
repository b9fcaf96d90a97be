"""Lowering one call: bind its arguments, probe eager, run the rule, and remember the fragment."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from wick import _native
from wick._ops import ir
from wick._ops.dtypes import is_lowered
from wick._ops.lowered import Argument, Fresh, Input, Lowered, Result, TensorMeta
from wick._ops.memo import key_of, remembered
from wick._ops.probes import (
    Arguments,
    as_traced,
    full_size,
    has_symbols,
    is_sequence,
    leaves,
    map_tree,
    restride,
    unfilled,
)
from wick._ops.registry import (
    Rule,
    base_name,
    complex_rule,
    functional_form,
    is_in_place,
    parameters,
    rule_for,
)
from wick._ops.symbols import Graph, Symbol, SymbolicGraph, hints, is_symbolic
from wick._ops.values import ComplexNumber, Fragment, Number, Unsupported, Value, need
from wick._torch_private import OpOverload, plain_dispatch

# Where the front end puts a tensor and draws its random numbers is no concern of the lowering's.
_IGNORED = frozenset({"device", "pin_memory", "generator"})


def lower(
    op: OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    variable_scalars: bool,
    known: Any = None,
) -> Lowered | None:
    """The call as a fragment of IR, or None if PyTorch must run it, as it must any call that it would refuse.

    Tensors are given as `TensorMeta`. With `variable_scalars`, numbers that are only data become inputs.
    `known` may hold the result, with a `TensorMeta` for each tensor; the result then has those strides.
    """
    try:
        named = tuple((name, key_of(value)) for name, value in kwargs.items())
        key = (op, key_of(args), named, key_of(known), variable_scalars, torch.get_default_dtype())
    except Unsupported:
        return None

    def attempt() -> Lowered | None:
        try:
            return lower_or_explain(op, args, kwargs, variable_scalars, known)
        except Unsupported:
            return None

    return remembered(key, attempt, lambda lowered: lowered.fragment.bytes() if lowered else 0)


def splice(
    graph: Graph,
    supply: Callable[[Input], int],
    op: OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    **options: Any,
) -> tuple[Lowered, tuple[int, ...]] | None:
    """Adds the call to a graph, in which `supply` gives its inputs, and also returns its outputs there.

    The arguments may hold that graph's symbols. `options` are those of `lower`.
    """
    if isinstance(graph, SymbolicGraph):
        if any(map(has_symbols, leaves([*args, *kwargs.values()]))):
            fragment = Fragment(base_name(op), options["variable_scalars"], graph, supply)
            try:
                direct = _lower_into(fragment, op, args, kwargs, options.get("known"))
            except Unsupported:
                return None
            return direct, direct.outputs
        args, kwargs = map_tree(as_traced, (args, kwargs))
    lowered = lower(op, args, kwargs, **options)
    return (lowered, graph.inline(lowered.fragment, [*map(supply, lowered.inputs)])) if lowered else None


def lower_or_explain(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], variable_scalars: bool, known: Any = None
) -> Lowered:
    """As `lower`, but forgetful, and it raises `Unsupported` with the reason."""
    lowered = _lower_into(Fragment(base_name(op), variable_scalars, _native.Graph()), op, args, kwargs, known)
    for node in lowered.outputs:
        lowered.fragment.output(node)
    return lowered


def _lower_into(
    fragment: Fragment, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], known: Any
) -> Lowered:
    with plain_dispatch(), fragment.as_current():
        arguments, numbers = _bind(op, args, kwargs)
        functional = functional_form(op) if rule_for(op) is None else None
        if (rule := rule_for(functional or op)) is None:
            raise Unsupported("no rule")
        if functional is not None:
            return _finish(fragment, _apply_variant(op, functional, rule, arguments), numbers)
        return _finish(fragment, _apply(op, rule, arguments, known), numbers)


def _bind(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[int, Number]]:
    """All of the op's arguments by name, as rules see them, and the variable numbers by leaf."""
    fragment = Fragment.current()
    data = _data_parameters(op)
    given = {**dict(zip(data, args, strict=False)), **kwargs}
    need(len(given) == len(args) + len(kwargs) and given.keys() <= data.keys(), "the schema's arguments")
    numbers: dict[int, Number] = {}
    leaf = -1

    def wrap(name: str, is_given: bool, item: Any) -> Any:
        nonlocal leaf
        if isinstance(item, complex):
            need(data[name], "real sizes and options")
            return ComplexNumber(wrap(name, is_given, item.real), wrap(name, is_given, item.imag))
        leaf += 1
        if isinstance(item, TensorMeta):
            return Value.argument(leaf, item)
        if not (data[name] and isinstance(item, (int, float, Symbol))):
            return None if name in _IGNORED else item
        if not (is_given and fragment.variable_scalars) or isinstance(item, Symbol):
            return Number(item)
        fragment.variable_leaves.add(leaf)
        return numbers.setdefault(leaf, Number(item, leaf))

    bound = {name: map_tree(functools.partial(wrap, name, True), item) for name, item in given.items()}
    for p in parameters(op):
        if p.name not in bound:
            bound[p.name] = map_tree(functools.partial(wrap, p.name, False), p.default)
        if p.type == "List[int]" and isinstance(bound[p.name], (int, Symbol)):
            bound[p.name] = [bound[p.name]]
    need(bound.get("layout") in (None, torch.strided), "a strided layout")
    return {name: bound[name] for name in data}, numbers


@functools.cache
def _data_parameters(op: OpOverload) -> dict[str, bool]:
    """For each parameter, whether a number that it gets is data, as opposed to a size or an option."""
    return {
        p.name: "number" in p.type or "Tensor" in p.type or p.type in ("float", "Optional[float]")
        for p in parameters(op)
    }


def _apply(op: OpOverload, rule: Rule, arguments: Arguments, known: Any) -> Any:
    """The op's results, as values with eager's dtypes and strides."""
    if any(map(_is_complex, leaves([*arguments.values()]))):
        rule = complex_rule(op, rule)
    for position, p in enumerate(parameters(op)):
        if "Tensor" in p.type and any(isinstance(leaf, Number) for leaf in leaves(arguments[p.name])):
            need(rule.takes_number_for_tensor(position), f"a tensor as `{p.name}`")
    if rule.probe is None:
        return _invoke(rule, arguments, None)
    is_exact = rule.probe in (full_size, unfilled)
    eager = known if known is not None and is_exact else rule.probe(op, arguments)
    metas = [meta for meta in leaves(eager) if isinstance(meta, TensorMeta)]
    need(all(is_lowered(meta.dtype) for meta in metas), "results of the IR's dtypes")
    if any(map(_is_complex, metas)):
        rule = complex_rule(op, rule)
    results = _invoke(rule, arguments, eager)
    if eager is None:
        return None
    if is_in_place(op):
        target = next(iter(arguments.values()))
        ir.write(target, results)
        return target
    return _conform(results, eager, known, is_exact)


def _is_complex(leaf: Any) -> bool:
    dtype = leaf.dtype if isinstance(leaf, Value | TensorMeta) else leaf
    return dtype.is_complex if isinstance(dtype, torch.dtype) else isinstance(leaf, ComplexNumber)


def _invoke(rule: Rule, arguments: Arguments, eager: Any) -> Any:
    code = rule.function.__code__
    wanted = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    context = {name: eager if name == "eager" else next(leaves(eager)).dtype for name in wanted}
    takes_all = code.co_flags & inspect.CO_VARARGS
    return rule.function(*list(arguments.values())[: None if takes_all else code.co_argcount], **context)


def _conform(results: Any, eager: Any, known: Any, is_exact: bool) -> Any:
    if is_sequence(eager):
        need(len(results) == len(eager), "as many results as eager's")
        parts = known if is_sequence(known) and len(known) == len(eager) else [None] * len(eager)
        conformed = [_conform(*each, is_exact) for each in zip(results, eager, parts, strict=True)]
        return conformed if isinstance(eager, list) else tuple(conformed)
    if eager is None or results is None:
        return None
    shape = results.shape
    is_alike = len(shape) == len(eager.shape) and all(
        size > 1 if like > 1 else size == like for size, like in zip(shape, eager.shape, strict=True)
    )
    if not is_alike or (is_exact and hints(shape) != eager.shape):
        raise Unsupported(f"needs a result like eager's {eager.shape}, not {shape}")
    value = Value(results.to(eager.dtype).id, eager.dtype, shape)
    if isinstance(known, TensorMeta) and known.shape == shape:
        value.strides = known.strides
    elif has_symbols(eager):
        value.strides = eager.strides
    else:
        value.strides = restride(eager, shape)
        if is_exact and is_symbolic(shape):
            span = 1 + sum((size - 1) * step for size, step in zip(*eager[1:], strict=True))
            need(span == math.prod(eager.shape) and hints(value.strides) == eager.strides, "a dense result")
    return value


def _apply_variant(op: OpOverload, functional: OpOverload, rule: Rule, arguments: Arguments) -> Any:
    """Lowers an in-place or `out=` variant as its functional op and a write."""
    if is_in_place(op):
        targets = [next(iter(arguments.values()))]
    else:
        targets = [arguments[p.name] for p in parameters(op) if p.is_out]
    need(all(isinstance(target, Value) for target in targets), "tensors to write to")
    defaults = {"dtype": targets[0].dtype}
    passed = {p.name: arguments.get(p.name, defaults.get(p.name)) for p in parameters(functional)}
    results = list(leaves(_apply(functional, rule, passed, None)))
    need(rule.probe is not None and len(results) == len(targets), "one result for each target")
    for target, result in zip(targets, results, strict=True):
        # Other ops than element-wise ones take the target's dtype as the one to compute in.
        need(result is not None, "every result")
        need(result.dtype == target.dtype or torch.Tag.pointwise in functional.tags, "the result's dtype")
        ir.write(target, result)
    assert rule.probe is not None
    rule.probe(op, arguments)  # for the checks of casts and overlap; no target needs resizing by now
    return targets[0] if len(targets) == 1 else tuple(targets)


def _finish(fragment: Fragment, results: Any, numbers: Mapping[int, Number]) -> Lowered:
    outputs: list[int] = []

    def output(value: Value) -> int:
        outputs.append(value.id)
        return len(outputs) - 1

    def describe(value: Value | None) -> Result:
        if value is None:
            return None
        return Fresh(output(value), value.meta) if value.leaf is None else Argument(value.leaf)

    result = map_tree(describe, results)
    writes = tuple((leaf, output(value)) for leaf, value in fragment.writes.items())
    limits = {leaf: numbers[leaf].limits for leaf in fragment.variable_leaves}
    inputs = tuple(Input(source.leaf, source.dtype, limits.get(source.leaf)) for source in fragment.inputs)
    # A number that no input carries has nowhere to state its limits, and eager may yet check it.
    variable = frozenset(fragment.variable_leaves & {source.leaf for source in inputs})
    graph = fragment.graph.example if isinstance(fragment.graph, SymbolicGraph) else fragment.graph
    return Lowered(graph, tuple(outputs), inputs, variable, result, writes, fragment.random_count)
