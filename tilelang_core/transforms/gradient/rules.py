"""The derivatives of scalar operators, and their chain through one expression.

They are torch's, also where a function has a corner. But a gradient of zero stays zero whatever it is multiplied by,
since padding and masks often hold infinities and NaNs that never reach a result.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Container
from typing import NamedTuple

from tilelang_core import ir
from tilelang_core.analysis.dataflow import conjuncts
from tilelang_core.errors import Span
from tilelang_core.ir.expr import APPROXIMATE
from tilelang_core.transforms.gradient.build import both, either
from tilelang_core.transforms.gradient.flow import Underivable, wide

_STEPS = frozenset({"floor", "ceil", "trunc", "round_even", "round_away", "floordiv", "truncdiv"})
"""Their derivative is zero wherever they have one."""


def _call(op: str, *args: ir.Expr) -> ir.Expr:
    return ir.apply(op, *args)


def _over(a: ir.Operand, b: ir.Operand) -> ir.Expr:
    return ir.binary("div", a, b)


def _neg(value: ir.Expr) -> ir.Expr:
    return ir.apply("neg", value)


def _sign(x: ir.Expr) -> ir.Expr:
    return ir.select(x > 0, 1, ir.select(x < 0, -1, ir.Const(0, x.dtype)))


def _share(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return ir.select(ir.equal(a, b), 0.5, ir.Const(1, a.dtype))


_Partials = Callable[..., tuple[ir.Operand, ...]]
_PARTIALS: dict[str, _Partials] = {
    "cast": lambda y, x: (1,),
    "neg": lambda y, x: (-1,),
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (_over(1, b), _neg(_over(1, b))),
    "abs": lambda y, x: (_sign(x),),
    "copysign": lambda y, a, b: (_sign(a) * _sign(y), 0),
    "max": lambda y, a, b: (_share(a, b),) * 2,
    "min": lambda y, a, b: (_share(a, b),) * 2,
    **dict.fromkeys(("floormod", "truncmod", "fmod"), lambda y, a, b: (1, _neg(_call("round_even", _over(a - y, b))))),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y * math.log(2),),
    "exp10": lambda y, x: (y * math.log(10),),
    "log": lambda y, x: (_over(1, x),),
    "log2": lambda y, x: (_over(1 / math.log(2), x),),
    "log10": lambda y, x: (_over(1 / math.log(10), x),),
    "log1p": lambda y, x: (_over(1, x + 1),),
    "sqrt": lambda y, x: (_over(0.5, y),),
    "rsqrt": lambda y, x: (y * y * y * -0.5,),
    "tanh": lambda y, x: (1 - y * y,),
    "sin": lambda y, x: (_call("cos", x),),
    "cos": lambda y, x: (_neg(_call("sin", x)),),
    "erf": lambda y, x: (_call("exp", _neg(x * x)) * (2 / math.sqrt(math.pi)),),
    "tan": lambda y, x: (1 + y * y,),
    "asin": lambda y, x: (_call("rsqrt", 1 - x * x),),
    "acos": lambda y, x: (_neg(_call("rsqrt", 1 - x * x)),),
    "atan": lambda y, x: (_over(1, 1 + x * x),),
    "sinh": lambda y, x: (_call("cosh", x),),
    "cosh": lambda y, x: (_call("sinh", x),),
    "asinh": lambda y, x: (_call("rsqrt", x * x + 1),),
    "acosh": lambda y, x: (_call("rsqrt", x * x - 1),),
    "atanh": lambda y, x: (_over(1, 1 - x * x),),
    "fast_rcp": lambda y, x: (_neg(y),),
    "atan2": lambda y, a, b: (_over(b, a * a + b * b), _neg(_over(a, a * a + b * b))),
    "hypot": lambda y, a, b: (_over(a, y), _over(b, y)),
    "clamp_symmetric": lambda y, a, b: (
        ir.select(_call("abs", a) <= _call("abs", b), _sign(b), 0),
        ir.select(_call("abs", a) <= _call("abs", b), 0, _sign(a)),
    ),
    "fma": lambda y, a, b, c: (b, a, 1),
    "pow": lambda y, a, b: (
        ir.select(ir.equal(b, 0), 0, b * _call("pow", a, b - 1)),
        ir.select(ir.equal(a, 0), 0, y * _call("log", a)),
    ),
}
"""From the result and the operands, the derivative by each operand."""
FROM_RESULT = frozenset({"exp", "exp2", "exp10", "tanh"})
"""Their derivative needs only their result, which is dear to compute again."""
_TIMES_RESULT = frozenset({("div", 1), ("fast_rcp", 0)})
"""These are also multiplied by the result, which comes first: the two factors of `log(1 / b)` would underflow."""
_NEVER_VANISH = frozenset({"cast", "neg", "add", "sub", "mul", "fma", "max", "min"})
"""The others may make something finite of an infinite operand, which then gets a gradient of zero."""


class _Gradient(NamedTuple):
    """It is `value` where `guard` holds, and zero elsewhere. Where `live` fails, `value` is 0, or NaN from 0·∞."""

    guard: ir.Expr
    value: ir.Expr
    may_vanish: bool
    live: ir.Expr = ir.TRUE

    def total(self) -> ir.Expr:
        # Only the NaN is replaced: a second derivative must pass through a gradient that happens to be zero.
        is_sound = ir.TRUE if self.live is ir.TRUE else either(self.live, ir.negate(_call("isnan", self.value)))
        return ir.select(both(self.guard, is_sound), self.value, 0)

    def times(self, factor: ir.Expr) -> _Gradient:
        (value, one), (other, two) = _split(self.value), _split(factor)
        if isinstance(factor, ir.Const) and math.isfinite(factor.value):
            return self._replace(value=_scaled(value, one * factor.value))
        live = both(self.live, ir.binary("ne", self.value, 0)) if self.may_vanish else self.live
        return _Gradient(self.guard, _scaled(self.value * other, two), False, live)


def _split(value: ir.Expr) -> tuple[ir.Expr, float]:
    """Takes off a last constant factor, so that it can be joined with the next."""
    match value:
        case ir.Op("mul", (rest, ir.Const(number))) if 2**-10 < abs(number) < 2**10:
            return rest, number
    return value, 1


def _scaled(value: ir.Expr, number: float) -> ir.Expr:
    return value if number == 1 else _neg(value) if number == -1 else value * ir.Const(number, value.dtype)


def _factored(conditions: list[ir.Expr]) -> tuple[ir.Expr, list[ir.Expr]]:
    """What they all share, and the rest of each."""
    terms = [conjuncts(each) for each in conditions]
    shared = [term for term in terms[0] if all(term in others for others in terms)]
    return ir.all_of(shared), [ir.all_of(term for term in own if term not in shared) for own in terms]


def _summed(gradients: list[_Gradient]) -> _Gradient:
    """What all the conditions share is tested once, outside the sum."""
    guard, guards = _factored([each.guard for each in gradients])
    live, lives = _factored([each.live for each in gradients])
    sums: dict[tuple[ir.Expr, ir.Expr], ir.Expr] = {}
    for gradient, rest in zip(gradients, zip(guards, lives, strict=True), strict=True):
        sums[rest] = sums[rest] + gradient.value if rest in sums else gradient.value
    terms = (_Gradient(own, value, False, own_live).total() for (own, own_live), value in sums.items())
    if any(each is not ir.TRUE for each in lives):
        live = both(live, functools.reduce(either, (both(*rest) for rest in sums)))
    guard = both(guard, functools.reduce(either, dict.fromkeys(guards)))
    return _Gradient(guard, functools.reduce(operator.add, terms), any(each.may_vanish for each in gradients), live)


def operands(expr: ir.Expr) -> tuple[ir.Expr, ...]:
    """Those through which a gradient passes."""
    if not isinstance(expr, ir.Op) or not expr.dtype.is_float or expr.op in _STEPS:
        return ()
    return tuple(arg for arg in expr.args if arg.dtype.is_float)


def active_parts(root: ir.Expr, active: Container[object]) -> list[ir.Expr]:
    """The parts that lie between something active and `root`, each after its operands."""
    found: dict[ir.Expr, bool] = {}
    stack = [root]
    while stack:
        if waiting := [arg for arg in operands(stack[-1]) if arg not in found]:
            stack += waiting
            continue
        part = stack.pop()
        is_source = (part.buffer.storage if isinstance(part, ir.Load) else part) in active and part.dtype.is_float
        found.setdefault(part, is_source or any(found[arg] for arg in operands(part)))
    return [part for part, is_active in found.items() if is_active]


def pull_back(
    root: ir.Expr, seed: ir.Expr, guard: ir.Expr, active: Container[object], span: Span | None
) -> dict[ir.Expr, ir.Expr]:
    """The gradient of each active load and variable in `root`, whose own is `seed` where `guard` holds."""
    parts = active_parts(root, active)
    arriving: dict[ir.Expr, list[_Gradient]] = {part: [] for part in parts}
    arriving.get(root, []).append(_Gradient(guard, ir.cast(seed, wide(root.dtype)), True))
    leaves = {}
    for part in reversed(parts):
        if not arriving[part]:
            continue
        gradient = _summed(arriving[part])
        if not isinstance(part, ir.Op):
            leaves[part] = gradient.total()
            continue
        for position, arg in enumerate(part.args):
            if arg in arriving and (passed := _through(part, position, gradient, span)):
                arriving[arg].append(passed._replace(value=ir.cast(passed.value, wide(arg.dtype))))
    return leaves


def _through(part: ir.Op, position: int, gradient: _Gradient, span: Span | None) -> _Gradient | None:
    if part.op == "select":
        test = part.args[0] if position == 1 else ir.negate(part.args[0])
        return gradient._replace(guard=both(gradient.guard, test))
    op = part.op.split("_")[1] if part.op.startswith("ieee_") else APPROXIMATE.get(part.op, part.op)
    if op not in _PARTIALS:
        raise Underivable(f"`{part.op}` has no derivative", span)
    dtype = wide(part.dtype)
    args = [ir.cast(arg, dtype) for arg in part.args]
    if op in ("max", "min"):
        own, other = args[position], args[1 - position]
        wins = own >= other if op == "max" else own <= other
        wins = wins if isinstance(other, ir.Const) else either(wins, ir.apply("isnan", other))
        gradient = gradient._replace(guard=both(gradient.guard, wins))
    exact = ir.apply(op if op in ir.ARITY else part.op, *args, dtype=dtype)
    factor = ir.as_expr(_PARTIALS[op](exact, *args)[position], dtype)
    if isinstance(factor, ir.Const) and factor.value == 0:
        return None
    if op == "div" and position == 0 and isinstance(args[1], ir.Const) and args[1].value:
        return gradient._replace(value=_over(gradient.value, args[1]))
    result = (gradient.times(exact) if (op, position) in _TIMES_RESULT else gradient).times(factor)
    return result if op in _NEVER_VANISH else result._replace(may_vanish=True)
