"""Which rule lowers an op, and how in-place and `out=` variants find their functional op's rule."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, get_args

import torch

from wick._ops.probes import Probe, miniature
from wick._ops.values import Number, need
from wick._torch_private import OpOverload, schema_of

TENSOR_OPTIONS = frozenset({"dtype", "layout", "device", "pin_memory"})

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    """A function from an op's arguments to its results, which are then cast to eager's dtypes.

    It takes the first few of the schema's arguments, keyword-only ones included, by position and with
    defaults filled in: a `Value` for a tensor, a `Number` for a Scalar or float. It may also ask, by
    keyword-only parameters, for the first result's dtype as `result`, and for the probe's answer as `eager`.
    The sizes in that hold for this call alone, so they may choose between forms, but not enter the graph.
    The rule of an in-place op returns the first argument's new value.

    PyTorch may pass a number for a tensor. The rule gets such a call only if it annotates that parameter as
    `Value | Number`.

    Without a probe, the rule makes all checks itself, and its results carry their strides.
    """

    function: Callable[..., Any]
    probe: Probe | None

    def takes_number_for_tensor(self, position: int) -> bool:
        code = self.function.__code__
        name = code.co_varnames[position] if position < code.co_argcount else ""
        return Number in get_args(self.function.__annotations__.get(name))


class Parameter(NamedTuple):
    name: str
    type: str
    default: Any
    is_keyword: bool
    is_out: bool


_rules: dict[str, Rule] = {}
_complex_rules: dict[str, Callable[..., Any] | None] = {}  # None stands for the rule's own function
_MINIATURE = miniature()


def lowers(*names: str, probe: Probe | None = _MINIATURE) -> Callable[[Function], Function]:
    """Registers a rule for aten overloads, such as "relu" and "add.Tensor".

    Names, unlike the ops themselves, cost nothing to look up at import, and need not exist in every release.
    """

    def register(function: Function) -> Function:
        for name in names:
            assert _qualified(name) not in _rules, name
            _rules[_qualified(name)] = Rule(function, probe)
        return function

    return register


def _qualified(name: str) -> str:
    return name if "::" in name else f"aten::{name}"


def lowers_complex(*names: str) -> Callable[[Function], Function]:
    """Registers what takes the place of those rules' functions where an argument or a result is complex."""

    def register(function: Function) -> Function:
        _complex_rules.update(dict.fromkeys(map(_qualified, names), function))
        return function

    return register


def share_with_complex(*names: str) -> None:
    """Says that those rules are right for complex arguments and results too."""
    _complex_rules.update(dict.fromkeys(map(_qualified, names)))


def complex_rule(op: OpOverload, rule: Rule) -> Rule:
    need(op.name() in _complex_rules, "real numbers")
    return Rule(_complex_rules[op.name()] or rule.function, rule.probe)


def rule_names() -> list[str]:
    return list(_rules)


def rule_for(op: OpOverload) -> Rule | None:
    return _rules.get(op.name())


@functools.cache
def aten(name: str) -> OpOverload:
    """The op of a name such as "add.Tensor". One of Wick's own starts with "wick::"."""
    namespace, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    op: OpOverload = getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), overload or "default")
    return op


def base_name(op: OpOverload) -> str:
    name: str = op.name()
    return name.partition("::")[2].partition(".")[0]


@functools.cache
def parameters(op: OpOverload) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(p.name, str(p.type), p.default_value, p.kwarg_only, p.is_out)
        for p in schema_of(op).arguments
    )


def is_in_place(op: OpOverload) -> bool:
    name = base_name(op)
    return name.endswith("_") and not name.endswith("__") and not parameters(op)[-1].is_out


def _signature(op: OpOverload) -> list[tuple[str, str]]:
    return [(p.name, p.type) for p in parameters(op) if not p.is_out and p.name not in TENSOR_OPTIONS]


@functools.cache
def _overloads() -> dict[str, list[str]]:
    overloads: dict[str, list[str]] = {}
    for name in _rules:
        short = name.removeprefix("aten::")
        overloads.setdefault(short.partition(".")[0], []).append(short)
    return overloads


@functools.cache
def functional_form(op: OpOverload) -> OpOverload | None:
    """The op with a rule of which `op` is the in-place or `out=` variant."""
    name = base_name(op)
    if op.namespace != "aten" or not (name in _overloads() or name[:-1] in _overloads()):
        return None
    if is_in_place(op) and torch.Tag.inplace_view not in op.tags:
        name = name[:-1]
    elif not any(p.is_out for p in parameters(op)):
        return None
    own = {p.name for p in parameters(op)}
    matches = []
    for candidate in _overloads().get(name, ()):
        overload = getattr(
            getattr(torch.ops.aten, name, None), candidate.partition(".")[2] or "default", None
        )
        if overload is not None and _signature(overload) == _signature(op):
            matches.append(overload)
    # Overloads can differ in a `dtype` argument alone.
    return min(matches, key=lambda match: len(own ^ {p.name for p in parameters(match)}), default=None)


def has_rule(op: OpOverload) -> bool:
    """Whether the op has a rule, so that a front end should pass it on whole. A call may still have none."""
    return rule_for(op) is not None or functional_form(op) is not None
