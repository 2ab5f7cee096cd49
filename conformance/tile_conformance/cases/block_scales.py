"""Products of narrow floats that have a scale for each run along K."""

import ml_dtypes
import numpy as np

import tilelang.language as T
from tile_conformance.kit import cases, same, small

E4M3, E2M1 = "float8_e4m3fn", "float4_e2m1fn"


def packed(values, dtype):
    if dtype != E2M1:
        return values
    codes = values.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4


@cases(
    "a_type, b_type, run, scale_type, form",
    [
        (E2M1, E2M1, 16, "uint32", "tiles"),
        (E4M3, E4M3, 32, "uint8", "whole"),
        (E2M1, E2M1, 16, E4M3, "whole"),
        (E2M1, E2M1, 32, "uint32", "whole"),
        ("float8_e5m2", E2M1, 32, "float8_e8m0fnu", "tiles"),
        (E4M3, E4M3, 32, "uint32", "vector"),
        (E2M1, E2M1, 16, "uint32", "chunked"),
    ],
    quick=2,
)
@cases("flips_b", (True, False), quick=1)
def test_a_block_scaled_product(trial, rng, a_type, b_type, run, scale_type, form, flips_b):
    """The scales are those of all of K, as a matrix or a vector; or those of one tile, in rows or in chunks."""
    m, n, bk = (128, 128, 128) if form == "chunked" else (64, 32, 64)
    k = 2 * bk
    columns = k // run // T.dtype(scale_type).bytes
    by_tile = form in ("tiles", "chunked")
    width = () if form == "vector" else (columns // 2 if by_tile else columns,)
    settings = {"sf_a_granularity_k": run, "sf_b_granularity_k": run, "transpose_B": flips_b}
    if form == "chunked":
        settings["sf_layout"] = "blockscaled_chunk_kmajor"

    @T.prim_func
    def main(
        A: T.Tensor((m, k), a_type),
        B: T.Tensor((n, k) if flips_b else (k, n), b_type),
        SA: T.Tensor((m, columns), scale_type),
        SB: T.Tensor((n, columns), scale_type),
        C: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((m, bk), a_type), T.alloc_shared((n, bk) if flips_b else (bk, n), b_type)
            sa, sb = T.alloc_shared((m, *width), scale_type), T.alloc_shared((n, *width), scale_type)
            c = T.alloc_fragment((m, n), "float32")
            for step in T.Pipelined(2, num_stages=2):
                T.copy(A[0, step * bk], a)
                T.copy(B[0, step * bk] if flips_b else B[step * bk, 0], b)
                T.copy(SA[0, step * width[0]] if by_tile else SA, sa)
                T.copy(SB[0, step * width[0]] if by_tile else SB, sb)
                T.gemm_blockscaled(a, b, c, sa, sb, clear_accum=step == 0, k_start=step * bk, **settings)
            T.copy(c, C)

    def scales(rows):
        """The scale of each element, and the tensor that holds them."""
        kind = ml_dtypes.float8_e4m3fn if run == 16 else ml_dtypes.float8_e8m0fnu
        values = rng.choice([0, 3 / 512, 1.25, 0.25, 1] if run == 16 else [0.125, 0.5, 1, 4], (rows, k // run))
        if run == 16 and rows == n:
            values = values.round()  # so that float32 holds every sum
        stored = values if scale_type.startswith("float") else values.astype(kind).view(scale_type)
        if form == "chunked":
            stored = np.hstack([each.reshape(4, 32, -1).T.reshape(rows, -1) for each in np.hsplit(stored, 2)])
        return values.repeat(run, axis=1), stored

    a, b, (of_a, sa), (of_b, sb) = small(rng, (m, k)), small(rng, (k, n)), scales(m), scales(n)
    stored = {"A": packed(a, a_type), "B": packed(np.ascontiguousarray(b.T) if flips_b else b, b_type)}
    same(trial.run(main, **stored, SA=sa, SB=sb)["C"], (a * of_a) @ (b * of_b.T))
