"""`cp.async`: each thread copies 4, 8 or 16 bytes from global to shared memory, and waits for them in groups."""

from __future__ import annotations

import dataclasses
import functools

from tile_cuda import producer, ptx
from tilelang_core import ir
from tilelang_core.lowering import Context
from tilelang_core.plugin import CopyInstruction

ENGINE = "cp_async"
PRODUCER_ENGINE = "producer_cp_async"
"""The same instruction in a producer warpgroup, whose threads arrive at an mbarrier when their copies have landed."""
_SIZES = (16, 8, 4)


@functools.cache
def _operation(size: int, predicated: bool = False) -> ir.Operation:
    """It takes `(dst, src, valid)`, and writes zeros unless `valid`. A predicated one does nothing unless `wanted`."""
    caching = "cg" if size == 16 else "ca"  # Only 16-byte copies may bypass L1.
    text = f"cp.async.{caching}.shared.global.L2::128B [%0], [%1], {size}, %2;"
    parameters = "void* dst, const void* src, bool valid"
    inputs = ['"r"(tl_shared(dst))', '"l"(src)', f'"r"(valid ? {size} : 0)']
    if not predicated:
        return ptx.operation(f"cp_async_{size}", parameters, ptx.asm(text, (), inputs))
    body = ptx.asm(f"{{.reg .pred p; setp.ne.b32 p, %3, 0; @p {text}}}", (), [*inputs, '"r"(wanted)'])
    return ptx.operation(f"cp_async_{size}_if", f"{parameters}, int wanted", body)


INSTRUCTION = CopyInstruction(
    name="cp.async", source=ir.GLOBAL, destination=ir.SHARED, engine=ENGINE, vector=_operation, vector_bytes=_SIZES
)
IN_PRODUCER = INSTRUCTION.model_copy(
    update={"name": "producer.cp.async", "engine": PRODUCER_ENGINE, "refuses": producer.refuses_copiers}
)
_PREDICATED = {_operation(size): _operation(size, predicated=True) for size in _SIZES}


def predicate_loads(ctx: Context, body: ir.Block) -> ir.Block:
    """Replaces a branch around `cp.async` by predicates, so that ptxas can spread the loads among the products.

    It runs on lowered code:

        if k + 2 < steps:
            cp_async_16(dst, src, valid)     ->     cp_async_16_if(dst, src, valid, k + 2 < steps)
    """

    def remove_branch(branch: ir.Stmt) -> ir.Block | None:
        if not isinstance(branch, ir.If) or not _can_predicate(branch):
            return None
        predicated: dict[ir.Stmt, ir.Stmt] = {}
        for call in ir.walk(branch.then):
            if isinstance(call, ir.Call):
                args = (*call.args, branch.condition)
                predicated[call] = dataclasses.replace(call, operation=_PREDICATED[call.operation], args=args)
        return ir.replace_statements(branch.then, predicated)

    return ir.rewrite(body, stmt=remove_branch)


def _can_predicate(branch: ir.If) -> bool:
    if branch.otherwise:
        return False
    for stmt in ir.walk(branch.then):
        is_load = isinstance(stmt, ir.Call) and stmt.operation in _PREDICATED
        is_unrolled_loop = isinstance(stmt, ir.For) and stmt.kind == "unrolled"
        if not (is_load or is_unrolled_loop):
            return False
    # The operands will be computed either way, so they may read nothing but variables.
    reads = ir.loads_in(*ir.walk([branch]))
    return all(read.buffer.memory == ir.LOCAL and ir.is_constant(read.indices) for read in reads)
