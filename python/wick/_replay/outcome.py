"""The statements that make a call's results and its changes to Python's state, once the plan has run."""

import types
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from wick import _native
from wick import _torch_private as private
from wick._device.identity import is_device
from wick._ops import dtype_code
from wick._replay.host import Host
from wick._replay.numbers import Number, plain
from wick._replay.objects import MISSING, fields_of, is_atom, is_plain_class, slots_of
from wick._replay.script import Refusal, Symbol, Word
from wick._replay.state import Change, GivenTensor, State


def _view_of(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], distance: int) -> Tensor:
    return tensor.detach().as_strided(shape, strides, tensor.storage_offset() + distance)


def _sparse_tensor(indices: Tensor, values: Tensor, shape: torch.Size, is_coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False, is_coalesced=is_coalesced)


def _instance(kind: Any, base: Any, items: Any, fields: Any, slots: Any) -> object:
    """Without any code of the class's own, which the traced call has accounted for."""
    made = base.__new__(kind, items) if base is tuple else base.__new__(kind)
    for item in () if base is tuple else items:
        base.append(made, item) if base is list else base.__setitem__(made, *item)
    if fields:
        vars(made).update(fields)
    for name, value in slots:
        object.__setattr__(made, name, value)
    return made


def graph_of(roots: Sequence[Any]) -> set[Any]:
    """Autograd's nodes from these on."""
    found, stack = set(), [root for root in roots if root is not None]
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += [following for following, _ in node.next_functions if following is not None]
    return found


class Outcome:
    def __init__(self, state: State, host: Host, registers: list[Symbol], spent: set[Any]) -> None:
        """`registers` are the tensors that the tape was given; `spent`, the nodes that backward has freed."""
        self._state, self._host, self._script, self._tape = state, host, host.script, host.tape
        self._registers, self._spent = registers, spent
        self.new_tensors: list[list[int]] = []  # statements for before the plan runs
        self.words: list[int] = []
        self.results: dict[int, Symbol] = {}  # by the tape's region
        self.copies: dict[int, Symbol] = {}  # by the tape's entry
        self._made: dict[int, Symbol | None] = {}  # by id; None while it is being made
        self._effects: list[int] = []
        self._used: set[int] = set()
        self._replaced: list[tuple[Symbol, Symbol]] = []  # new gradients, and the old ones

    def _call(self, value: object, callee: object, *operands: int) -> Symbol:
        return self._script.call(self.words, value, callee, *operands)

    def _tuple(self, operands: Sequence[int]) -> Symbol:
        symbol = self._script.symbol(None)
        self.words += (Word.TUPLE, symbol, len(operands), *operands)
        return symbol

    def _pairs(self, items: Any) -> Symbol:
        return self._tuple([self._tuple([self.operand(key), self.operand(value)]) for key, value in items])

    def operand(self, value: Any) -> int:
        symbol = self._host.symbol_for(value) or self._state.symbols.get(id(value))
        if symbol is not None:
            self._used.add(symbol)
            return symbol
        kind = type(value)
        if (
            kind is Number
            or is_atom(value)
            or issubclass(kind, type | types.ModuleType | types.BuiltinFunctionType)
        ):
            return self._script.constant(plain(value))
        if id(value) in self._made and self._made[id(value)] is None:
            raise Refusal("it makes objects that refer to each other")
        if id(value) not in self._made:
            self._made[id(value)] = None
            self._made[id(value)] = made = (
                self._tensor(value) if issubclass(kind, Tensor) else self._container(value)
            )
            made.value = value  # so that its id stays its own
        return self._made[id(value)]  # type: ignore[return-value]

    def _container(self, value: Any) -> Symbol:
        kind = type(value)
        if kind is dict:
            return self._call(value, dict, self._pairs(value.items()))
        if kind in (tuple, list) or kind.__module__ == "torch.return_types":
            items = self._tuple([*map(self.operand, value)])
            return items if kind is tuple else self._call(value, kind, items)
        if not is_plain_class(kind) or hasattr(kind, "default_factory") or isinstance(value, torch.nn.Module):
            raise Refusal(f"it returns or keeps a new {kind.__name__}, which a replay cannot make")
        base = next(
            base
            for base in (OrderedDict, dict, list, tuple, types.SimpleNamespace, object)
            if issubclass(kind, base)
        )
        if isinstance(value, dict):
            items = self._pairs(base.items(value))  # type: ignore[attr-defined]
        else:
            items = self._tuple([*map(self.operand, value)] if base in (list, tuple) else [])
        slots = [(name, getattr(value, name)) for name in slots_of(kind) if hasattr(value, name)]
        parts = items, self._pairs((fields_of(value) or {}).items()), self._pairs(slots)
        return self._call(value, _instance, self._script.constant(kind), self._script.constant(base), *parts)

    def _new_tensor(
        self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], index: int
    ) -> Symbol:
        symbol, code = self._script.symbol(None), dtype_code(dtype)
        assert code is not None
        self.new_tensors.append([Word.NEW_TENSOR, symbol, -1, index, code, len(shape), *shape, *strides])
        return symbol

    def copy_of(self, entry: int, like: Tensor) -> Symbol:
        self.copies[entry] = self._new_tensor(like.dtype, like.shape, like.stride(), 0)
        return self.copies[entry]

    def _tensor(self, tensor: Tensor) -> Symbol:
        if tensor.grad_fn is not None and self._spent.isdisjoint(graph_of([tensor.grad_fn])):
            raise Refusal(
                "it returns or keeps a tensor that backward could go through; use no_grad() or .detach()"
            )
        if type(tensor) is not Tensor or vars(tensor) or (tensor.is_leaf and tensor.grad is not None):
            raise Refusal("it returns or keeps a new parameter, subclass or tensor with a gradient")
        if tensor.layout != torch.strided:
            made = self._sparse_tensor(tensor)
        elif tensor.is_cpu:
            made = self._call(tensor, Tensor.clone, self._host.constant_tensor(tensor.detach()))
        else:
            made = self._device_tensor(tensor)
        return (
            self._call(tensor, Tensor.requires_grad_, made)
            if tensor.is_leaf and tensor.requires_grad
            else made
        )

    def _sparse_tensor(self, tensor: Tensor) -> Symbol:
        if not tensor.is_sparse:
            raise Refusal("it returns or keeps a sparse tensor that is not in COO format")
        parts = [self._device_tensor(part) for part in private.sparse_parts(tensor)]
        constants = map(self._script.constant, (tensor.shape, tensor.is_coalesced()))
        return self._call(tensor, _sparse_tensor, *parts, *constants)

    def _device_tensor(self, tensor: Tensor) -> Symbol:
        place = self._tape.locate(tensor) if is_device(tensor.device) else None
        if place is None or tensor.is_neg() or tensor.is_conj():
            raise Refusal("it returns or keeps a tensor that a replay cannot make")
        if tensor.is_complex():
            parts = self._device_tensor(torch.view_as_real(tensor.detach()))
            return self._call(tensor, torch.view_as_complex, parts)
        (region, distance), size = place, tensor.element_size()
        geometry = tensor.dtype, tensor.shape, tensor.stride(), tensor.device.index
        if region < 0:
            return self._new_tensor(*geometry)
        given, byte_count, *_ = self._tape.regions()[region]
        extent = size * (
            1 + sum((count - 1) * stride for count, stride in zip(tensor.shape, tensor.stride(), strict=True))
        )
        if given < 0 and region not in self.results:
            is_whole = extent == byte_count
            base = (
                self._new_tensor(*geometry)
                if is_whole
                else self._new_tensor(tensor.dtype, (-(-byte_count // size),), (1,), geometry[3])
            )
            self.results[region], base.value = base, tensor
            if is_whole:
                return base
        base = self._registers[given] if given >= 0 else self.results[region]
        if base.value.dtype != tensor.dtype:
            raise Refusal("it returns or keeps a view of another dtype")
        self._used.add(base)
        constants = map(self._script.constant, (tuple(tensor.shape), tensor.stride(), distance // size))
        return self._call(tensor, _view_of, base, *constants)

    def _effect(self, callee: Callable[..., Any], *operands: int) -> None:
        self._script.call(self._effects, None, callee, *operands)

    def _assign(self, given: GivenTensor, name: str, value: int, old: int | None = None) -> None:
        old = self._script.constant(MISSING) if old is None else old
        self._effects += (Word.ASSIGN, given.symbol, self._script.constant(name), value, old)

    def _change_tensor(self, given: GivenTensor) -> None:
        tensor = given.symbol.value
        hooks = tuple(getattr(tensor, name) for name in private.TENSOR_HOOKS)
        if tensor.grad_fn is not given.grad_fn or any(
            new and new is not old for new, old in zip(hooks, given.hooks, strict=True)
        ):
            raise Refusal(f"it changes the history or the hooks of `{given.path}`")
        has_moved = tensor.untyped_storage() is not given.storage
        if not has_moved and (_native.replay_describe(tensor), tensor.storage_offset()) != (
            given.words,
            given.offset,
        ):
            raise Refusal(f"it changes the shape of `{given.path}`")
        if tensor.is_cpu and (
            has_moved
            or not (private.version_if_any(tensor) == given.version or self._host.is_changed(given.symbol))
        ):
            raise Refusal(f"it changes the CPU tensor `{given.path}` where a replay cannot follow")
        if has_moved:
            self._assign(given, "data", self._device_tensor(tensor))
        if tensor.requires_grad != given.requires_grad:
            self._assign(given, "requires_grad", self._script.constant(tensor.requires_grad))
        if given.grad_fn is None and (grad := tensor.grad) is not given.grad:
            old = None if given.grad is None else self._state.symbols[id(given.grad)]
            new = self.operand(grad)
            self._assign(given, "grad", new, old)
            if old is not None and type(new) is Symbol:
                self._replaced.append((new, old))

    def _reuse_gradients(self) -> None:
        """Those that nothing here has a use for. The script finds out whether the program has."""
        statements = {statement[1]: statement for statement in self.new_tensors}
        given = {each.symbol: each for each in self._state.tensors}
        for new, old in self._replaced:
            was = given.get(old)
            if (
                was
                and new in statements
                and old not in self._used
                and was.words == _native.replay_describe(new.value)
                and not was.requires_grad
                and was.offset == 0
            ):
                statements[new][2] = old
                self._used.add(old)

    def _written(self) -> list[Symbol]:
        """The versions alone would not do, since all views of one tensor share theirs."""
        changed = [
            each.symbol
            for each in self._state.tensors
            if private.version_if_any(each.symbol.value) != each.version
        ]
        places = [self._tape.locate(symbol.value) for symbol in changed]
        regions = self._tape.regions()
        return [
            symbol
            for symbol, place in zip(changed, places, strict=True)
            if place and place[0] >= 0 and regions[place[0]][3]
        ]

    def finish(self, result: object, changes: list[Change]) -> None:
        returned = self.operand(result)
        for holder, key, value in changes:
            index = self._script.constant(key) if type(key) is slice else self.operand(key)
            if value is MISSING:
                self._effect(holder.access.remove, holder.operand, index)
            else:
                self._effect(holder.access.put, holder.operand, index, self.operand(value))
        for log, items in self._state.appended():
            self._effect(list.extend, log, self._tuple([*map(self.operand, items)]))
        for given in self._state.tensors:
            self._change_tensor(given)
        self._reuse_gradients()
        if written := self._written():
            self._effect(private.increment_versions, self._tuple(written))
        self.words += (*self._effects, Word.RETURN, returned)
