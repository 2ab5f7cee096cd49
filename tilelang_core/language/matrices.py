"""Matrix products."""

from __future__ import annotations

import enum
from typing import Any, Literal

from tilelang_core import ir
from tilelang_core.language import barriers
from tilelang_core.language.buffers import Tile, region_of, shown, store
from tilelang_core.language.diagnostics import invalid, unsupported
from tilelang_core.language.extensions import extensible
from tilelang_core.language.loops import Hints
from tilelang_core.language.settings import read_setting, torch_truncates_float32
from tilelang_core.language.trace import current, emit
from tilelang_core.language.values import Scalar, Value, truth

_POLICIES: tuple[Literal["square", "rows", "columns"], ...] = ("square", "rows", "columns")


class GemmWarpPolicy(enum.IntEnum):
    """How warps divide a product: as evenly as possible, by rows, or by columns. It changes only speed."""

    Square = 0
    FullRow = 1
    FullCol = 2


def matrix(tile: Tile, role: str) -> ir.Region:
    region = region_of(tile)
    if isinstance(tile, Value) and len(region.origin) >= 2:
        rest = (size - start for size, start in zip(region.buffer.shape[-2:], region.origin[-2:], strict=True))
        region = ir.Region(region.buffer, region.origin, (*region.extents[:-2], *rest))
    if len(region.extents) < 2 or any(extent is not ir.ONE for extent in region.extents[:-2]):
        cause = f"{role} of T.gemm must be a matrix, but {tile} is {shown(region.extents)}."
        raise invalid(cause, "Give it two dimensions; any before them must have extent 1.")
    if not ir.is_constant(region.extents):
        raise invalid(f"The size of {tile} is not constant.", "Multiply whole tiles; a copy pads them with zeros.")
    if region.buffer.memory == ir.LOCAL or (role == "C" and region.buffer.memory == ir.GLOBAL):
        fix = "Allocate it with T.alloc_fragment."
        raise invalid(f"{role} of T.gemm cannot be the {region.buffer.memory} buffer {region.buffer.name}.", fix)
    return region


def _check_types(a: ir.Buffer, b: ir.Buffer, c: ir.Buffer, may_differ: bool = False) -> None:
    may_differ = may_differ or (a.dtype.startswith("float8") and b.dtype.startswith("float8"))
    if a.dtype != b.dtype and not may_differ:
        cause = f"T.gemm needs inputs of one dtype, but {a.name} is {a.dtype} and {b.name} is {b.dtype}."
        raise invalid(cause, "Convert one of them with T.copy into a tile of the other's dtype.")
    if a.dtype.is_float != c.dtype.is_float or c.dtype.bits < 16:
        wanted = "float32" if a.dtype.is_float else "int32"
        raise invalid(f"A product of {a.dtype} cannot accumulate in {c.dtype}.", f"Allocate {c.name} as {wanted}.")


@extensible
def gemm(
    A: Tile,
    B: Tile,
    C: Tile,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy | int = GemmWarpPolicy.Square,
    clear_accum: Scalar = False,
    k_pack: int = 1,
    wg_wait: int = 0,
    mbar: Tile | None = None,
    annotations: Hints = None,
) -> None:
    """`C += A @ B`, on the chip's matrix instructions where one fits, and as scalar multiply-adds otherwise.

    `A` and `B` have one dtype, or are both float8. The order of the sum is the compiler's, so targets may differ by
    rounding. `kernel.report` names the instruction that was taken, and why any other was not.

    Args:
        A: M×K, in shared memory or a fragment.
        B: K×N, likewise.
        C: M×N, a fragment or a shared tile. It has 16 bits or more, and is a float if `A` is one.
        transpose_A: `A` is stored as K×M.
        transpose_B: `B` is stored as N×K.
        policy: How warps share out `C`: `T.GemmWarpPolicy.Square`, `FullRow` or `FullCol`. It is a hint.
        clear_accum: Where it holds, the old `C` is ignored. It may be a run-time value, such as `k == 0`.
        k_pack: It has no effect.
        wg_wait: It has no effect: the next statement sees the result.
        mbar: Where `C` is from `T.alloc_tmem`, a barrier that gets one arrival when the product is done.
        annotations: Hints, which have no effect.

    Examples:
        ```python
        @tilelang.jit
        def gram(X: T.Tensor((16, 32), "float16"), Y: T.Tensor((16, 16), "float32")):
            with T.Kernel(1, threads=32):
                x = T.alloc_shared((16, 32), "float16")
                y = T.alloc_fragment((16, 16), "float32")
                T.copy(X, x)
                T.gemm(x, x, y, transpose_B=True, clear_accum=True)
                T.copy(y, Y)

        x = torch.randint(-2, 3, (16, 32)).float()
        gram(x.half(), y := torch.empty(16, 16))
        assert torch.equal(y, x @ x.T)
        ```
    """
    if mbar is not None and not region_of(C).buffer.storage.held_by_engine:
        raise unsupported("Only a T.gemm into tensor memory reports to a barrier.", "Arrive at it afterwards.")
    multiply(A, B, C, transpose_A, transpose_B, policy, clear_accum)
    if mbar is not None:
        barriers.signal_after_products(mbar)


def multiply(
    A: Tile,
    B: Tile,
    C: Tile,
    transpose_A: bool,
    transpose_B: bool,
    policy: GemmWarpPolicy | int,
    clear_accum: Scalar,
    positions: ir.Region | None = None,
    **fields: Any,
) -> None:
    """Checks and emits a product. With `positions`, `A` is sparse. `fields` are further ones of the `Gemm`."""
    if policy not in tuple(GemmWarpPolicy):
        raise invalid(f"{policy!r} is not a warp policy.", "Use T.GemmWarpPolicy.Square, FullRow or FullCol.")
    a, b, c = matrix(A, "A"), matrix(B, "B"), matrix(C, "C")
    m, k = a.extents[-2:][:: -1 if transpose_A else 1]
    k = k * 2 if positions else k
    depth, n = b.extents[-2:][:: -1 if transpose_B else 1]
    n = n * 2 if fields.get("paired") else n
    if k is not depth or (m, n) != c.extents[-2:]:
        left, right = (f"{tile} transposed" if flag else tile for tile, flag in ((A, transpose_A), (B, transpose_B)))
        verb = "stands for" if positions else "is"
        raise invalid(
            f"The shapes of T.gemm disagree: {left} {verb} {m}×{k}, {right} is {depth}×{n}, "
            f"{C} is {shown(c.extents[-2:])}.",
            "They must be M×K, K×N and M×N. Check transpose_A and transpose_B.",
        )
    _check_types(a.buffer, b.buffer, c.buffer, may_differ="scalings" in fields)
    total = c
    if c.buffer.memory == ir.SHARED and not c.buffer.storage.held_by_engine:
        total = ir.Region.whole(ir.Buffer(f"{c.buffer.name}_sum", (m, n), c.buffer.dtype, ir.FRAGMENT))
        emit(ir.Copy(c, total))
    if a.buffer.dtype == ir.FLOAT32:
        read_setting(torch_truncates_float32)  # Compiling reads it, so a change must lead to a new kernel.
    transposes = bool(transpose_A), bool(transpose_B)
    may_truncate = not current().tfloat32.isdisjoint((a.buffer, b.buffer))
    how = truth(clear_accum), _POLICIES[policy]
    emit(ir.Gemm(a, b, total, *transposes, *how, may_truncate=may_truncate, positions=positions, **fields))
    if total is not c:
        emit(ir.Copy(total, c))


def dp4a(A: Tile, B: Tile, C: Value) -> None:
    """Adds to the int32 element `C` the dot product of the four 8-bit integers from `A` and from `B` on."""
    a, b, c = region_of(A), region_of(B), region_of(C)
    if not all(each.buffer.dtype.is_integer and each.buffer.dtype.bits == 8 for each in (a, b)):
        raise invalid("T.dp4a multiplies 8-bit integers.", "Pass elements of int8 buffers.")

    def factor(region: ir.Region, offset: int) -> ir.Expr:
        return ir.cast(ir.Load(region.buffer, (*region.origin[:-1], region.origin[-1] + offset)), ir.INT32)

    products = ir.total(factor(a, offset) * factor(b, offset) for offset in range(4))
    store(c.buffer, c.origin, Value(ir.Load(c.buffer, c.origin) + products))
