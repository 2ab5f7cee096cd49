"""Tests a condition on indices for all points of a loop at once, at the corner where it is nearest to failing."""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.passes.context import Context


def everywhere(ctx: Context, loop: ir.Parallel, condition: ir.Expr, truth: bool) -> ir.Expr:
    """A test that passes only if `condition` equals `truth` at every point of the loop."""
    if ir.vars_in(condition).isdisjoint(loop.vars):
        return condition if truth else ir.negate(condition)
    match condition:
        case ir.Op("not", (inner,)):
            return everywhere(ctx, loop, inner, not truth)
        case ir.Op("and" | "or" as op, terms):
            needs_all = (op == "and") == truth
            return ir.apply("and" if needs_all else "or", *(everywhere(ctx, loop, term, truth) for term in terms))
        case ir.Op("lt" | "le" as op, (left, right)) if left.dtype in (ir.INT32, ir.INT64):
            if truth:
                return _at_worst_corner(ctx, loop, op, left, right)
            return _at_worst_corner(ctx, loop, "le" if op == "lt" else "lt", right, left)
    return ir.FALSE


def _at_worst_corner(ctx: Context, loop: ir.Parallel, op: str, left: ir.Expr, right: ir.Expr) -> ir.Expr:
    """The comparison where `left` is largest against `right`, together with tests that neither wraps in the loop."""
    extents = dict(zip(loop.vars, loop.extents, strict=True))
    corner: dict[ir.Var, ir.Expr] = {}
    for var, extent in extents.items():
        slope = ctx.prover.gain(left, right, var)
        if slope is None:
            return ir.FALSE
        corner[var] = extent - 1 if slope > 0 else ir.Const(0, var.dtype)
    at_corner = ctx.prover.simplify(ir.substitute(ir.apply(op, left, right), corner))
    return ir.all_of([at_corner, ctx.prover.unbroken(left, extents), ctx.prover.unbroken(right, extents)])
