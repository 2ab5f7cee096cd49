"""Buffers and side-effect-free expressions.

Variables and buffers are distinct objects whatever their names. Every other expression is interned, so equal
expressions are one object, and `==`, `is` and hashing cost nothing.
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from tilelang_core.errors import CompilerBug, Span
from tilelang_core.ir.dtypes import BFLOAT16, BOOL, FLOAT16, HANDLE, INT32, INT64, DType

if TYPE_CHECKING:
    from tilelang_core.ir.lowered import Ring
    from tilelang_core.layout import Layout

GLOBAL = "global"
"""The memory of tensors."""
SHARED = "shared"
"""The on-chip memory that a block's threads share."""
FRAGMENT = "fragment"
"""The registers of a block's threads, holding one tile between them."""
LOCAL = "local"
"""One thread's own registers."""

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
PREDICATES = COMPARISONS | {"isnan", "isinf", "isfinite"}
_UNARY = "neg abs not bitnot popcount clz ffs cast reinterpret ordinal isnan isinf isfinite"
_MATH = "exp exp2 exp10 log log2 log10 log1p sqrt rsqrt tanh sin cos erf floor ceil trunc round_even round_away"
_BINARY = "add sub mul div floordiv floormod truncdiv truncmod min max pow copysign and or bitand bitor bitxor shl shr"
_RARE = "tan asin acos atan sinh cosh asinh acosh atanh fast_rcp"
_RARE_BINARY = "atan2 hypot fmod clamp_symmetric"
_ROUNDED = {"add": 2, "sub": 2, "mul": 2, "div": 2, "sqrt": 1, "fma": 3}
APPROXIMATE = {f"fast_{op}": op for op in ("exp", "exp10", "log", "log2", "log10", "sin", "cos", "tan")}
"""The operators for a chip's quickest form of a function of float32, each with that function."""
PACKED = {
    f"{name}_{dtype}x2": ("ieee_fma_rn" if name == "fma" else name, dtype)
    for name in ("add", "sub", "mul", "fma", "min", "max")
    for dtype in (FLOAT16, BFLOAT16)
}
"""The operators on uint32 words that hold two floats, each with what it does to both, and their type."""
_CHECKED = [f"checked_{op}" for op in ("floordiv", "floormod", "truncdiv", "truncmod", "shl", "shr")]
ARITY = {
    **dict.fromkeys([*_UNARY.split(), *_MATH.split(), *_RARE.split(), *APPROXIMATE, "checked_abs"], 1),
    **dict.fromkeys([*_BINARY.split(), *_RARE_BINARY.split(), *COMPARISONS, *_CHECKED], 2),
    **{f"ieee_{op}_{mode}": count for op, count in _ROUNDED.items() for mode in ("rn", "rz", "ru", "rd")},
    **{name: 3 if op == "ieee_fma_rn" else 2 for name, (op, _) in PACKED.items()},
    "ieee_rsqrt_rn": 1,
    "select": 3,
}
"""Every operator. Operands share one type, apart from the condition of `select`.

`select`, `and` and `or` evaluate only the operands they need. `div` is for floats. `min` and `max` skip a NaN.
`cast` truncates to integers, rounds to nearest even between floats, and saturates to floats of 8 bits or fewer.
`ordinal` gives a float32 or float64 as a signed integer of its width, in the same order, with one zero and one NaN,
which is the largest. Lowering expands it.
`clz` and `ffs` take uint32 or uint64. A printer needs no spelling for an operator that `in_other_terms` knows.

Integers wrap. Dividing one by zero gives zero, and a shift by a count outside its width moves every bit out. In a
lowered kernel, what C leaves undefined reaches only the `checked_` operators, which mean the same as the plain ones.
"""


class Expr:
    """A value. The operators build folded expressions; they are for passes, and know no promotion rules."""

    __slots__ = ("__weakref__", "dtype")
    dtype: DType
    """The type of the value."""

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value at compile time")

    def __repr__(self) -> str:
        from tilelang_core.ir.printer import show

        return show(self)

    def __add__(self, other: Operand) -> Expr:
        return binary("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return binary("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return binary("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return binary("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return binary("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return binary("mul", other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return binary("floordiv", self, other)

    def __mod__(self, other: Operand) -> Expr:
        return binary("floormod", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return binary("bitxor", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return binary("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return binary("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return binary("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return binary("le", other, self)


Operand = Expr | int | float
_E = TypeVar("_E", bound=Expr)
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_interning = threading.Lock()


def _intern(cls: type[_E], key: tuple[Any, ...], **fields: Any) -> _E:
    with _interning:
        node: _E | None = _interned.get(key)
        if node is None:
            node = _interned[key] = object.__new__(cls)
            for name, value in fields.items():
                setattr(node, name, value)
    return node


class Const(Expr):
    """A constant: the nearest that `dtype` has to `value`."""

    __slots__ = ("value",)
    __match_args__ = ("value",)
    value: Any
    """As a Python number."""

    def __new__(cls, value: float, dtype: DType = INT32) -> Const:
        value = dtype.nearest(value)
        # The text tells 0.0 from -0.0, and makes NaN equal to itself.
        return _intern(cls, (cls, repr(value) if dtype.is_float else value, dtype), value=value, dtype=dtype)

    def __int__(self) -> int:
        return int(self.value)


class Var(Expr):
    """An immutable value, bound in exactly one place: a parameter, a dynamic size, an index, a `Let` or a result."""

    __slots__ = ("name",)

    def __init__(self, name: str, dtype: DType = INT32) -> None:
        self.name, self.dtype = name, dtype


class Op(Expr):
    """An operator of `ARITY`. Build one with `apply`, `binary`, `cast` or `select`, which fold constants."""

    __slots__ = ("args", "op")
    __match_args__ = ("op", "args")
    op: str
    """The operator's name."""
    args: tuple[Expr, ...]
    """Its operands."""

    def __new__(cls, op: str, args: tuple[Expr, ...], dtype: DType) -> Op:
        return _intern(cls, (op, args, dtype), op=op, args=args, dtype=dtype)


class Load(Expr):
    """One element. Until lowering, a global element outside its tensor's shape reads as the safe value."""

    __slots__ = ("buffer", "indices")
    __match_args__ = ("buffer", "indices")
    buffer: Buffer
    """What is read."""
    indices: tuple[Expr, ...]
    """One for each dimension of the buffer."""

    def __new__(cls, buffer: Buffer, indices: tuple[Expr, ...]) -> Load:
        return _intern(cls, (cls, buffer, indices), buffer=buffer, indices=indices, dtype=buffer.dtype)


Mode = Literal["r", "w", "rw"]
"""Whether the user of an address reads, writes or does both."""


class Address(Expr):
    """A pointer to an element. `mode` and `count` say what its user does to the elements from there on."""

    __slots__ = ("buffer", "count", "indices", "mode")
    __match_args__ = ("buffer", "indices")
    buffer: Buffer
    """What it points into."""
    indices: tuple[Expr, ...]
    """One for each dimension of the buffer."""
    mode: Mode
    count: int | None
    """How many adjacent elements are used, if that is known."""

    def __new__(cls, buffer: Buffer, indices: tuple[Expr, ...], mode: Mode = "rw", count: int | None = None) -> Address:
        key = (cls, buffer, indices, mode, count)
        return _intern(cls, key, buffer=buffer, indices=indices, mode=mode, count=count, dtype=HANDLE)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Buffer:
    """An array. Buffers need no declaration: one lives from its first use to its last.

    Fragments and local buffers start at zero. A mutable variable is a local buffer of shape `()`.
    """

    name: str
    shape: tuple[Expr, ...]
    dtype: DType
    memory: str
    """`GLOBAL`, `SHARED`, `FRAGMENT`, `LOCAL`, or a memory that the target names."""
    strides: tuple[Expr, ...] | None = None
    """In elements; `None` is dense row-major."""
    base: Buffer | None = None
    """The buffer whose bytes this one views, from the first. It is not itself a view."""
    pointer: Expr | None = None
    """For a global tensor that is no parameter: its address, as an int64 variable."""
    _: KW_ONLY
    span: Span | None = None
    holds_signals: bool = False
    """It is the state of an author's channel. Its uses need no ordering, and no other buffer may have its bytes."""
    held_by_engine: bool = False
    """Its author wants it in the memory of the chip's matrix engine. In traced IR it is a shared tile."""
    wants_swizzle: bool = False
    """Its author gave it a stock swizzle, and counts on that to spread a column over the banks."""

    # The passes decide the rest. A buffer never changes, so a decision replaces it: see `replace_buffers`.
    layout: Layout | None = None
    """Where each element of a fragment is held, or of an addressed buffer that is not row-major."""
    ring: Ring | None = None
    """If set, there is a version of the buffer for each of the ring's slots."""
    ahead: int = 0
    """Which version this is: so many slots past the ring's current one."""
    alignment: int = 1
    """The bytes that must divide its address on the chip, beyond what its memory and its layout ask."""
    scratch: bool = False
    """A pass added it, and its contents never outlast the block of statements that uses it."""
    workspace: bool = False
    """A pass added it in global memory, so each call must allocate it."""
    replayed: bool = False
    """It is a variable that several roles need, and each keeps its own up to date."""
    per_warp: Layout | None = None
    """If set, each warp touches only the rows that it holds in this layout."""
    safe_value: Expr | None = None
    """What reads outside it give, if a pass made it from a tensor that has such a value."""
    cloned_from: Buffer | None = None
    demoted: bool = False
    """Its author made it a fragment, and so does not order the threads' accesses to it."""
    _registers: Buffer | None = field(default=None, init=False)

    def __repr__(self) -> str:
        return f"{self.name}: {self.memory} {self.dtype}{list(self.shape)}"

    def __getitem__(self, indices: Expr | int | Sequence[Expr | int]) -> Load:
        return Load(self, as_exprs(indices if isinstance(indices, Sequence) else (indices,)))

    @property
    def original(self) -> Buffer:
        # The launch's fields know a tensor as this, however often `clone` has made it again.
        return self.cloned_from or self

    @property
    def storage(self) -> Buffer:
        """The buffer that owns its bytes: `base`, or itself."""
        return self.base or self

    @property
    def held(self) -> Layout:
        """The layout of a fragment that has been given one."""
        if self.layout is None:
            raise CompilerBug(f"{self.name} has no layout", self.span)
        return self.layout

    @property
    def registers(self) -> Buffer:
        """One thread's slots of a fragment, as a view of it."""
        if self._registers is None:
            slots = Buffer(self.name, as_exprs([self.held.slots]), self.dtype, LOCAL, base=self)
            object.__setattr__(self, "_registers", slots)
            return slots
        return self._registers

    @property
    def versions(self) -> int:
        """How many versions its ring gives it, or 1."""
        return self.ring.slots if self.ring else 1

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape, which must be constant."""
        return as_ints(self.shape)

    @property
    def size(self) -> Expr:
        """The number of its elements."""
        return product(self.shape)

    @property
    def steps(self) -> tuple[Expr, ...]:
        """The strides, given or dense."""
        return self.strides or tuple(product(self.shape[axis + 1 :]) for axis in range(len(self.shape)))


TRUE = Const(True, BOOL)
"""The condition that always holds. Constants are interned, so test for one with `is`."""
FALSE = Const(False, BOOL)
"""The condition that never holds."""
ZERO = Const(0)
"""0 as an int32."""
ONE = Const(1)
"""1 as an int32."""


def as_expr(value: Operand, dtype: DType | None = None) -> Expr:
    """An expression as it is, or a Python number as a constant: of `dtype`, or else bool, int32 or int64."""
    if isinstance(value, Expr):
        return value
    if dtype is None or (dtype == INT32 and not INT32.lowest <= value <= INT32.largest):
        dtype = BOOL if isinstance(value, bool) else INT32 if INT32.lowest <= value <= INT32.largest else INT64
    return Const(value, dtype)


def as_exprs(values: Iterable[Operand]) -> tuple[Expr, ...]:
    """`as_expr` of each."""
    return tuple(map(as_expr, values))


def as_int(value: Expr) -> int | None:
    """The value of an integer constant."""
    return int(value.value) if isinstance(value, Const) and not value.dtype.is_float else None


def as_ints(values: Sequence[Expr]) -> tuple[int, ...]:
    """The values of constants. Any other expression is a `ValueError`."""
    constants = tuple(value.value for value in values if isinstance(value, Const))
    if len(constants) != len(values):
        raise ValueError(f"{list(values)} is not constant")
    return constants


def is_constant(values: Iterable[Expr]) -> bool:
    """Whether all are constants."""
    return all(isinstance(value, Const) for value in values)


def _truncdiv(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


INTEGER_OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "neg", "abs", *COMPARISONS)},
    "floormod": operator.mod,
    "truncdiv": _truncdiv,
    "truncmod": lambda a, b: a - _truncdiv(a, b) * b,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "bitand": operator.and_,
    "bitor": operator.or_,
    "bitxor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
}
"""What operators mean on Python integers."""


def apply(op: str, *args: Expr, dtype: DType | None = None) -> Expr:
    """`op(*args)`, folded where integer or logical operands allow. Only `cast` and `reinterpret` take `dtype`."""
    if op == "ordinal":
        return Op(op, args, INT64 if args[0].dtype.bits > 32 else INT32)
    dtype = dtype or (BOOL if op in PREDICATES else args[-1].dtype)
    first = args[0]
    if op in ("cast", "reinterpret") and first.dtype == dtype:
        return first
    if op == "cast" and isinstance(first, Const) and (dtype.is_float or not first.dtype.is_float):
        return Const(first.value, dtype)
    if (
        op == "cast"
        and isinstance(first, Op)
        and (first.op, first.dtype, first.args[0].dtype) == ("cast", INT64, INT32)
    ):
        return first.args[0] if dtype == INT32 else Op(op, args, dtype)
    if op == "neg" and isinstance(first, Const):
        return Const(-first.value, dtype)
    if op == "select" and (isinstance(first, Const) or args[1] is args[2]):
        return args[2] if first is FALSE else args[1]
    if op in INTEGER_OPS and not first.dtype.is_float and (folded := _fold(op, args, dtype)) is not None:
        return folded
    return Op(op, args, dtype)


def _fold(op: str, args: tuple[Expr, ...], dtype: DType) -> Expr | None:
    a, b = args[0], args[-1]
    left, right = as_int(a), as_int(b)
    if left is not None and right is not None:
        undefined = (right == 0 and op.endswith(("div", "mod"))) or (op in ("shl", "shr") and not 0 <= right < 64)
        return None if undefined else Const(INTEGER_OPS[op](*as_ints(args)), dtype)
    match op, left, right:
        case (("add" | "sub" | "bitor" | "bitxor" | "shl" | "shr" | "or"), _, 0) | ("mul" | "and", 0, _):
            return a
        case (("mul" | "floordiv" | "truncdiv" | "and"), _, 1) | ("or", 1, _):
            return a
        case (("add" | "bitor" | "bitxor" | "or"), 0, _) | ("mul" | "and", 1, _) | ("mul" | "and", _, 0) | ("or", _, 1):
            return b
        case ("floormod" | "truncmod", _, 1):
            return Const(0, dtype)
    return None


def binary(op: str, a: Operand, b: Operand) -> Expr:
    """A Python number takes the other operand's type, and the narrower of two types is converted."""
    left = as_expr(a, b.dtype if isinstance(b, Expr) else None)
    right = as_expr(b, left.dtype)
    dtype = left.dtype if left.dtype.bits >= right.dtype.bits else right.dtype
    return apply(op, cast(left, dtype), cast(right, dtype))


def cast(value: Expr, dtype: DType) -> Expr:
    """`value` converted to `dtype`."""
    return apply("cast", value, dtype=dtype)


def select(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    """`chosen` where `condition` holds, else `otherwise`. Only that one is evaluated."""
    chosen = as_expr(chosen, otherwise.dtype if isinstance(otherwise, Expr) else None)
    return apply("select", condition, chosen, as_expr(otherwise, chosen.dtype))


def equal(a: Operand, b: Operand) -> Expr:
    """The condition `a == b`. Python's own `==` tests whether they are the same expression."""
    return binary("eq", a, b)


def negate(condition: Expr) -> Expr:
    """The condition `not condition`."""
    return apply("not", condition)


def minimum(a: Operand, b: Operand) -> Expr:
    """The smaller of two values."""
    return binary("min", a, b)


def ceildiv(a: Expr, b: Expr | int) -> Expr:
    """`a / b` rounded up, for a positive `b`."""
    return (a + (b - 1)) // b


def all_of(conditions: Iterable[Expr]) -> Expr:
    """The conjunction, which is `TRUE` for no conditions."""
    result: Expr = TRUE
    for condition in dict.fromkeys(conditions):
        result = apply("and", result, condition)
    return result


def total(terms: Iterable[Expr | int]) -> Expr:
    """The sum, which is `ZERO` for no terms."""
    return as_expr(sum(terms))


def product(factors: Iterable[Expr | int]) -> Expr:
    """The product. Constants are multiplied exactly, so a size of 2**31 or more becomes int64."""
    constant, result = 1, as_expr(1)
    for factor in as_exprs(factors):
        if isinstance(factor, Const):
            constant *= factor.value
        else:
            result = result * factor
    return result * constant


def flatten(indices: Sequence[Expr], shape: Sequence[Expr | int]) -> Expr:
    """The row-major position of `indices`."""
    return total(index * product(shape[axis + 1 :]) for axis, index in enumerate(indices))


def unflatten(position: Expr, shape: Sequence[Expr | int]) -> tuple[Expr, ...]:
    """The indices at a row-major position. The first is not wrapped, so a position past the end stays past it."""
    quotients = [position // product(shape[axis + 1 :]) for axis in range(len(shape))]
    return tuple(quotient % shape[axis] if axis else quotient for axis, quotient in enumerate(quotients))
