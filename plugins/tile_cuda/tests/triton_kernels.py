"""Has Triton build kernels, with no device. Run as a script, it writes their PTX and launch figures as JSON."""

import json
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import mbarrier, tma


@triton.jit
def with_pointers(a, b, c, m, n, k):
    rows, columns, steps = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 128), tl.arange(0, 32)
    total = tl.zeros((128, 128), tl.float32)
    for first in range(0, k, 32):
        at = first + steps
        left = tl.load(a + rows[:, None] * k + at, (rows[:, None] < m) & (at < k), 0)
        right = tl.load(b + at[:, None] * n + columns, (at[:, None] < k) & (columns < n), 0)
        total = tl.dot(left, right, total)
    tl.store(c + rows[:, None] * n + columns, total.to(tl.float16), (rows[:, None] < m) & (columns < n))


@triton.jit
def with_tma(a, b, c, k, ROLES: tl.constexpr):
    top = tl.program_id(0) * 128
    total = tl.zeros((128, 128), tl.float32)
    for first in tl.range(0, k, 64, warp_specialize=ROLES):
        total = tl.dot(a.load([top, first]), b.load([first, 0]), total)
    c.store([top, 0], total.to(tl.float16))


@triton.jit
def attention(q, k, v, out, length):
    top = tl.program_id(0) * 128
    queries = q.load([top, 0])
    highest, weight = tl.full((128,), float("-inf"), tl.float32), tl.zeros((128,), tl.float32)
    total = tl.zeros((128, 64), tl.float32)
    for first in range(0, length, 64):
        scores = tl.dot(queries, k.load([first, 0]).T) / 8
        scores = tl.where(first + tl.arange(0, 64) < length, scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        powers, shrink = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        total = tl.dot(powers.to(tl.float16), v.load([first, 0]), total * shrink[:, None])
        highest, weight = higher, weight * shrink + tl.sum(powers, 1)
    out.store([top, 0], (total / weight[:, None]).to(tl.float16))


@triton.jit
def scaled(a, b, a_scales, b_scales, c, k, FORMAT: tl.constexpr, BLOCK: tl.constexpr, PACKED: tl.constexpr):
    N: tl.constexpr = b.block_shape[0]
    rows, columns, blocks = tl.arange(0, 128)[:, None], tl.arange(0, N), tl.arange(0, 128 * PACKED // BLOCK)
    total = tl.zeros((128, N), tl.float32)
    for first in range(0, k, 128 * PACKED):
        of_a = tl.load(a_scales + rows * (k // BLOCK) + first // BLOCK + blocks)
        of_b = tl.load(b_scales + columns[:, None] * (k // BLOCK) + first // BLOCK + blocks)
        left, right = a.load([0, first // PACKED]), b.load([0, first // PACKED])
        total = tl.dot_scaled(left, of_a, FORMAT, right.T, of_b, FORMAT, total)
    tl.store(c + rows * N + columns, total)


@triton.jit
def of_type(a, b, c):
    rows = tl.arange(0, 128)
    tl.store(c + rows[:, None] * 128 + rows, tl.dot(a.load([0, 0]), b.load([0, 0]).T, out_dtype=c.dtype.element_ty))


@triton.jit
def transposed(a, b, c):
    rows = tl.arange(0, 128)
    tl.store(c + rows[:, None] * 128 + rows, tl.dot(a.load([0, 0]).T, b.load([0, 0]), out_dtype=c.dtype.element_ty))


@gluon.jit
def offsets(rows: gl.constexpr, columns: gl.constexpr, layout: gl.constexpr):
    down = gl.arange(0, rows, gl.SliceLayout(1, layout))
    return down[:, None] * columns + gl.arange(0, columns, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def in_strips(a, b, c, M: gl.constexpr, N: gl.constexpr, A_IS_HELD: gl.constexpr):
    """C += A @ B, moved 16 lanes at a time. Beyond 64 columns, a result of 64 rows goes on in the upper lanes."""
    plain: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    held: gl.constexpr = blackwell.TensorMemoryLayout((M, 64), 1)
    if A_IS_HELD:
        left = blackwell.allocate_tensor_memory(gl.float16, (M, 64), held)
        left.store(gl.load(a + offsets(M, 64, left.get_reg_layout(instr_variant="16x128b"))))
    else:
        left = gl.allocate_shared_memory(gl.float16, (M, 64), swizzled, gl.load(a + offsets(M, 64, plain)))
    right = gl.allocate_shared_memory(gl.float16, (64, N), swizzled, gl.load(b + offsets(64, N, plain)))
    total = blackwell.allocate_tensor_memory(gl.float32, (M, N), held)
    strips: gl.constexpr = total.get_reg_layout(instr_variant="16x256b")
    total.store(gl.load(c + offsets(M, N, strips)))
    done = mbarrier.allocate_mbarrier()
    mbarrier.init(done, 1)
    blackwell.fence_async_shared()
    blackwell.tcgen05_mma(left, right, total, mbarriers=[done])
    mbarrier.wait(done, 0)
    gl.store(c + offsets(M, N, strips), total.load(strips))


@gluon.jit
def in_pairs(a, b, c, k):
    left = gl.allocate_shared_memory(gl.float16, a.block_shape, a.layout)
    right = gl.allocate_shared_memory(gl.float16, b.block_shape, b.layout)
    held: gl.constexpr = blackwell.TensorMemoryLayout((128, 128), 1, cga_layout=[[1, 0]], two_ctas=True)
    total = blackwell.allocate_tensor_memory(gl.float32, (256, 128), held)
    loaded, done = mbarrier.allocate_mbarrier(two_ctas=True), mbarrier.allocate_mbarrier()
    mbarrier.init(loaded, 1)
    mbarrier.init(done, 1)
    for step in range(gl.cdiv(k, 64)):
        mbarrier.expect(loaded, a.nbytes_per_cta + b.nbytes_per_cta)
        tma.async_load(a, [0, step * 64], loaded, left)
        tma.async_load(b, [step * 64, 0], loaded, right)
        mbarrier.wait(loaded, step % 2, deps=[left, right])
        blackwell.tcgen05_mma(left, right, total, use_acc=step > 0, mbarriers=[done])
        mbarrier.wait(done, step % 2, deps=[left, right])
    gl.store(c + offsets(256, 128, total.get_reg_layout()), total.load())


@gluon.constexpr_function
def in_chunks(lines, blocks):
    """Four scales of each line, as `tcgen05.cp` reads them: a basis for each bit of an address."""
    bases = [[0, 1], [0, 2], [32, 0], [64, 0], [1, 0], [2, 0], [4, 0], [8, 0], [16, 0], [128, 0]]
    return gl.SharedLinearLayout(bases[: lines.bit_length() + 1], blocks)


@gluon.jit
def copied_scales(given, ROWS: gl.constexpr, LINES: gl.constexpr, SPLIT: gl.constexpr, BLOCKS: gl.constexpr):
    plain: gl.constexpr = gl.BlockedLayout([1, 4], [32, 1], [4, 1], [1, 0], cga_layout=SPLIT)
    words = gl.allocate_shared_memory(gl.uint8, (ROWS, 4), in_chunks(LINES, BLOCKS))
    words.store(gl.load(given + offsets(ROWS, 4, plain)))
    held = blackwell.allocate_tensor_memory(gl.uint8, (ROWS, 4), blackwell.TensorMemoryScalesLayout(SPLIT))
    blackwell.fence_async_shared()
    blackwell.tcgen05_copy(words, held)
    return held, words


@gluon.jit
def scaled_by_copies(a, b, a_scales, b_scales, c, FORMS: gl.constexpr):
    """The engine copies the scales itself. Of a pair, each block has its own rows' and all of the columns'."""
    M: gl.constexpr = a.block_shape[0]
    left = gl.allocate_shared_memory(gl.float8e4nv, a.block_shape, a.layout)
    right = gl.allocate_shared_memory(gl.float8e4nv, b.block_shape, b.layout)
    held: gl.constexpr = blackwell.TensorMemoryLayout((128, 256), 1, cga_layout=FORMS[0], two_ctas=M > 128)
    total = blackwell.allocate_tensor_memory(gl.float32, (M, 256), held)
    loaded, done = mbarrier.allocate_mbarrier(two_ctas=M > 128), mbarrier.allocate_mbarrier()
    mbarrier.init(loaded, 1)
    mbarrier.init(done, 1)
    mbarrier.expect(loaded, a.nbytes_per_cta + b.nbytes_per_cta)
    tma.async_load(a, [0, 0], loaded, left)
    tma.async_load(b, [0, 0], loaded, right)
    mbarrier.wait(loaded, 0, deps=[left, right])
    of_a, a_words = copied_scales(a_scales, M, 128, FORMS[0], FORMS[1])
    of_b, b_words = copied_scales(b_scales, 256, 256, FORMS[2], FORMS[2])
    blackwell.tcgen05_mma_scaled(left, right, total, of_a, of_b, "e4m3", "e4m3", use_acc=False, mbarriers=[done])
    mbarrier.wait(done, 0, deps=[left, right, a_words, b_words])
    gl.store(c + offsets(M, 256, total.get_reg_layout()), total.load())


def tiles(rows, columns, kind="fp16"):
    return f"tensordesc<{kind}[{rows},{columns}]>"


def split_tiles(rows, columns, along, kind="fp16", bits=16):
    """Each block of a pair has half. With no direction, there is one block."""
    layout = gl.NVMMASharedLayout(128, bits, cga_layout=[along] if along else [])
    return f"tensordesc<{kind}[{rows},{columns}],{layout!r}>"


def scaled_tiles(rows, *directions):
    shapes = (rows, 128), (128, 256)
    operands = [split_tiles(*shape, along, "fp8e4nv", 8) for shape, along in zip(shapes, directions, strict=True)]
    return [*operands, "*u8", "*u8", "*fp32"]


PRODUCT = [tiles(128, 64), tiles(64, 128), tiles(128, 128), "i32"]
KERNELS = {
    "pointers": (with_pointers, ["*fp16"] * 3 + ["i32"] * 3, []),
    "tma": (with_tma, PRODUCT, [False]),
    "roles": (with_tma, PRODUCT, [True]),
    "attention": (attention, [tiles(128, 64), tiles(64, 64), tiles(64, 64), tiles(128, 64), "i32"], []),
    "mxfp8": (scaled, [tiles(128, 128, "fp8e4nv")] * 2 + ["*u8", "*u8", "*fp32", "i32"], ["e4m3", 32, 1]),
    "nvfp4": (scaled, [tiles(128, 128, "u8")] * 2 + ["*fp8e4nv", "*fp8e4nv", "*fp32", "i32"], ["e2m1", 16, 2]),
    "mxfp4": (scaled, [tiles(128, 128, "u8"), tiles(256, 128, "u8"), "*u8", "*u8", "*fp32", "i32"], ["e2m1", 32, 2]),
    "int8": (of_type, [tiles(128, 64, "i8")] * 2 + ["*i32"], []),
    "float8_e5m2": (of_type, [tiles(128, 64, "fp8e5")] * 2 + ["*fp32"], []),
    "float32": (of_type, [tiles(128, 64, "fp32")] * 2 + ["*fp32"], []),
    "transposed_int8": (transposed, [tiles(64, 128, "i8")] * 2 + ["*i32"], []),
    "transposed_float8_e5m2": (transposed, [tiles(64, 128, "fp8e5")] * 2 + ["*fp32"], []),
    "copied_scales": (scaled_by_copies, scaled_tiles(128, None, None), [((), (), ())]),
    "paired_scales": (scaled_by_copies, scaled_tiles(256, [1, 0], [0, 1]), [(((1, 0),), ((128, 0),), ((0, 0),))]),
    "strips_128_64_held": (in_strips, ["*fp16", "*fp16", "*fp32"], [128, 64, True]),
    "strips_128_64_shared": (in_strips, ["*fp16", "*fp16", "*fp32"], [128, 64, False]),
    "strips_64_64_held": (in_strips, ["*fp16", "*fp16", "*fp32"], [64, 64, True]),
    "strips_64_128_shared": (in_strips, ["*fp16", "*fp16", "*fp32"], [64, 128, False]),
    "pairs": (in_pairs, [split_tiles(256, 64, [1, 0]), split_tiles(64, 128, [0, 1]), "*fp32", "i32"], []),
}
OPTIONS = {"paired_scales": {"num_ctas": 2}, "pairs": {"num_ctas": 2}, "strips_128_64_shared": {"num_warps": 8}}


def build(name, capability):
    function, types, constants = KERNELS[name]
    signature = dict(zip(function.arg_names, types + ["constexpr"] * len(constants), strict=True))
    values = dict(zip(function.arg_names[len(types) :], constants, strict=True))
    # Aligned pointers and extents let it load with cp.async.
    aligned = {(at,): [["tt.divisibility", 16]] for at in (0, 1, 2, 4, 5) if name == "pointers"}
    source = (gluon.GluonASTSource if function.is_gluon() else ASTSource)(function, signature, values, aligned)
    options = {"num_stages": 3, **OPTIONS.get(name, {})}
    kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    facts = kernel.metadata
    return {
        "ptx": kernel.asm["ptx"],
        "name": facts.name,
        "shared_bytes": facts.shared,
        "maps": facts.tensordesc_meta,
    }


if __name__ == "__main__":
    output, *wanted = sys.argv[1:]
    built = {each: build(each.split(":")[0], int(each.split(":")[1])) for each in wanted}
    with open(output, "w") as file:
        json.dump(built, file)
