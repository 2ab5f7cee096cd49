"""Puts the axes of a piece on the three of a launch, of which only the first may be long."""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.transforms.gradient.flow import Points
from tilelang_core.transforms.gradient.space import Space

MOST_BLOCKS = 65535
"""What every chip allows along y and z."""


def laid_out(
    space: Space, axes: Points, forward: ir.Launch
) -> tuple[tuple[ir.Expr, ir.Expr, ir.Expr], tuple[ir.Var, ir.Var, ir.Var], dict[ir.Var, ir.Expr]]:
    """The grid, its variables, and each axis in terms of those."""

    def count(group: list[ir.Var]) -> ir.Expr:
        extents = [axes[var] for var in group]
        if len(extents) > 1:  # Two that are negative must not make blocks.
            extents = [n if space.facts.interval(n)[0] >= 0 else ir.binary("max", n, 0) for n in extents]
        return ir.product(extents)

    def is_short(group: list[ir.Var]) -> bool:
        return count(group) in forward.grid[1:] or space.facts.interval(count(group))[1] <= MOST_BLOCKS

    orders = (list(axes), sorted(axes, key=lambda var: is_short([var])))
    choices = ([order[:1], order[1:2], order[2:]] for order in orders)
    groups = next((each for each in choices if all(map(is_short, each[1:]))), [list(axes)[::-1], [], []])
    x, y, z = (
        ir.Var(group[0].name, count(group).dtype if group[1:] else group[0].dtype) if group else ir.Var(name)
        for group, name in zip(groups, ("bx", "by", "bz"), strict=True)
    )
    values = {
        var: ir.cast(index, var.dtype)
        for block, group in zip((x, y, z), groups, strict=True)
        if group
        for var, index in zip(group, ir.unflatten(block, [axes[var] for var in group]), strict=True)
    }
    return (count(groups[0]), count(groups[1]), count(groups[2])), (x, y, z), values
