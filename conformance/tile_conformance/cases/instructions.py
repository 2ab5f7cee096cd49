"""A case for each instruction in the chip's tables, which must be taken and give the right result."""

import math
from itertools import product

import numpy as np
import pytest

import tilelang.language as T
from tile_conformance.kit import allocate, cases, padded, same, small
from tile_conformance.plugin import subject

CHIP = subject().chip
MATRIX_INSTRUCTIONS = CHIP.matrix_instructions if CHIP else ()
COPY_INSTRUCTIONS = [
    each
    for each in (CHIP.copy_instructions if CHIP else ())
    if "global" in (each.source, each.destination) and not each.gathers  # Those serve no plain copy.
]
POLICY = T.GemmWarpPolicy

# Each gemm of a form is (memory of A, memory of B, transpose A, transpose B, policy).
FORMS = {
    "transposes": [("shared", "shared", *flips, POLICY.Square) for flips in product((False, True), repeat=2)],
    "a_in_registers": [("fragment", "shared", *flips, POLICY.FullRow) for flips in product((False, True), repeat=2)],
    "b_in_registers": [(a, "fragment", False, a == "shared", POLICY.Square) for a in ("shared", "fragment")],
    "policies": [("shared", "shared", False, True, policy) for policy in POLICY],
}


def types(instruction):
    return instruction.a.dtype, instruction.b.dtype, instruction.c.dtype, instruction.truncates


def rivals(instruction):
    """The better instructions that can do the same work."""
    a, b, c, truncates = types(instruction)

    def can_do_it(other):
        """One that keeps its result in a memory of its own may keep it wider."""
        return types(other) == (a, b, other.c.dtype if movers(other) else c, truncates)

    return list(filter(can_do_it, MATRIX_INSTRUCTIONS[: MATRIX_INSTRUCTIONS.index(instruction)]))


def configs_for(instruction):
    """An instruction that drops bits is used only where that is asked for."""
    return {"tl.enable_fast_math": True} if instruction.truncates else {}


def movers(instruction):
    """The copy instructions with which threads fetch its result, if it leaves that in a memory of its own."""
    memories = () if instruction.c.layout else instruction.c.memories
    return [each for each in CHIP.copy_instructions if each.registers and each.source in memories]


def threads_for(instruction):
    return max(each.threads for each in (instruction, *movers(instruction)))


def block_for(instruction):
    """A thread count that suits it, and if possible none of its rivals, with a tile that it covers exactly."""
    m, n, k = instruction.shape
    if movers(instruction):
        return threads_for(instruction), m, 4 * n, 2 * k
    counts = [
        units
        for units in (4, 2, 1)
        if not CHIP.lanes or units * instruction.threads <= min(256, CHIP.lanes.max_threads)
    ]
    units = next(
        (n for n in counts if all(n * instruction.threads % threads_for(other) for other in rivals(instruction))),
        counts[0],
    )
    return units * instruction.threads, math.lcm(m * units, 32), math.lcm(n * units, 32), math.lcm(2 * k, 32)


def require(trial, kernel, instruction, subject, better=(), may_refuse=False):
    """Each operation whose remark has `subject` as its code, or as one of its buffers, took it or a better one.

    An instruction that has its own rule may be passed over, with a reason, in a harder form or under a pass config.
    """
    remarks = [each for each in kernel.compiled.report if each.instruction and subject in (each.code, *each.buffers)]
    assert remarks
    for remark in remarks:
        explained = any(reason.startswith(f"{instruction.name}: ") for reason in remark.passed_over)
        excused = trial.subject.settings.pass_configs or (may_refuse and instruction.refuses)
        assert remark.instruction in (instruction.name, *(other.name for other in better)) or (explained and excused), (
            remark
        )


def operands(rng, instruction, m, n, k):
    return small(rng, (m, k), instruction.a.dtype, 2), small(rng, (k, n), instruction.b.dtype, 2)


@cases("instruction", MATRIX_INSTRUCTIONS)
def test_matrix_instruction_in_a_pipelined_loop(trial, rng, instruction):
    threads, m, n, k = block_for(instruction)

    @T.prim_func
    def main(
        A: T.Tensor((m, 3 * k), instruction.a.dtype),
        B: T.Tensor((n, 3 * k), instruction.b.dtype),
        C: T.Tensor((m, n), instruction.c.dtype),
    ):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((m, k), instruction.a.dtype), T.alloc_shared((n, k), instruction.b.dtype)
            c = T.alloc_fragment((m, n), instruction.c.dtype)
            T.clear(c)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(A[0, step * k], a)
                T.copy(B[0, step * k], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C)

    kernel, (a, b) = trial.compile(main, configs_for(instruction)), operands(rng, instruction, m, n, 3 * k)
    require(trial, kernel, instruction, "instruction.gemm", rivals(instruction))
    same(kernel(A=a, B=b.T)["C"], a @ b)


def by_instruction(*variations):
    """The quick tier tries every variation on the best instruction of each engine."""
    firsts = {instruction.engine: instruction for instruction in reversed(MATRIX_INSTRUCTIONS)}.values()
    return [
        pytest.param(
            instruction,
            each,
            id=f"{instruction.name}-{each}",
            marks=[] if instruction in firsts else [pytest.mark.full],
        )
        for instruction in MATRIX_INSTRUCTIONS
        for each in variations
    ]


@pytest.mark.parametrize("instruction, form", by_instruction(*FORMS))
def test_matrix_instruction_in_each_form(trial, rng, instruction, form):
    (threads, m, n, k), gemms = block_for(instruction), FORMS[form]

    @T.prim_func
    def main(
        A: T.Tensor((m, k), instruction.a.dtype),
        At: T.Tensor((k, m), instruction.a.dtype),
        B: T.Tensor((k, n), instruction.b.dtype),
        Bt: T.Tensor((n, k), instruction.b.dtype),
        C: T.Tensor((len(gemms), m, n), instruction.c.dtype),
    ):
        with T.Kernel(1, threads=threads):
            for position, (a_memory, b_memory, flip_a, flip_b, policy) in enumerate(gemms):
                left, right = At if flip_a else A, Bt if flip_b else B
                a, b = (
                    allocate(a_memory, left.shape, instruction.a.dtype),
                    allocate(b_memory, right.shape, instruction.b.dtype),
                )
                c = T.alloc_fragment((m, n), instruction.c.dtype)
                T.copy(left, a)
                T.copy(right, b)
                T.fill(c, 5)
                T.gemm(a, b, c, flip_a, flip_b, policy)
                T.copy(c, C[position, :, :])

    kernel, (a, b) = trial.compile(main, configs_for(instruction)), operands(rng, instruction, m, n, k)
    require(trial, kernel, instruction, "instruction.gemm", rivals(instruction), may_refuse=form != "policies")
    same(kernel(A=a, At=a.T, B=b, Bt=b.T)["C"], a @ b + 5)


@pytest.mark.parametrize("instruction, axis", by_instruction("depth", "rows"))
def test_matrix_instruction_on_slices_with_clear_accum(trial, rng, instruction, axis):
    threads, m, n, k = block_for(instruction)
    down, across = int(axis == "rows"), int(axis == "depth")
    a_shape, b_shape = (m + down * m, k + across * k), (n + down * n, k + across * k)

    @T.prim_func
    def main(
        A: T.Tensor(a_shape, instruction.a.dtype),
        B: T.Tensor(b_shape, instruction.b.dtype),
        C: T.Tensor((2, m, n), instruction.c.dtype),
    ):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared(a_shape, instruction.a.dtype), T.alloc_shared(b_shape, instruction.b.dtype)
            c = T.alloc_fragment((m, n), instruction.c.dtype)
            T.copy(A, a)
            T.copy(B, b)
            T.fill(c, 99)
            for half in T.serial(2):
                i, j, p = half * down * m, half * down * n, half * across * k
                T.gemm(a[i : i + m, p : p + k], b[j : j + n, p : p + k], c, transpose_B=True, clear_accum=half == 0)
            T.copy(c, C[0, :, :])
            T.gemm(a[:m, :k], b[down * n :, across * k :], c, transpose_B=True, clear_accum=True)
            T.copy(c, C[1, :, :])

    kernel, a, b = (
        trial.compile(main, configs_for(instruction)),
        small(rng, a_shape, instruction.a.dtype, 2),
        small(rng, b_shape, instruction.b.dtype, 2),
    )
    require(trial, kernel, instruction, "instruction.gemm", rivals(instruction), may_refuse=True)
    expected = [a[:m, :k] @ b[:n, :k].T + a[-m:, -k:] @ b[-n:, -k:].T, a[:m, :k] @ b[-n:, -k:].T]
    same(kernel(A=a, B=b)["C"], np.stack(expected))


@pytest.mark.parametrize("instruction", COPY_INSTRUCTIONS, ids=lambda instruction: instruction.name)
@cases("width, ragged", product((64, 16, 32, 48, 128), (True, False)), quick=2)
def test_copy_instruction(trial, rng, instruction, width, ragged):
    """The copies of a gemm, where a tile at the edge is cut short."""
    # With deeper operands, a chip may have no room to stage the result that it is to store.
    depth = width if instruction.source == "global" else min(width, 64)
    m, n, k = (104, width + 8, 2 * depth + 8) if ragged else (128, width, 3 * depth)

    @T.prim_func
    def main(A: T.Tensor((m, k), "float16"), B: T.Tensor((k, n), "float16"), C: T.Tensor((m, n), "float16")):
        with T.Kernel(T.ceildiv(m, 64), T.ceildiv(n, width), threads=128) as (p, q):
            a, b = T.alloc_shared((64, depth), "float16"), T.alloc_shared((depth, width), "float16")
            c, staged = T.alloc_fragment((64, width), "float32"), T.alloc_shared((64, width), "float16")
            T.clear(c)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(A[p * 64, step * depth], a)
                T.copy(B[step * depth, q * width], b)
                T.gemm(a, b, c)
            T.copy(c, staged)
            T.copy(staged, C[p * 64, q * width])

    kernel, a, b = trial.compile(main), small(rng, (m, k), limit=2), small(rng, (k, n), limit=2)
    if CHIP.lanes:
        better = [
            other
            for other in COPY_INSTRUCTIONS[: COPY_INSTRUCTIONS.index(instruction)]
            if other.source == instruction.source
        ]
        require(trial, kernel, instruction, "A" if instruction.source == "global" else "C", better)
    same(kernel(A=a, B=b)["C"], a @ b)


@pytest.mark.parametrize(
    "instruction", [each for each in COPY_INSTRUCTIONS if each.vector], ids=lambda instruction: instruction.name
)
@cases("width", [64, 36, 50], quick=2)
def test_copy_instruction_of_each_vector_size(trial, rng, instruction, width):
    """Rows of these widths are multiples of 16, 8 and 4 bytes. The last tile lies partly outside."""

    @T.prim_func
    def main(X: T.Tensor((20, width), "float16"), Y: T.Tensor((24, width), "float16")):
        with T.Kernel(1, threads=64):
            x = T.alloc_shared((8, width), "float16")
            for step in T.Pipelined(3, num_stages=2):
                T.copy(X[step * 8, 0], x)
                T.copy(x, Y[step * 8, 0])

    kernel, x = trial.compile(main), small(rng, (20, width), limit=99)
    if any(2 * width % size == 0 for size in instruction.vector_bytes):
        # A kernel without products has no producer, and so takes the same operation on another engine.
        alike = [other for other in COPY_INSTRUCTIONS if other.vector is instruction.vector]
        require(trial, kernel, instruction, "X" if instruction.source == "global" else "Y", alike)
    same(kernel(X=x)["Y"], padded(x, (0, 0), (24, width)))


def move_cases():
    """The kinds of row move that some matrix instruction could use."""
    for loads, bits in sorted({(move.loads, move.bits) for move in CHIP.row_moves} if CHIP else ()):
        users = [
            each
            for each in MATRIX_INSTRUCTIONS
            if each.a.layout and not each.a.in_place and T.dtype(each.a.dtype).bits == bits
        ]
        if users and (loads or bits == 16):
            yield "load" if loads else "store", users[0]


@cases("direction, instruction", move_cases())
def test_row_move(trial, rng, direction, instruction):
    (threads, m, n, k), dtype = block_for(instruction), instruction.a.dtype

    @T.prim_func
    def main(A: T.Tensor((m, k), dtype), B: T.Tensor((n, k), instruction.b.dtype), C: T.Tensor((m, n), dtype)):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((m, k), dtype), T.alloc_shared((n, k), instruction.b.dtype)
            c, staged = T.alloc_fragment((m, n), instruction.c.dtype), T.alloc_shared((m, n), dtype)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, transpose_B=True, clear_accum=True)
            T.copy(c, staged)
            T.copy(staged, C)

    kernel, a, b = trial.compile(main), small(rng, (m, k), dtype, 1), small(rng, (n, k), instruction.b.dtype, 1)
    moves = {move.operation.name for move in CHIP.row_moves if move.loads == (direction == "load")}
    assert moves & set(kernel.instructions), kernel.instructions
    same(kernel(A=a, B=b)["C"], a @ b.T)
