"""The warp-wide instructions: `mma.sync`, and `ldmatrix` and `stmatrix`, which feed it.

Each digit of a layout below is `(extent, dimension, stride)`, fastest first: of a lane's number, and then of a slot's.
"""

from __future__ import annotations

import functools
import itertools

from tile_cuda import ptx
from tilelang_core import ir
from tilelang_core.layout import Layout
from tilelang_core.lowering import Context, MatrixTile
from tilelang_core.plugin import MatrixInstruction, MatrixOperand, RowMove

_PTX_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "int8": "s8",
    "uint8": "u8",
    "int32": "s32",
}
FLOAT8S = (ir.FLOAT8_E4M3, ir.FLOAT8_E5M2)
INT8S = (ir.INT8, ir.UINT8)
_N = 8
"""The columns of every shape."""
LONGEST_FLOAT8_SUM = 128
"""Ada's and Hopper's tensor cores keep 14 bits of a sum of float8 products. cuBLAS also adds up sums of this length."""

_SPARSE_OPCODE = """
// Later chips are slow unless they are told that positions rise, which CUDA 12.5 added.
#undef TL_MMA_SP
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1205
#define TL_MMA_SP "mma.sp::ordered_metadata"
#else
#define TL_MMA_SP "mma.sp"
#endif"""
_SPLIT_FLOAT32 = """
// `high` and `low` add up to the value. An infinity or NaN is in `whole` alone, since it must not meet a `low` of zero.
struct tl_parts { unsigned whole, high, low; };
TL_FUNCTION tl_parts tl_split(float value) {
  float finite = fabsf(value) < 0x1.ffep127f ? value : 0.0f;
  unsigned high = (__float_as_uint(finite) + 0x1000) & 0xFFFFE000;
  float low = __fsub_rn(finite, __uint_as_float(high));
  return {__float_as_uint(__fsub_rn(value, low)), high, __float_as_uint(low)};
}"""


def type_suffix(a: str, b: str, c: str) -> str:
    """The types as an instruction's name lists them, such as `f32.f16.f16`. Inputs of float32 are read as TF32."""
    inputs = ["tf32" if dtype == ir.FLOAT32 else _PTX_TYPES[dtype] for dtype in (a, b)]
    return ".".join([_PTX_TYPES[c], *inputs])


def register_form(dtype: str, count: int) -> tuple[str, str, int]:
    """The C type, the asm constraint and the number of registers that hold `count` accumulator elements."""
    if dtype == ir.FLOAT32:
        return "float", "f", count
    if dtype == ir.FLOAT64:
        return "double", "d", count
    return "unsigned", "r", count * ir.as_dtype(dtype).bits // 32


def left_layout(m: int, k: int, dtype: str) -> Layout:
    """Four lanes share a row, each taking one register's worth in turn; eight such groups take eight rows."""
    packed = max(1, 32 // ir.as_dtype(dtype).bits)
    slots = [(packed, 1, 1), (m // 8, 0, 8), (k // (4 * packed), 1, 4 * packed)]
    return Layout.registers((m, k), [(4, 1, packed), (8, 0, 1)], slots)


def result_layout(m: int) -> Layout:
    """Four lanes share a row, each taking two neighbours; eight such groups take eight rows."""
    return Layout.registers((m, _N), [(4, 1, 2), (8, 0, 1)], [(2, 1, 1), (m // 8, 0, 8)])


def positions_layout(dtype: str) -> Layout:
    """The 16-bit words that place 16 rows of a sparse A. A lane has two, and four lanes share rows r and r + 8."""
    if ir.as_dtype(dtype).bits == 8:
        return Layout.registers((16, 4), [(2, 0, 8), (2, 1, 2), (8, 0, 1)], [(2, 1, 1)])
    # The instruction's selector picks one of two pairs of lanes. Here both hold the same.
    return Layout.registers((16, 2), [(2, 1, 1), (2, None, 0), (8, 0, 1)], [(2, 0, 8)])


def _input_registers(elements: int, dtype: str) -> int:
    """What each lane holds of an operand with so many elements."""
    bits = ir.as_dtype(dtype).bits
    return max(1, elements // ptx.WARP * bits // max(32, bits))


@functools.cache
def dense_operation(shape: tuple[int, int, int], a: str, b: str, c: str) -> ir.Operation:
    m, n, k = shape
    result, constraint, count = register_form(c, m * n // ptx.WARP)
    word, source = ("double", "d") if a == ir.FLOAT64 else ("unsigned", "r")
    left = _input_registers(m * k, a)
    right = _input_registers(n * k, b)
    types = type_suffix(a, b, c)
    accumulator = ptx.operands(0, count)
    text = (
        f"mma.sync.aligned.m{m}n{n}k{k}.row.col.{types}.{_PTX_TYPES[c]} "
        f"{accumulator}, {ptx.operands(count, left)}, {ptx.operands(count + left, right)}, {accumulator};"
    )
    inputs = [*ptx.registers(source, "a", left), *ptx.registers(source, "b", right)]
    return ptx.operation(
        f"mma_m{m}n{n}k{k}_{types.replace('.', '_')}",
        "void* result, const void* left, const void* right",
        f"{result}* c = ({result}*)result;",
        f"const {word} *a = (const {word}*)left, *b = (const {word}*)right;",
        ptx.asm(text, ptx.registers(f"+{constraint}", "c", count), inputs, memory=False),
        pure=True,
    )


def _expand(ctx: Context, tile: MatrixTile) -> list[ir.Stmt]:
    instruction = tile.row
    assert isinstance(tile.a, ir.Address) and isinstance(tile.b, ir.Address)
    operation = dense_operation(instruction.shape, instruction.a.dtype, instruction.b.dtype, instruction.c.dtype)
    return [ir.Call(operation, (tile.c, tile.a, tile.b))]


def instruction(m: int, k: int, a: str, b: str, c: str) -> MatrixInstruction:
    return MatrixInstruction(
        name=f"mma.m{m}n{_N}k{k}.{type_suffix(a, b, c)}",
        shape=(m, _N, k),
        threads=ptx.WARP,
        a=MatrixOperand(dtype=a, layout=left_layout(m, k, a)),
        b=MatrixOperand(dtype=b, layout=left_layout(_N, k, b).select([1, 0])),
        c=MatrixOperand(dtype=c, memories=(ir.FRAGMENT,), layout=result_layout(m)),
        truncates=a == ir.FLOAT32,
        expand=_expand,
    )


def _split_instruction() -> MatrixInstruction:
    """float32 as three TF32 products of each operand's high and low bits. The two low parts' product is negligible."""
    operands = ", ".join([ptx.operands(0, 4), ptx.operands(4, 4), ptx.operands(8, 2), ptx.operands(0, 4)])
    product = f"mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {operands};"
    body = [
        "float* c = (float*)result;",
        "tl_parts a[4], b[2];",
        "for (int i = 0; i < 4; ++i) a[i] = tl_split(((const float*)left)[i]);",
        "for (int i = 0; i < 2; ++i) b[i] = tl_split(((const float*)right)[i]);",
    ]
    for left, right in (("low", "high"), ("high", "low"), ("whole", "whole")):
        inputs = [*(f'"r"(a[{i}].{left})' for i in range(4)), *(f'"r"(b[{i}].{right})' for i in range(2))]
        body.append(ptx.asm(product, ptx.registers("+f", "c", 4), inputs, memory=False))
    name = "mma_m16n8k8_split_f32"
    function = ptx.function(name, "void* result, const void* left, const void* right", body)
    operation = ir.Operation(name, True, f"{_SPLIT_FLOAT32}\n{function}")

    def expand(ctx: Context, tile: MatrixTile) -> list[ir.Stmt]:
        assert isinstance(tile.a, ir.Address) and isinstance(tile.b, ir.Address)
        return [ir.Call(operation, (tile.c, tile.a, tile.b))]

    # Tensor cores round their sums toward zero, which over a long K would undo what the parts gain.
    changes = {"name": "mma.m16n8k8.f32.split", "truncates": False, "splits": True, "longest_sum": 8, "expand": expand}
    return instruction(16, 8, ir.FLOAT32, ir.FLOAT32, ir.FLOAT32).model_copy(update=changes)


def instructions(capability: int) -> list[MatrixInstruction]:
    """Turing has the first of these, Ampere doubles their K and adds types, and Ada adds float8."""
    if capability < 80:
        return [
            instruction(16, 8, ir.FLOAT16, ir.FLOAT16, ir.FLOAT32),
            instruction(16, 8, ir.FLOAT16, ir.FLOAT16, ir.FLOAT16),
            instruction(8, 16, ir.INT8, ir.INT8, ir.INT32),
            instruction(8, 16, ir.UINT8, ir.UINT8, ir.INT32),
        ]
    table = [
        instruction(16, 16, ir.FLOAT16, ir.FLOAT16, ir.FLOAT32),
        instruction(16, 16, ir.FLOAT16, ir.FLOAT16, ir.FLOAT16),
        instruction(16, 32, ir.INT8, ir.INT8, ir.INT32),
        instruction(16, 32, ir.UINT8, ir.UINT8, ir.INT32),
        instruction(16, 16, ir.BFLOAT16, ir.BFLOAT16, ir.FLOAT32),
        instruction(16, 8, ir.FLOAT32, ir.FLOAT32, ir.FLOAT32),
        _split_instruction(),
        instruction(8, 4, ir.FLOAT64, ir.FLOAT64, ir.FLOAT64),
    ]
    if capability >= 89:
        # After Ada, `mma.sync` sums float8 in full.
        longest_sum = LONGEST_FLOAT8_SUM if capability == 89 else None
        for a, b in itertools.product(FLOAT8S, repeat=2):
            table.append(instruction(16, 32, a, b, ir.FLOAT32).model_copy(update={"longest_sum": longest_sum}))
    return table


@functools.cache
def _sparse_operation(k: int, a: str, b: str, c: str) -> ir.Operation:
    result, constraint, count = register_form(c, 16 * _N // ptx.WARP)
    types = type_suffix(a, b, c)
    accumulator = ptx.operands(0, count)
    text = (
        f".sync.aligned.m16n{_N}k{k}.row.col.{types}.{_PTX_TYPES[c]} "
        f"{accumulator}, {ptx.operands(count, 4)}, {ptx.operands(count + 4, 4)}, {accumulator}, %{count + 8}, 0;"
    )
    inputs = [*ptx.registers("r", "a", 4), *ptx.registers("r", "b", 4), '"r"(*(const unsigned*)positions)']
    body = [
        f"{result}* c = ({result}*)result;",
        "const unsigned *a = (const unsigned*)left, *b = (const unsigned*)right;",
        ptx.asm(text, ptx.registers(f"+{constraint}", "c", count), inputs, memory=False).replace("(", "(TL_MMA_SP ", 1),
    ]
    name = f"mma_sp_m16n{_N}k{k}_{types.replace('.', '_')}"
    function = ptx.function(name, "void* result, const void* left, const void* right, const void* positions", body)
    return ir.Operation(name, True, f"{_SPARSE_OPCODE}\n{function}")


def _expand_sparse(ctx: Context, tile: MatrixTile) -> list[ir.Stmt]:
    row = tile.row
    assert isinstance(tile.a, ir.Address) and isinstance(tile.b, ir.Address) and tile.positions is not None
    operation = _sparse_operation(row.shape[2], row.a.dtype, row.b.dtype, row.c.dtype)
    return [ir.Call(operation, (tile.c, tile.a, tile.b, tile.positions))]


def _sparse(dense: MatrixInstruction) -> MatrixInstruction:
    """The same registers of A stand for twice the K."""
    m, n, k = dense.shape
    changes = {
        "name": f"mma.sp.m{m}n{n}k{2 * k}.{type_suffix(dense.a.dtype, dense.b.dtype, dense.c.dtype)}",
        "shape": (m, n, 2 * k),
        "b": MatrixOperand(dtype=dense.b.dtype, layout=left_layout(n, 2 * k, dense.b.dtype).select([1, 0])),
        "positions": MatrixOperand(dtype=ir.UINT16, memories=(ir.FRAGMENT,), layout=positions_layout(dense.a.dtype)),
        "expand": _expand_sparse,
    }
    return dense.model_copy(update=changes)


def sparse_instructions(capability: int) -> list[MatrixInstruction]:
    """From Ampere on, each dense instruction of up to 32 bits has a sparse form."""
    dense = instructions(capability) if capability >= 80 else []
    return [_sparse(each) for each in dense if not each.splits and each.a.dtype != ir.FLOAT64]


def move_operation(loads: bool, count: int, transposed: bool) -> ir.Operation:
    """It moves `count` matrices of 8 by 8 halves, each of which is one register in every lane."""
    name = "ldmatrix" if loads else "stmatrix"
    form = f"x{count}.trans" if transposed else f"x{count}"
    opcode = f"{name}.sync.aligned.m8n8.{form}.shared.b16"
    if loads:
        words = "unsigned* words = (unsigned*)dst;"
        text = f"{opcode} {ptx.operands(0, count)}, [%{count}];"
        body = ptx.asm(text, ptx.registers("=r", "words", count), ['"r"(tl_shared(src))'])
    else:
        words = "const unsigned* words = (const unsigned*)src;"
        text = f"{opcode} [%0], {ptx.operands(1, count)};"
        body = ptx.asm(text, (), ['"r"(tl_shared(dst))', *ptx.registers("r", "words", count)])
    return ptx.operation(f"{name}_{form.replace('.', '_')}", "void* dst, const void* src", words, body, pure=loads)


def _moves(loads: bool) -> list[RowMove]:
    """The widest first. Elements of any size can move as they lie, but only halves can be transposed."""
    moves = []
    for count in (4, 2, 1):
        rows = 8 * count
        for bits in (16, 8, 32):
            packed = 32 // bits
            layout = Layout.registers((rows, 4 * packed), [(4, 1, packed), (8, 0, 1)], [(packed, 1, 1), (count, 0, 8)])
            moves.append(RowMove(operation=move_operation(loads, count, False), loads=loads, bits=bits, layout=layout))
        layout = Layout.registers((rows, 8), [(4, 0, 2), (8, 1, 1)], [(2, 0, 1), (count, 0, 8)])
        moves.append(RowMove(operation=move_operation(loads, count, True), loads=loads, bits=16, layout=layout))
    return moves


def row_moves(capability: int) -> list[RowMove]:
    moves = []
    if capability >= 75:
        moves += _moves(loads=True)
    if capability >= 90:
        moves += _moves(loads=False)
    return moves
