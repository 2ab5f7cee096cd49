"""Transposes tiles of 32-bit elements in square blocks, by shuffles. LLVM would move one element at a time.

for i in serial(64):                            for i in serial(8):
    for j in vectorized(32):            ->          for j in serial(4):
        y[i, j] = x[j, i]                               transpose(&y[i * 8, j * 8], &x[j * 8, i * 8])
"""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.lowering import Context

_SIDE = 8


def in_blocks(ctx: Context, body: ir.Block) -> ir.Block:
    def rule(loop: ir.Stmt) -> ir.Stmt | None:
        match loop:
            case ir.For(body=(ir.For(kind="vectorized", body=(ir.Store(value=ir.Load() as src) as store,)) as inner,)):
                return _blocked(ctx, loop, inner, store.buffer[store.indices], src)
        return None

    return ir.rewrite(body, stmt=rule)


def _blocked(ctx: Context, outer: ir.For, inner: ir.For, dst: ir.Load, src: ir.Load) -> ir.Stmt | None:
    counts = [ir.as_int(loop.extent) or 1 for loop in (outer, inner)]
    if any(count % _SIDE for count in counts) or dst.dtype.bits != 32 or dst.buffer.storage is src.buffer.storage:
        return None
    if not (_walks(ctx, dst, outer.var, inner.var) and _walks(ctx, src, inner.var, outer.var)):
        return None
    down, across = ctx.index("down", counts[0] // _SIDE), ctx.index("across", counts[1] // _SIDE)
    corner = {var: ir.cast(block * _SIDE, var.dtype) for var, block in ((outer.var, down), (inner.var, across))}
    dst_step, src_step = (ir.as_ints(side.buffer.steps)[-2] for side in (dst, src))
    name = f"transpose.{_SIDE}.{dst_step}.{src_step}"
    operation = ir.Operation(name, definition=_definition(name, dst_step, src_step))
    ends = (ir.Address(dst.buffer, dst.indices, "w"), ir.Address(src.buffer, src.indices, "r"))
    call = ir.Call(operation, ir.substitute(ends, corner), span=inner.span)
    row = ir.For(across, ir.as_expr(counts[1] // _SIDE), (call,))
    return ir.For(down, ir.as_expr(counts[0] // _SIDE), (row,), span=outer.span)


def _walks(ctx: Context, element: ir.Load, row: ir.Var, column: ir.Var) -> bool:
    """Whether the two variables step through the rows and columns of a tile, and stay inside it."""
    buffer, indices = element.buffer, element.indices
    if buffer.memory != ir.SHARED or len(indices) < 2 or buffer.strides or not ir.is_constant(buffer.shape):
        return False
    first = ir.substitute(indices, {var: ir.Const(0, var.dtype) for var in (row, column)})
    expected = (*first[:-2], first[-2] + row, first[-1] + column)
    tests = (
        test
        for index, wanted, extent in zip(indices, expected, buffer.shape, strict=True)
        for test in (ir.equal(index, wanted), index >= 0, index < extent)
    )
    return not ir.loads_in(indices) and all(map(ctx.prover.proves, tests))


def _definition(name: str, dst_step: int, src_step: int) -> str:
    """Each round exchanges the blocks off the diagonal, which are half as large as in the round before."""
    vector = f"<{_SIDE} x float>"
    lines = []
    for r in range(_SIDE):
        lines.append(f"%from{r} = getelementptr float, ptr %src, i64 {r * src_step}")
        lines.append(f"%row{r}.{_SIDE} = load {vector}, ptr %from{r}, align 4")
    size = _SIDE
    while size := size // 2:
        for r in range(_SIDE):
            pair = ", ".join(f"{vector} %row{row}.{2 * size}" for row in (r & ~size, r | size))
            picks = ", ".join(f"i32 {_SIDE * bool(c & size) + (c & ~size | r & size)}" for c in range(_SIDE))
            lines.append(f"%row{r}.{size} = shufflevector {pair}, <{_SIDE} x i32> <{picks}>")
    for r in range(_SIDE):
        lines.append(f"%to{r} = getelementptr float, ptr %dst, i64 {r * dst_step}")
        lines.append(f"store {vector} %row{r}.1, ptr %to{r}, align 4")
    return "\n  ".join([f"define void @{name}(ptr %dst, ptr %src) {{", *lines, "ret void"]) + "\n}"
