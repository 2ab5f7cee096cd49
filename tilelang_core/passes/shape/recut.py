"""Gives a launch that only loads and multiplies other tiles, and may exchange the operands of its gemms."""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.passes.shape import axes, sums
from tilelang_core.passes.shape.axes import Axis
from tilelang_core.passes.shape.sums import Sum
from tilelang_core.prover import Prover


def again(prover: Prover, launch: ir.Launch) -> Sum:
    """The sum of a launch that was made from one. Its variables are fresh, since the prover knows the old ranges."""
    found = sums.find(prover, renewed(prover, launch))
    assert found is not None
    return found


def renewed(prover: Prover, launch: ir.Launch) -> ir.Launch:
    blocks = tuple(ir.Var(block.name, block.dtype) for block in launch.blocks)
    for block, extent in zip(blocks, launch.grid, strict=True):
        prover.learn_index(block, extent)
    body = ir.clone(launch.body, dict(zip(launch.blocks, blocks, strict=True)))
    prover.learn(body)
    return dataclasses.replace(launch, blocks=blocks, thread=ir.Var(launch.thread.name), body=body)


def along_grid(launch: ir.Launch, axis: Axis, size: int, multiple: int = 1) -> ir.Launch:
    """With tiles of `size`, whose number is a multiple of `multiple`."""
    count = ir.ceildiv(axis.length, size * multiple) * multiple
    grid = tuple(count if block is axis.counter else n for block, n in zip(launch.blocks, launch.grid, strict=True))
    body, _ = axes.resized(launch.body, axis, size, axis.counter)
    return dataclasses.replace(launch, grid=grid, body=body, order=None)


def along_depth(found: Sum, axis: Axis, size: int) -> ir.Launch:
    body, _ = axes.resized(found.loop.body, axis, size, axis.counter)
    loop = dataclasses.replace(found.loop, extent=ir.ceildiv(axis.length, size), body=body)
    return dataclasses.replace(found.launch, body=found.with_tail(loop, *found.after))


def swapped(launch: ir.Launch) -> ir.Launch:
    """Computes each total's transpose, as `bᵀ @ aᵀ`. An instruction takes many rows at once, but few columns.

    Only the totals' layout changes, so the statements that turn them back cost nothing.
    """
    loop = next(stmt for stmt in ir.walk(launch.body) if isinstance(stmt, ir.For) and _gemms(stmt))
    totals = dict.fromkeys(gemm.c.buffer for gemm in _gemms(loop))
    turned = {
        total: dataclasses.replace(total, name=f"{total.name}_turned", shape=total.shape[::-1]) for total in totals
    }

    def swap(gemm: ir.Gemm) -> ir.Gemm:
        result = ir.Region.whole(turned[gemm.c.buffer])
        return ir.Gemm(gemm.b, gemm.a, result, not gemm.transpose_b, not gemm.transpose_a)

    def turn_back(total: ir.Buffer) -> ir.Stmt:
        i, j = ir.Var("i"), ir.Var("j")
        return ir.Parallel((i, j), total.shape, (ir.Store(total, (i, j), turned[total][j, i]),))

    def rule(stmt: ir.Stmt) -> ir.Block | None:
        if stmt is not loop:
            return None
        fills = [ir.Fill(ir.Region.whole(each), ir.Const(0, each.dtype)) for each in turned.values()]
        return (
            *fills,
            ir.replace_statements(loop, {each: swap(each) for each in _gemms(loop)}),
            *map(turn_back, totals),
        )

    return dataclasses.replace(launch, body=without_dead_writes(ir.rewrite(launch.body, stmt=rule)))


def _gemms(loop: ir.For) -> list[ir.Gemm]:
    return [stmt for stmt in loop.body if isinstance(stmt, ir.Gemm)]


def without_dead_writes(body: ir.Block) -> ir.Block:
    """Drops the fills and copies into tiles whose result nothing reads."""
    dead: dict[ir.Stmt, ir.Block] = {}
    for stmt, path in dataflow.paths(body):
        is_tile_write = isinstance(stmt, ir.Fill | ir.Copy) and stmt.dst.buffer.memory != ir.GLOBAL
        if is_tile_write and not any(dataflow.is_live_after(path, buffer) for buffer in ir.writes([stmt])):
            dead[stmt] = ()
    return ir.replace_statements(body, dict(dead))
