"""Blackwell's matrix instruction. One thread issues it, and it multiplies into tensor memory.

B is in shared memory, laid out as for `wgmma`. So is A, unless it comes from registers, by way of tensor memory. The
engine tells of its progress on an mbarrier, so it has a warp of its own that runs ahead of the threads:

    await(a_b_ready)
    for k in unrolled(steps):
        tcgen05_mma_f16_ss(tensor_base, &c_held[0, 0], descriptor(a, k), descriptor(b, k), form, accumulate)
    signal(a_b_free)
"""

from __future__ import annotations

import functools
import itertools

from tile_cuda import mma, producer, ptx, tensor_memory, wgmma
from tilelang_core import ir
from tilelang_core.lowering import Context, MatrixTile, Tiling
from tilelang_core.plugin import MatrixInstruction, MatrixOperand

ENGINE = "tcgen05"
ROLE = "issuer"
_NARROWEST_N = 16
_WIDEST_N = 256
_FEWEST_REGISTERS = 64
_K_BITS = 256
"""One instruction's K, whatever the type."""
_KINDS = {
    ir.FLOAT16: ("f16", 0),
    ir.BFLOAT16: ("f16", 1),
    ir.FLOAT32: ("tf32", 2),
    ir.FLOAT8_E4M3: ("f8f6f4", 0),
    ir.FLOAT8_E5M2: ("f8f6f4", 1),
    ir.UINT8: ("i8", 0),
    ir.INT8: ("i8", 1),
}
"""The kind of instruction that takes each type, and the type's number there."""
_RESULTS = {ir.FLOAT32: 1, ir.INT32: 2}
_TRANSPOSED_BITS = (8, 16)
"""Elements of these sizes need not have K as their last dimension."""
VERSION = 1 << 46
"""In a descriptor of shared memory, which is otherwise Hopper's."""


@functools.cache
def commit(paired: bool, mask: int) -> ir.Operation:
    """Arrives at a barrier when the thread's products are done: at its own, or at that of each block in `mask`."""
    multicast, operand = (".multicast::cluster", ", %1") if mask else ("", "")
    text = f"tcgen05.commit.cta_group::{1 + paired}.mbarrier::arrive::one.shared::cluster{multicast}.b64 [%0]{operand};"
    inputs = ['"r"(tl_shared(barrier))', *([f'"h"((unsigned short){mask})'] if mask else [])]
    name = f"tl_arrive_after_{'paired_' * paired}products" + (f"_at_{mask}" if mask else "")
    return ptx.operation(name, "unsigned long long* barrier", ptx.asm(text, (), inputs))


def is_paired(body: ir.Block) -> bool:
    """Of lowered code. Every `tcgen05` instruction of a kernel must say the same."""
    calls = (stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Call) and stmt.engine == ENGINE)
    return any(call.operation.name.endswith("_paired") for call in calls)


def instruction_descriptor(m: int, n: int, a: str, b: str, c: str, a_is_k_major: bool, b_is_k_major: bool) -> int:
    """The word that tells one instruction its shape and types."""
    types = _RESULTS[ir.as_dtype(c)] << 4 | _KINDS[ir.as_dtype(a)][1] << 7 | _KINDS[ir.as_dtype(b)][1] << 10
    return types | (not a_is_k_major) << 15 | (not b_is_k_major) << 16 | n // 8 << 17 | m // 16 << 24


@functools.cache
def _operation(kind: str, a_is_shared: bool, blocks: int) -> ir.Operation:
    a_type, a_operand, a_input = ("long long", "%1", '"l"(a)') if a_is_shared else ("int", "[%1]", '"r"(base + a)')
    text = f"tcgen05.mma.cta_group::{blocks}.kind::{kind} [%0], {a_operand}, %2, %3, p;"
    given = ['"r"(base + c)', a_input, '"l"(b)', '"r"(form)', '"r"(accumulate)']
    return ptx.operation(
        f"tcgen05_mma_{kind}_{'s' if a_is_shared else 't'}s{'_paired' * (blocks > 1)}",
        f"unsigned base, unsigned c, unsigned {a_type} a, unsigned long long b, unsigned form, int accumulate",
        ptx.asm(f"{{.reg .pred p; setp.ne.b32 p, %4, 0; {text}}}", (), given),
    )


def inputs(ctx: Context, tile: MatrixTile) -> tuple[list[ir.Stmt], ir.Expr, ir.Expr]:
    """The statements that bind descriptors, and then A and B as an instruction takes them."""
    statements: list[ir.Stmt] = []

    def operand(name: str, part: ir.Address | ir.Region, k_major: bool) -> ir.Expr:
        assert isinstance(part, ir.Region)
        if part.buffer.memory == tensor_memory.NAME:
            return ir.Address(part.buffer, part.origin, "r", 0)
        descriptor = ir.Var(f"{name}_descriptor", ir.UINT64)
        statements.append(wgmma.describe(ctx, descriptor, part, k_major))
        return ir.binary("bitor", descriptor, ir.Const(VERSION, ir.UINT64))

    return statements, operand("a", tile.a, not tile.gemm.transpose_a), operand("b", tile.b, tile.gemm.transpose_b)


def _expand(ctx: Context, tile: MatrixTile) -> list[ir.Stmt]:
    row, gemm = tile.row, tile.gemm
    blocks = 2 if gemm.paired else 1
    statements, a, b = inputs(ctx, tile)
    dtypes = (row.a.dtype, row.b.dtype, row.c.dtype)
    form = instruction_descriptor(blocks * row.shape[0], tile.n, *dtypes, not gemm.transpose_a, gemm.transpose_b)
    operation = _operation(_KINDS[ir.as_dtype(row.a.dtype)][0], not isinstance(a, ir.Address), blocks)
    arguments = (tensor_memory.BASE, tile.c, a, b, ir.Const(form, ir.UINT32), tile.accumulate)
    return [*statements, ir.Call(operation, arguments, engine=ENGINE)]


def refusal(ctx: Context, tiling: Tiling) -> str | None:
    if ctx.options.plugin.get("tl.disable_wgmma"):
        return "TL_DISABLE_WGMMA is set"
    gemm = tiling.gemm
    is_crowded = producer.registers_at_launch(ctx, ctx.launch.threads + ptx.WARPGROUP) < _FEWEST_REGISTERS
    if is_crowded and not gemm.c.buffer.held_by_engine:
        return "the warps that it adds would leave each thread too few registers"
    m, n = tiling.row.shape[0], tiling.width
    if gemm.paired and (m != tensor_memory.LANES or n != gemm.sizes[1] or n % (2 * _NARROWEST_N)):
        return f"a pair takes {tensor_memory.LANES} rows of each block, and all columns, in {2 * _NARROWEST_N}s"
    operands = ((gemm.a, not gemm.transpose_a, m), (gemm.b, gemm.transpose_b, n // 2 if gemm.paired else n))
    for part, k_major, span in operands:
        if part.buffer.memory != ir.SHARED:
            if not k_major or part.buffer.dtype.bits != 16:
                return "from tensor memory it takes only 16-bit elements, with K as the last dimension"
        elif reason := wgmma.operand_refusal(ctx, part, k_major, span, tiling.row.shape[2], _TRANSPOSED_BITS):
            return reason
    for part in (gemm.a, gemm.c):
        if part.buffer.memory == tensor_memory.NAME and not tensor_memory.is_whole_tiles(ctx, part, _NARROWEST_N):
            return f"the slice of {part.buffer.name} is not known to be whole tiles of {_NARROWEST_N} columns"
    return None


def _adapt(a: str, b: str, c: str, gemm: ir.Gemm) -> MatrixInstruction:
    # Only 16-bit elements lie in a thread's registers as the result of a product does.
    suits = gemm.a.buffer.memory == ir.FRAGMENT and not gemm.transpose_a and ir.as_dtype(a).bits == 16
    # A must be in the same lanes as its result.
    suits = suits and not tensor_memory.is_folded(gemm.c.buffer)
    through_tensor_memory = suits or gemm.a.buffer.memory == tensor_memory.NAME
    return instruction(a, b, c, tensor_memory.rows_at_once(gemm.sizes[0]), through_tensor_memory)


@functools.cache
def instruction(a: str, b: str, c: str, m: int = 128, through_tensor_memory: bool = False) -> MatrixInstruction:
    k = _K_BITS // ir.as_dtype(a).bits
    return MatrixInstruction(
        name=f"tcgen05.k{k}.{mma.type_suffix(a, b, c)}",
        shape=(m, _NARROWEST_N, k),
        max_n=_WIDEST_N,
        engine=ENGINE,
        a=MatrixOperand(dtype=a, memories=(tensor_memory.NAME if through_tensor_memory else ir.SHARED,)),
        b=MatrixOperand(dtype=b, memories=(ir.SHARED,)),
        c=MatrixOperand(dtype=c, memories=(tensor_memory.NAME,)),
        overwrites=True,
        truncates=a == ir.FLOAT32,
        pairs=True,
        refuses=refusal,
        adapt=functools.partial(_adapt, a, b, c),
        expand=_expand,
    )


def instructions(capability: int) -> list[MatrixInstruction]:
    pairs = [(dtype, dtype) for dtype in (ir.FLOAT16, ir.BFLOAT16, ir.FLOAT32)]
    table = [instruction(a, b, ir.FLOAT32) for a, b in (*pairs, *itertools.product(mma.FLOAT8S, repeat=2))]
    if capability != 103:
        table += [instruction(dtype, dtype, ir.INT32) for dtype in mma.INT8S]
    return table
