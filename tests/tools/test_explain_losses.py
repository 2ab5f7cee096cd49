"""Each loss is named at its line, and the remedy that the text gives ends it."""

import warnings

import pytest

import tilelang
import tilelang.language as T
from tests.tools.test_explain import notes
from tilelang_core.tools.explain import conflicts

NARROW = "is not moved 16 bytes at a time"


@pytest.fixture(autouse=True)
def without_simulation(monkeypatch):
    monkeypatch.setattr(conflicts, "count", lambda *_: conflicts.Conflicts({}, ""))


def explained(program, target="sim:sm_80", **options):
    return tilelang.compile(program, target=target, **options).explain()


def rows(pitch=512, width=512, threads=32, index=lambda j, start, order: j):
    @T.prim_func
    def main(
        X: T.Tensor((4, pitch), "float32"),
        Order: T.Tensor((512,), "int32"),
        Y: T.Tensor((4, 512), "float32"),
        start: T.int32,
    ):
        with T.Kernel(4, threads=threads) as row:
            for j in T.Parallel(width):
                Y[row, j] = X[row, index(j, start, Order)] * 2

    return main


def shifted(j, start, order):
    return start + j


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"pitch": 514}, "its rows are 514 elements apart; pad them to a multiple of 4"),
        ({"width": 510}, "extent 510 is no multiple of 4"),
        ({"threads": 256}, "a thread has only 2 of the loop's elements"),
        ({"index": shifted}, "`start` is not known to be a multiple of 4"),
        ({"index": lambda j, start, order: order[j]}, "its index comes from data"),
        ({"index": lambda j, start, order: 3 * j}, "no index of the loop steps through neighbours"),
    ],
)
def test_a_narrow_access_has_its_reason(settings, reason):
    found = notes(explained(rows(**settings)), "Y[row, j] =")
    assert reason in found.partition(f"X {NARROW}")[2].partition(NARROW)[0]


def test_the_remedies_make_it_wide():
    assert NARROW not in explained(rows())
    assert NARROW not in explained(rows(index=lambda j, start, order: start // 4 * 4 + j))


def test_hints_and_pass_configs_without_effect_are_named():
    @T.prim_func
    def main(X: T.Tensor((T.dynamic("n"),), "float32"), Y: T.Tensor((512,), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((512,), "float32")
            T.use_swizzle(4)
            T.no_set_max_nreg()
            T.copy(X[0], tile, 4, disable_tma=True)
            T.copy(tile, Y, coalesced_width=None, disable_tma=False)

    configs = {"tl.disable_safe_memory_legalize": True, "tl.enable_fast_math": True, "tl.disable_wgmma": True}
    text = explained(main, pass_configs=configs)
    assert "T.no_set_max_nreg has no effect" in notes(text, "T.no_set_max_nreg()")
    assert all(f"`{name}` has no effect" in notes(text, "T.copy(X[0]") for name in ("coalesced_width", "disable_tma"))
    assert "ignored" not in notes(text, "T.copy(tile, Y")
    assert "T.use_swizzle has no effect" in notes(text, "T.Kernel(1)")
    assert text.count("the pass config") == 1 and "'tl.disable_safe_memory_legalize' has no effect" in text
    assert "multiple of 16 bytes, and 0 < n" in text


def product(steps=lambda block, Lengths: 8, prints=False):
    @T.prim_func
    def main(
        A: T.Tensor((64, 512), "float16"), Lengths: T.Tensor((512,), "int32"), C: T.Tensor((512, 64, 64), "float32")
    ):
        with T.Kernel(512, threads=128) as block:
            a = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            for step in T.Pipelined(steps(block, Lengths), num_stages=2):
                T.copy(A[0, step * 64], a)
                T.gemm(a, a, c, transpose_B=True)
                if prints:
                    T.print(step)
            T.copy(c, C[block, :, :])

    return main


def test_a_grid_that_is_not_persistent_has_the_line_that_prevents_it():
    def codes(program):
        return {remark.code: remark for remark in tilelang.compile(program, target="sim:sm_90a").report}

    assert "schedule.not_persistent" not in codes(product())
    ragged = codes(product(lambda block, Lengths: Lengths[block]))
    assert "schedule.persistent" in ragged or "T.Pipelined" in ragged["schedule.not_persistent"].span.text


def test_serialised_products_are_named_at_the_gemm():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = notes(explained(product(prints=True), "sm_90a"), "T.gemm(a, a, c")
    assert "serialized" in found and "take T.print" in found


def test_spills_and_arrays_in_memory_are_named():
    @T.prim_func
    def main(X: T.Tensor((1024, 96), "float32"), Y: T.Tensor((1024, 96), "float32"), pick: T.int32):
        with T.Kernel(1, threads=1024):
            held = T.alloc_fragment((1024, 96), "float32")
            table = T.alloc_local((64,), "float32")
            T.copy(X, held)
            for k in T.serial(pick):
                table[k & 63] = X[0, k]
                for i, j in T.Parallel(1024, 96):
                    held[i, j] = held[i, j] * held[i, j] + table[pick & 63]
            T.copy(held, Y)

    text = explained(main, "sm_80")
    assert "table is indexed at run time" in notes(text, "table[k & 63] =")
    assert "bytes spill" in text and "held 96" in text


def long_sum(kind):
    @T.prim_func
    def main(
        A: T.Tensor((64, 8192), "float16"), B: T.Tensor((8192, 64), "float16"), C: T.Tensor((2, 64, 64), "float32")
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float16" if kind == "narrow" else "float32")
            T.fill(total, 1)
            if kind == "started":
                T.copy(B[0:32, :], total[0:32, :])
            if kind == "written":
                T.clear(C[1, :, :])
            for k in T.Pipelined(128, num_stages=3):
                T.copy(A[0, k * 64], a)
                T.copy(B[k * 64, 0], b)
                T.gemm(a, b, total)
            T.copy(total, C[0, :, :])
            if kind == "threads":
                C[1, 0, T.get_thread_binding()] = 1

    return main


@pytest.mark.parametrize(
    ("kind", "line", "reason"),
    [
        ("narrow", "T.Pipelined", "total is float16"),
        ("started", "T.Pipelined", "total does not start at zero"),
        ("written", "T.clear(C[1, :, :])", "a tensor that the kernel writes"),
        ("threads", "get_thread_binding", "sees its threads"),
    ],
)
def test_idle_cores_are_explained(kind, line, reason):
    explanation = explained(long_sum(kind), "sim:sm_90a")
    assert "only 1 of about 132 cores" in explanation
    assert reason in notes(explanation, line)


def test_a_shared_sum_leaves_nothing_to_explain():
    assert "cores get a block" not in explained(long_sum("plain"), "sim:sm_90a")


def test_a_launch_that_cannot_start_early_is_explained():
    @T.prim_func
    def main(X: T.Tensor((2,), "int32")):
        with T.Kernel(2, threads=32) as block:
            X[block] = block
            T.sync_grid()

    assert "cannot overlap the end of the one before" in notes(explained(main, "sim:sm_90a"), "T.sync_grid")
