"""A fragment under construction, and the two kinds of operand in it: tensors' values and Python numbers."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from wick import _native
from wick._ops.dtypes import TORCH_DTYPES, compute_dtype, dtype_code, is_lowered
from wick._ops.lowered import Input, TensorMeta
from wick._ops.symbols import Graph, hint, is_symbolic, larger, pinned, real, word_of

Shape = tuple[int, ...]

_OPS = {name: number for number, name in enumerate(_native.OPS)}
_current = threading.local()
# What `node` does where an operand is complex; complex_primitives.py fills it.
COMPLEX_PRIMITIVES: dict[str, Callable[..., Value]] = {}


class Unsupported(Exception):
    """This call has no lowering: it is invalid, or beyond what the IR can say."""


def need(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(f"needs {what}")


def at_least_one(size: Any) -> Any:
    if type(size) is int:
        return size or 1
    return torch.sym_max(size, 1) if isinstance(size, torch.SymInt) else larger(size, 1)


def row_major(shape: Sequence[int]) -> Shape:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * at_least_one(shape[dim])
    return tuple(strides)


def code(dtype: torch.dtype) -> int:
    number = dtype_code(dtype)
    if number is None:
        raise Unsupported(f"the IR has no {dtype}")
    return number


class Fragment:
    """The graph of one call, and what a front end must know about it.

    A call with symbols has no graph of its own. It adds to its caller's, and `supply` gives its inputs there.
    """

    def __init__(
        self, op_name: str, variable_scalars: bool, graph: Graph, supply: Callable[[Input], int] | None = None
    ) -> None:
        self.op_name = op_name
        self.variable_scalars = variable_scalars
        self.graph = graph
        self._supply = supply
        self.inputs: dict[Input, int] = {}
        self.variable_leaves: set[int] = set()
        self.writes: dict[int, Value] = {}
        self.random_count = 0

    @staticmethod
    def current() -> Fragment:
        fragment: Fragment = _current.fragment
        return fragment

    @contextmanager
    def as_current(self) -> Iterator[None]:
        outer = getattr(_current, "fragment", None)
        _current.fragment = self
        try:
            yield
        finally:
            _current.fragment = outer

    def add(self, op: str, operands: Sequence[int], attributes: Sequence[int]) -> int:
        try:
            return self.graph.add(_OPS[op], operands, attributes)
        except (ValueError, OverflowError) as error:
            raise Unsupported(str(error)) from error

    def input(self, source: Input, shape: Shape = ()) -> int:
        if source not in self.inputs:
            dtype, shape, _ = TensorMeta(source.dtype, shape, ()).stacked()
            self.inputs[source] = (
                self._supply(source)
                if self._supply
                else self.add("input", (), (code(dtype), *shape, *row_major(shape)))
            )
        return self.inputs[source]

    def value(self, node: int) -> Value:
        return Value(node, TORCH_DTYPES[self.graph.dtype(node)], self.graph.shape(node))


def node(op: str, *operands: Value, attributes: Sequence[int] = ()) -> Value:
    """Adds one primitive of src/ir/ops.def to the current fragment."""
    for operand in operands:
        if operand.dtype.is_complex:
            need(op in COMPLEX_PRIMITIVES, f"real operands for {op}")
            return COMPLEX_PRIMITIVES[op](*operands, attributes=attributes)
    fragment = Fragment.current()
    return fragment.value(fragment.add(op, [operand.id for operand in operands], attributes))


def constant(number: float, dtype: torch.dtype, shape: Sequence[int] = ()) -> Value:
    """One value everywhere. It must be exact in `dtype`, unless that is float32."""
    if dtype.is_complex:
        return constant(number, dtype.to_real(), shape).to(dtype)
    word: Any = real(number, dtype == torch.float32) if dtype.is_floating_point else math.trunc(number)
    return node(
        "constant", attributes=(code(dtype), word if is_symbolic([word]) else word_of(hint(word)), *shape)
    )


def joined(real_part: Value, imaginary_part: Value) -> Value:
    """The complex value with these parts, which have one shape. The passes see through it."""
    shape = real_part.shape
    both = node("undefined", attributes=(code(real_part.dtype), 2, *shape))
    for offset, part in ((0, real_part), (real_part.count, imaginary_part)):
        both = node("update", both, part, attributes=(offset, *row_major(shape)))
    return Value(both.id, both.dtype.to_complex(), shape)


def unary(op: str) -> Callable[[Value], Value]:
    return lambda x: node(op, x)


def binary(op: str) -> Callable[[Value, Operand], Value]:
    return lambda x, y: node(op, x, x.peer(y))


def _reflected(op: str) -> Callable[[Value, Operand], Value]:
    return lambda x, y: node(op, x.peer(y), x)


class Value:
    """A tensor's value. Its operators broadcast, and never promote: both sides have one dtype."""

    __slots__ = ("_id", "dtype", "leaf", "shape", "strides")

    def __init__(self, node: int | None, dtype: torch.dtype, shape: Shape) -> None:
        self._id = node
        self.dtype = dtype
        self.shape = shape
        self.strides: Shape | None = None  # eager's, for an argument or an op's result
        self.leaf: int | None = None  # for an argument

    @staticmethod
    def argument(leaf: int, meta: TensorMeta) -> Value:
        if not is_lowered(meta.dtype):
            raise Unsupported(f"Wick lacks {meta.dtype}")
        if len(meta.shape) + meta.dtype.is_complex > _native.MAX_RANK:
            raise Unsupported(f"a tensor has more than {_native.MAX_RANK} dimensions")
        value = Value(None, meta.dtype, tuple(meta.shape))
        value.strides, value.leaf = tuple(meta.strides), leaf
        return value

    @property
    def id(self) -> int:
        # An argument becomes an input when it is first read, so that `copy_` does not depend on its target.
        if self._id is None:
            assert self.leaf is not None
            self._id = Fragment.current().input(Input(self.leaf, self.dtype), self.shape)
        return self._id

    @property
    def meta(self) -> TensorMeta:
        return TensorMeta(self.dtype, self.shape, self.strides or row_major(self.shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def to(self, dtype: torch.dtype) -> Value:
        if dtype == self.dtype:
            return self
        if dtype.is_complex:
            parts = (
                self.parts() if self.dtype.is_complex else (self, constant(0, dtype.to_real(), self.shape))
            )
            return joined(*(part.to(dtype.to_real()) for part in parts))
        if self.dtype.is_complex:
            return self.ne(0) if dtype == torch.bool else self.parts()[0].to(dtype)
        return node("cast", self, attributes=(code(dtype),))

    def stacked(self) -> Value:
        """Of a complex value: the real one that the graph has for it."""
        return Value(self.id, self.dtype.to_real(), (2, *self.shape))

    @staticmethod
    def of_stacked(both: Value) -> Value:
        return Value(both.id, both.dtype.to_complex(), both.shape[1:])

    def parts(self) -> tuple[Value, Value]:
        """Of a complex value: the real one and the imaginary one."""
        both, dtype, window = self.stacked(), self.dtype.to_real(), (*self.shape, *row_major(self.shape))
        first, second = (node("view", both, attributes=(offset, *window)).id for offset in (0, self.count))
        return Value(first, dtype, self.shape), Value(second, dtype, self.shape)

    def widened(self) -> Value:
        return self.to(compute_dtype(self.dtype))

    def peer(self, other: Operand) -> Value:
        """`other` as a value of this one's dtype."""
        if isinstance(other, Value):
            return other
        return other.checked(self.dtype) if isinstance(other, Number) else constant(other, self.dtype)

    __neg__ = unary("neg")
    __abs__ = unary("abs")
    __invert__ = unary("not")
    __add__ = __radd__ = binary("add")
    __sub__ = binary("sub")
    __rsub__ = _reflected("sub")
    __mul__ = __rmul__ = binary("mul")
    __truediv__ = binary("div")  # truncates on integers
    __rtruediv__ = _reflected("div")
    __and__ = binary("and")
    __or__ = binary("or")
    __xor__ = binary("xor")
    __lshift__ = binary("shl")
    __rshift__ = binary("shr")
    __lt__ = binary("lt")
    __le__ = binary("le")
    __gt__ = _reflected("lt")
    __ge__ = _reflected("le")
    eq = binary("eq")
    ne = binary("ne")

    def __bool__(self) -> bool:
        raise TypeError("a value is not known while it is lowered")


class Number:
    """A Python number among a call's arguments.

    With variable scalars it reaches the program as an input. A rule that looks at it must do so through
    `fixed`, `size`, `equals` or `within`, which record what the fragment then assumes.
    """

    __slots__ = ("_leaf", "example", "limits", "symbol")

    def __init__(self, number: Any, leaf: int | None = None) -> None:
        self.symbol: Any = number if is_symbolic([number]) else None
        number = hint(number)
        need(isinstance(number, float) or -(2**63) <= number < 2**63, "an integer that fits int64")
        self.example: float = number  # this call's, for uses that leave no mark on the fragment
        self._leaf = leaf
        self.limits: tuple[float, float] | None = None

    def fixed(self) -> float:
        """The number; the fragment now serves no other."""
        number: float = pinned(self.size())
        return number

    def size(self) -> Any:
        """The number, for a use that shapes the graph. It stays a symbol if it is one."""
        if self._leaf is not None:
            Fragment.current().variable_leaves.discard(self._leaf)
        return self.example if self.symbol is None else self.symbol

    def equals(self, special: float) -> bool:
        """Whether to specialise. The general path must give the same bits, as it may meet `special` later."""
        return self.example == special and self.fixed() == special

    def within(self, low: float, high: float) -> Number:
        """Narrows the numbers that the fragment serves. If this call's is outside, it serves only that."""
        if self.limits is not None:
            low, high = max(low, self.limits[0]), min(high, self.limits[1])
        if low <= (self.example if self.symbol is None else self.symbol) <= high:
            self.limits = (low, high)
        else:
            self.fixed()
        return self

    def to(self, dtype: torch.dtype) -> Value:
        """Converted as eager converts a tensor: out of range, it wraps or becomes infinite."""
        if dtype in (torch.bool, torch.float64):
            carrier = dtype
        elif dtype.is_complex:
            carrier = dtype.to_real()
        elif dtype.is_floating_point:
            carrier = torch.float32
        else:
            carrier = torch.float64 if isinstance(self.example, float) else torch.int64
        if self._leaf is None:
            return constant(bool(self.size()) if dtype == torch.bool else self.size(), carrier).to(dtype)
        fragment = Fragment.current()
        return fragment.value(fragment.input(Input(self._leaf, carrier))).to(dtype)

    def checked(self, dtype: torch.dtype) -> Value:
        """Converted as eager converts a Scalar, which is an error if it overflows."""
        if dtype.to_real() not in (torch.bool, torch.float64):
            info = torch.finfo(dtype) if dtype.to_real().is_floating_point else torch.iinfo(dtype)
            # If eager lets such a number pass, it does something other than convert it.
            need(info.min <= self.example <= info.max or not math.isfinite(self.example), "a number in range")
            self.within(info.min, info.max)
        return self.to(dtype)

    def wrapped(self, dtype: torch.dtype) -> Value:
        """As `checked`, for the ops in which a small negative integer becomes a large uint8."""
        if dtype == torch.uint8 and isinstance(self.example, int) and -255 <= self.example < 0:
            return self.within(-255, -1).to(dtype)
        return self.checked(dtype)


class ComplexNumber(Number):
    """Each part is a number of its own. Only the rules for complex tensors get one."""

    __slots__ = ("_parts",)

    def __init__(self, real_part: Number, imaginary_part: Number) -> None:
        super().__init__(0)
        self._parts = real_part, imaginary_part
        self.example = complex(real_part.example, imaginary_part.example)  # type: ignore[assignment]

    def size(self) -> Any:
        return complex(*(part.size() for part in self._parts))

    def within(self, low: float, high: float) -> Number:
        raise Unsupported("needs a real number")

    def to(self, dtype: torch.dtype) -> Value:
        need(dtype.is_complex, "a complex dtype for a complex number")
        return joined(*(part.to(dtype.to_real()) for part in self._parts))

    def checked(self, dtype: torch.dtype) -> Value:
        need(dtype.is_complex, "a complex dtype for a complex number")
        return joined(*(part.checked(dtype.to_real()) for part in self._parts))


Operand = Value | Number | float
