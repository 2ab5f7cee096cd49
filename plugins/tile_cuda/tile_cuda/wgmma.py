"""Hopper's asynchronous matrix instruction, which four warps issue together and which reads shared memory itself.

An operand in shared memory is given as a 64-bit descriptor. A gemm becomes:

    pin(c); wgmma_fence()
    for k in unrolled(steps):
        wgmma_m64n128k16(c, matrix_descriptor(a, k), matrix_descriptor(b, k), accumulate)

An operand is "K-major" if K is its last dimension, along which memory is contiguous.
"""

from __future__ import annotations

import functools
import itertools

from tile_cuda import mma, ptx, tiles
from tilelang_core import ir
from tilelang_core.layout import ADDRESS, SLOT, THREAD, Layout
from tilelang_core.lowering import Context, MatrixTile, Tiling
from tilelang_core.plugin import MatrixInstruction, MatrixOperand

ENGINE = "wgmma"
_M = 64
"""The rows of one instruction: 16 for each warp."""
_WIDEST_N = 256
_K_BITS = 256
"""One instruction's K, whatever the type."""
_A_REGISTERS = 4
"""What each thread gives of an A that is in registers."""

FENCE = ptx.operation("wgmma_fence", "", ptx.asm("wgmma.fence.sync.aligned;"))
DESCRIPTOR = ptx.operation(
    "matrix_descriptor",
    "const void* tile, unsigned leading_bytes, unsigned stride_bytes, int swizzle_bytes, unsigned sixteens",
    "unsigned long long mode = swizzle_bytes == 128 ? 1 : swizzle_bytes == 64 ? 2 : swizzle_bytes ? 3 : 0;",
    "unsigned low = ((tl_shared(tile) & 0x3FFFF) >> 4 | leading_bytes >> 4 << 16) + sixteens;",
    "return low | (unsigned long long)(stride_bytes >> 4) << 32 | mode << 62;",
    result="unsigned long long",
    pure=True,
)


@functools.cache
def _pin(dtype: ir.DType, count: int) -> ir.Operation:
    word, constraint, words = mma.register_form(dtype, count)
    loop = f'for (int i = 0; i < {words}; ++i) asm volatile("" : "+{constraint}"((({word}*)registers)[i]) :: "memory");'
    return ptx.operation(f"pin_{dtype}_{count}", "void* registers", "#pragma unroll", loop)


def pin(registers: ir.Address) -> ir.Call:
    """Keeps the C++ compiler from moving uses of registers across the fence or wait beside it."""
    return ir.Call(_pin(registers.buffer.dtype, registers.count or 1), (registers,))


def _prologue(ctx: Context, registers: list[ir.Address]) -> list[ir.Stmt]:
    return [*map(pin, registers), ir.Call(FENCE)]


def share_fences(ctx: Context, body: ir.Block) -> ir.Block:
    """Lets one fence serve the next product too, when no thread has touched a register since.

    It runs on lowered code. The second product's registers must then be pinned ahead of the first fence:

        pin(c); fence; wgmma(c); pin(d); fence; wgmma(d)     ->     pin(c); pin(d); fence; wgmma(c); wgmma(d)
    """
    result: list[ir.Stmt] = []
    fence: int | None = None  # The position in `result` of the last fence, while it can still serve.
    for stmt in body:
        name = stmt.operation.name if isinstance(stmt, ir.Call) else ""
        if fence is not None and name.startswith("pin_"):
            result.insert(fence, stmt)
            fence += 1
        elif name == FENCE.name:
            if fence is None:
                fence = len(result)
                result.append(stmt)
        else:
            if isinstance(stmt, ir.Wait) or _threads_touch_registers(stmt):
                fence = None
            result.append(ir.map_blocks(stmt, lambda nested: share_fences(ctx, nested)))
    return tuple(result)


def _threads_touch_registers(stmt: ir.Stmt) -> bool:
    """Variables do not count, since none is an operand."""
    by_threads = [inner for inner in ir.walk([stmt]) if inner.engine != ENGINE and not ir.blocks_of(inner)]
    return any(buffer.memory == ir.LOCAL and buffer.shape for buffer in ir.touches(by_threads))


@functools.cache
def product(n: int, k: int, a: str, b: str, c: str, forms: str, sparse: bool, negated: bool = False) -> ir.Operation:
    """`forms` says how A and B come: `r` in registers, else by the dimension along which memory is contiguous."""
    word, constraint, results = mma.register_form(c, _M * n // ptx.WARPGROUP)
    if forms[0] == "r":
        a_parameter = "const void* a"
        a_inputs = ptx.registers("r", "((const unsigned*)a)", _A_REGISTERS)
        a_operand = ptx.operands(results, _A_REGISTERS)
    else:
        a_parameter = "unsigned long long a"
        a_inputs = ['"l"(a)']
        a_operand = f"%{results}"
    b_number = results + len(a_inputs)

    operands = [ptx.operands(0, results), a_operand, f"%{b_number}"]
    parameters = f"void* result, {a_parameter}, unsigned long long b, int accumulate"
    inputs = [*a_inputs, '"l"(b)', '"r"(accumulate)']
    if sparse:
        operands += [f"%{b_number + 2}", "0"]  # The positions, and which lanes give them.
        parameters += ", const void* positions"
        inputs.append('"r"(*(const unsigned*)positions)')
    operands.append("p")
    if c != ir.INT32:
        operands += ["-1" if negated else "1", "1"]  # The signs of A and B.
    if ir.as_dtype(a).bits == 16:
        operands += ["0" if form == "k" else "1" for form in forms if form != "r"]  # Whether each is transposed.
    types = mma.type_suffix(a, b, c)
    text = (
        f"{{.reg .pred p; setp.ne.b32 p, %{b_number + 1}, 0; "
        f"wgmma.mma_async{'.sp' * sparse}.sync.aligned.m{_M}n{n}k{k}.{types} {', '.join(operands)};}}"
    )
    return ptx.operation(
        f"wgmma{'_sp' * sparse}_m{_M}n{n}k{k}_{types.replace('.', '_')}_{forms}{'_negated' * negated}",
        parameters,
        f"{word}* c = ({word}*)result;",
        ptx.asm(text, ptx.registers(f"+{constraint}", "c", results), inputs),
    )


def describe(ctx: Context, descriptor: ir.Var, part: ir.Region, k_major: bool) -> ir.Call:
    """Binds `descriptor` for the part of a tile that one instruction reads."""
    tile = part.buffer
    panel = tiles.panel_bytes(ctx, tile)
    # The hardware steps to the next panel only along M or N: one instruction's K never leaves a panel.
    to_next_panel = 16 if k_major else tiles.to_next_panel(ctx, tile)
    to_next_rows = tiles.SWIZZLED_ROWS * panel
    sizes = ir.as_exprs([to_next_panel, to_next_rows, panel])
    # Given apart, the offset costs one addition, where in the address it would go through the whole encoding.
    sixteens = tile.storage.held.position(ADDRESS, part.origin) * tile.dtype.bytes // 16
    start = ir.Address(tile, (ir.ZERO,) * len(part.origin), "r", 0)
    return ir.Call(DESCRIPTOR, (start, *sizes, ctx.prover.simplify(sixteens)), descriptor)


def _expand(ctx: Context, tile: MatrixTile) -> list[ir.Stmt]:
    instruction, gemm = tile.row, tile.gemm
    statements: list[ir.Stmt] = []
    a: ir.Expr
    if isinstance(tile.a, ir.Address):
        a = tile.a
        forms = "r"
    else:
        a = ir.Var("a_descriptor", ir.UINT64)
        forms = "m" if gemm.transpose_a else "k"
        statements.append(describe(ctx, a, tile.a, k_major=not gemm.transpose_a))
    assert isinstance(tile.b, ir.Region)
    b = ir.Var("b_descriptor", ir.UINT64)
    forms += "k" if gemm.transpose_b else "n"
    statements.append(describe(ctx, b, tile.b, k_major=gemm.transpose_b))

    dtypes = (instruction.a.dtype, instruction.b.dtype, instruction.c.dtype)
    operation = product(tile.n, instruction.shape[2], *dtypes, forms, tile.positions is not None)
    positions = () if tile.positions is None else (tile.positions,)
    return [*statements, ir.Call(operation, (tile.c, a, b, tile.accumulate, *positions), engine=ENGINE)]


def _refusal(ctx: Context, tiling: Tiling) -> str | None:
    if ctx.options.plugin.get("tl.disable_wgmma"):
        return "TL_DISABLE_WGMMA is set"
    gemm = tiling.gemm
    of_a = operand_refusal(ctx, gemm.a, not gemm.transpose_a, _M, tiling.depth("a"))
    return of_a or operand_refusal(ctx, gemm.b, gemm.transpose_b, tiling.width, tiling.depth("b"))


def operand_refusal(
    ctx: Context, part: ir.Region, k_major: bool, span: int, k: int, transposed_bits: tuple[int, ...] = (16,)
) -> str | None:
    """Why no descriptor can give an operand, of which each instruction reads `span` along M or N."""
    tile = part.buffer
    if tile.memory == ir.FRAGMENT:
        return None
    panel = tiles.panel_bytes(ctx, tile) // tile.dtype.bytes
    if not k_major and tile.dtype.bits not in transposed_bits:
        return f"{tile.dtype} operands must have K as their last dimension, and {tile.name} does not"
    if not panel:
        return f"{tile.name} is not swizzled: that takes rows of a multiple of 32 bytes, in eights, and no views"
    if k_major and panel % k:
        return f"each instruction's {k} columns of {tile.name} do not lie within one of its panels of {panel}"
    if not k_major and span % panel and panel % span:
        return f"each instruction's {span} columns of {tile.name} do not line up with its panels of {panel}"
    step = k if k_major else min(span, panel)
    if not (ctx.prover.divides(tiles.SWIZZLED_ROWS, part.origin[-2]) and ctx.prover.divides(step, part.origin[-1])):
        return f"the slice of {tile.name} is not known to start at a multiple of 8 rows and {step} columns"
    return None


def _across_warps(layout: Layout) -> Layout:
    """Four warps' tiles of 16 rows, one below another."""
    return Layout.registers((_M, layout.shape[1]), [*layout.spec(THREAD), (4, 0, 16)], layout.spec(SLOT))


def _instruction(a: str, b: str, c: str) -> MatrixInstruction:
    k = _K_BITS // ir.as_dtype(a).bits
    n = 16 if c == ir.INT32 else 8  # Integer shapes beyond n32 go in steps of 16.
    eight_columns = mma.result_layout(16)
    result = Layout.registers((16, n), eight_columns.spec(THREAD), [*eight_columns.spec(SLOT), (n // 8, 1, 8)])
    return MatrixInstruction(
        name=f"wgmma.k{k}.{mma.type_suffix(a, b, c)}",
        shape=(_M, n, k),
        max_n=_WIDEST_N,
        threads=ptx.WARPGROUP,
        engine=ENGINE,
        a=MatrixOperand(dtype=a, layout=_across_warps(mma.left_layout(16, k, a)), in_place=True),
        b=MatrixOperand(dtype=b, memories=(ir.SHARED,)),
        c=MatrixOperand(dtype=c, memories=(ir.FRAGMENT,), layout=_across_warps(result)),
        overwrites=True,
        transposes=ir.as_dtype(a).bits == 16,
        truncates=a == ir.FLOAT32,
        longest_sum=mma.LONGEST_FLOAT8_SUM if a in mma.FLOAT8S else None,
        refuses=_refusal,
        expand=_expand,
        prologue=_prologue,
    )


def instructions() -> list[MatrixInstruction]:
    table = [
        _instruction(ir.FLOAT16, ir.FLOAT16, ir.FLOAT32),
        _instruction(ir.FLOAT16, ir.FLOAT16, ir.FLOAT16),
        _instruction(ir.BFLOAT16, ir.BFLOAT16, ir.FLOAT32),
        _instruction(ir.FLOAT32, ir.FLOAT32, ir.FLOAT32),
    ]
    for a, b in itertools.product(mma.FLOAT8S, repeat=2):
        table.append(_instruction(a, b, ir.FLOAT32))
    for dtype in mma.INT8S:
        table.append(_instruction(dtype, dtype, ir.INT32))
    return table


def _sparse(dense: MatrixInstruction) -> MatrixInstruction:
    """The same part of A stands for twice the K."""
    m, n, k = dense.shape
    layout = _across_warps(mma.positions_layout(dense.a.dtype))
    changes = {
        "name": f"wgmma.sp.k{2 * k}.{mma.type_suffix(dense.a.dtype, dense.b.dtype, dense.c.dtype)}",
        "shape": (m, n, 2 * k),
        "positions": MatrixOperand(dtype=ir.UINT16, memories=(ir.FRAGMENT,), layout=layout),
    }
    return dense.model_copy(update=changes)


def sparse_instructions() -> list[MatrixInstruction]:
    return [_sparse(dense) for dense in instructions()]
