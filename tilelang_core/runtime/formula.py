"""Expressions that the host evaluates at a call, as JSON: a number, a name, or `[operator, *operands]`.

Integers are unbounded. A formula becomes Python only through the table here, so a stored plan cannot carry code.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from pydantic import JsonValue

from tilelang_core import ir
from tilelang_core.errors import Span, UnsupportedError

Formula = JsonValue

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "floormod": "%", "pow": "**"},
    **{"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "and", "or": "or"},
    **{"bitand": "&", "bitor": "|", "bitxor": "^", "shl": "<<", "shr": ">>"},
}
FUNCTIONS: dict[str, Any] = {
    **{name: ir.INTEGER_OPS[name] for name in ("min", "max", "abs", "truncdiv", "truncmod")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt", "exp", "log", "log2", "log10")},
    **{f"to_{name}": dtype.nearest for name, dtype in ir.DTYPES.items()},
    "exp2": lambda power: 2.0**power,
    "round_even": round,
}
_TEMPLATES = {
    **{op: f"({{}} {symbol} {{}})" for op, symbol in _INFIX.items()},
    **{"neg": "(-{})", "bitnot": "(~{})", "not": "(not {})", "select": "({1} if {0} else {2})"},
}


def formula_of(expr: ir.Expr, names: Mapping[Any, str], span: Span | None) -> Formula:
    match expr:
        case ir.Const(value) if math.isfinite(value):
            return value if expr.dtype.is_float else int(value)
        case ir.Var() if expr in names:
            return names[expr]
        case ir.Op("cast", (source,)):
            operand = formula_of(source, names, span)
            keeps_value = source.dtype.is_integer and expr.dtype.is_integer and expr.dtype.bits >= 32
            return operand if keeps_value else [f"to_{expr.dtype}", operand]
        case ir.Op(op, args) if op in _TEMPLATES or op in FUNCTIONS:
            applied: Formula = [op, *(formula_of(arg, names, span) for arg in args)]
            return [f"to_{expr.dtype}", applied] if expr.dtype.is_float else applied
    raise UnsupportedError(
        f"`{expr}` is needed before the launch, but the host cannot compute it",
        span,
        "build grids and shapes from constants, dynamic sizes and scalar parameters",
    )


def python(formula: Formula, names: Mapping[str, str]) -> str:
    """The formula as an expression over `FUNCTIONS`, with each name replaced by its entry in `names`."""
    match formula:
        case int() | float():
            return repr(formula) if formula >= 0 else f"({formula!r})"
        case str():
            return names[formula]
        case [str(op), *operands] if op in _TEMPLATES or op in FUNCTIONS:
            texts = [python(operand, names) for operand in operands]
            return _TEMPLATES[op].format(*texts) if op in _TEMPLATES else f"{op}({', '.join(texts)})"
    raise ValueError(f"{formula!r} is not a formula")


def expression(formula: Formula, variables: Mapping[str, ir.Var]) -> ir.Expr:
    """The inverse of `formula_of`."""
    match formula:
        case int() | float():
            return ir.as_expr(formula)
        case str():
            return variables[formula]
        case [str(op), *operands]:
            args = [expression(operand, variables) for operand in operands]
            if op.startswith("to_"):
                return ir.cast(args[0], ir.as_dtype(op.removeprefix("to_")))
            return ir.binary(op, *args) if len(args) == 2 else ir.apply(op, *args)
    raise ValueError(f"{formula!r} is not a formula")


def names_in(formula: Formula) -> set[str]:
    if isinstance(formula, list):
        return {name for operand in formula[1:] for name in names_in(operand)}
    return {formula} if isinstance(formula, str) else set()


def is_linear(formula: Formula, name: str) -> bool:
    if not isinstance(formula, list) or name not in names_in(formula):
        return True
    op, *operands = formula
    varying = [operand for operand in operands if name in names_in(operand)]
    combines_linearly = op in ("add", "sub", "neg") or (op == "mul" and len(varying) == 1)
    return combines_linearly and all(is_linear(operand, name) for operand in varying)
