"""A pipelined product, which compilers transform the most, beside constructs that they must not disturb."""

from itertools import product

import numpy as np
import pytest

import tilelang.language as T
from tile_conformance.kit import cases, same, small

pytestmark = pytest.mark.thread_level
TWISTS = (
    "some_blocks_return",
    "threads_in_two_dimensions",
    "wide_indices",
    "an_operand_takes_atomics",
    "an_operand_is_patched_by_one_thread",
    "an_operand_is_viewed_as_bits",
    "one_element_of_the_result_is_set",
    "the_result_is_viewed_as_bits",
    "one_warp_doubles_the_result",
    "a_variable_counts_the_rounds",
    "each_thread_counts_its_elements",
    "the_result_decides_when_to_stop",
    "a_ticket_picks_the_tile",
    "the_author_synchronises",
)


@cases("twist, threads", product(TWISTS, (128, 256, 96)), quick=14)
def test_a_pipelined_product_where(trial, rng, twist, threads):
    block = (32, threads // 32) if twist == "threads_in_two_dimensions" else threads

    @T.prim_func
    def main(
        A: T.Tensor((5, 64, 96), "float16"),
        B: T.Tensor((96, 64), "float16"),
        C: T.Tensor((5, 64, 64), "float32"),
        Counts: T.Tensor((5,), "int32"),
    ):
        with T.Kernel(5, threads=block) as number:
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            c, count = T.alloc_fragment((64, 64), "float32"), T.alloc_var("int32")
            ticket, tx = T.alloc_shared((1,), "int32"), T.get_thread_binding()
            if twist == "some_blocks_return" and number % 2 == 1:
                T.thread_return()
            if twist == "a_ticket_picks_the_tile" and tx == 0:
                ticket[0] = T.atomic_add(Counts[0], 1, return_prev=True)
            item = ticket[0] if twist == "a_ticket_picks_the_tile" else number
            for k in T.Pipelined(T.int64(3) if twist == "wide_indices" else 3, num_stages=2):
                T.copy(A[item, 0, k * 32], a)
                T.copy(B[k * 32, 0], b)
                if twist == "an_operand_takes_atomics":
                    for i, j in T.Parallel(64, 4):
                        T.atomic_add(a[i, 5], j)
                if twist == "an_operand_is_patched_by_one_thread" and tx == 37:
                    a[9, 17] = 7
                if twist == "an_operand_is_viewed_as_bits":
                    bits = T.view(a, (64, 16), "int32")
                    for i, j in T.Parallel(64, 16):
                        bits[i, j] = bits[i, j] ^ 0x8000
                if twist == "the_author_synchronises":
                    T.sync_threads()
                T.gemm(a, b, c)
                if twist == "one_element_of_the_result_is_set":
                    c[k, 5] = c[63, k]
                if twist == "a_variable_counts_the_rounds":
                    count += 1
                if twist == "the_result_decides_when_to_stop" and c[3, 4] > 0:
                    break
            if twist == "the_result_is_viewed_as_bits":
                raw = T.view(c, dtype="int32")
                for i, j in T.Parallel(64, 64):
                    raw[i, j] = raw[i, j] & 0x7FFFFFFF
            if twist == "one_warp_doubles_the_result" and tx < 32:
                for i, j in T.Parallel(64, 64):
                    c[i, j] *= 2
            for i, j in T.Parallel(64, 64):
                C[item, i, j] = c[i, j] + (count if twist == "a_variable_counts_the_rounds" else 0)
                if twist == "each_thread_counts_its_elements":
                    count += 1
            if twist == "each_thread_counts_its_elements":
                T.atomic_add(Counts[item], count)

    a, b = small(rng, (5, 64, 96)), small(rng, (96, 64))
    got = trial.run(main, A=a, B=b, Counts=np.zeros(5))
    same(got["C"], [expected(twist, item, each.copy(), b) for item, each in enumerate(a)])
    if twist == "each_thread_counts_its_elements":
        same(got["Counts"], 64 * 64)


def expected(twist, item, a, b):
    c = np.zeros((64, 64))
    if twist == "an_operand_takes_atomics":
        a[:, 5::32] += 6
    if twist == "an_operand_is_patched_by_one_thread":
        a[9, 17::32] = 7
    if twist == "an_operand_is_viewed_as_bits":
        a[:, ::2] *= -1
    for k in range(3):
        c += a[:, k * 32 : k * 32 + 32] @ b[k * 32 : k * 32 + 32]
        if twist == "one_element_of_the_result_is_set":
            c[k, 5] = c[63, k]
        if twist == "the_result_decides_when_to_stop" and c[3, 4] > 0:
            break
    return {
        "some_blocks_return": c * np.nan if item % 2 else c,
        "the_result_is_viewed_as_bits": np.abs(c),
        "one_warp_doubles_the_result": 2 * c,
        "a_variable_counts_the_rounds": c + 3,
    }.get(twist, c)
