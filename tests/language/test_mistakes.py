"""A mistake is refused with its line, its cause and a fix. What only looks like one is let through."""

import sys
import traceback

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang_core import ir
from tilelang_core.errors import ResourceError, TileLangError, UnsupportedError
from tilelang_core.passes.check.limits import check
from tilelang_core.plugin.chip import Chip, Engine, Lanes, Memory
from tilelang_core.plugin.options import Options


def program(body, threads=128):
    @T.prim_func
    def main(X: T.Tensor((64, 32), "float16")):
        with T.Kernel(2, threads=threads):
            body(X, T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32"))

    return main


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda X, s, f: T.copy(s, f), "s.* is 64×32, but the destination .* is 64×64"),
        (lambda X, s, f: T.copy(X[0:64, :], s[0:32, :]), "is 64×32, but the destination"),
        (lambda X, s, f: T.copy(X[0], s), "2 dimensions, but is given 1"),
        (lambda X, s, f: T.copy(X, s, disable_tmaa=True), "Did you mean `disable_tma`"),
        (lambda X, s, f: T.gemm(s, s, f), "shapes of T.gemm disagree"),
        (lambda X, s, f: T.gemm(s, T.alloc_shared((32, 64), "bfloat16"), f), "inputs of one dtype"),
        (lambda X, s, f: T.reduce_sum(s, T.alloc_fragment(32, "float32")), "Did you mean dim=0"),
        (lambda X, s, f: T.reduce_max(s, f, dim=2), "there is no dim=2"),
        (lambda X, s, f: T.alloc_shared(4, "fp16"), "Did you mean 'float16'"),
        (lambda X, s, f: T.alloc_fragmnet(4, "float16"), "Did you mean T.alloc_fragment"),
        (lambda X, s, f: T.tma_gather4(X, s), "not supported yet.*Use T.copy"),
        (lambda X, s, f: tilelang.lower(X), "not supported yet.*get_kernel_source"),
        (lambda X, s, f: T.fill(s[60:70, :], 0), "reaches past the end"),
        (lambda X, s, f: T.reshape(s, (7, 7)), "Keep the total number of bits"),
        (lambda X, s, f: [T.clear(s) for _ in T.Parallel(2)], "cannot be inside T.Parallel"),
        (lambda X, s, f: min(X[0, 0], 1), "cannot take its truth value.*@T.macro"),
        (lambda X, s, f: [1, 2][T.get_thread_binding()], "Python needs a number"),
        (lambda X, s, f: f * 2, "no arithmetic.*T.Parallel"),
        (lambda X, s, f: X.size(0), "has `.shape`"),
        (lambda X, s, f: X[0, 0].half(), r"use T.\* functions"),
        (lambda X, s, f: T.Parallel((8, 8)), "Give the items separately"),
        (lambda X, s, f: T.alloc_shared("float16", (8, 8)), "a shape comes before its dtype"),
        (lambda X, s, f: T.exp(), "missing 1 required"),
        (lambda X, s, f: T.const("n"), "only for a function that @tilelang.jit runs"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(TileLangError, match=f"(?s){message}") as caught:
        program(body)
    error = caught.value
    assert (error.span.file, error.span.line) == (__file__, body.__code__.co_firstlineno)
    assert error.fix
    ours = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    assert not ours or sys.version_info < (3, 11)  # 3.10 re-raises with the traceback that it first saw


def test_missing_names_can_be_probed_and_patched(monkeypatch):
    assert not hasattr(T, "clc_try_cancel") and not hasattr(T, "gemm_v1")
    monkeypatch.setattr(T, "gemm_v1", T.gemm, raising=False)
    assert T.gemm_v1 is T.gemm


def in_parallel(statement):
    @T.prim_func
    def main(X: T.Tensor((8, 64))):
        with T.Kernel(2) as b:
            s, r = T.alloc_shared((8, 64), "float32"), T.alloc_fragment(8, "float32")
            for i, j in T.Parallel(8, 64):
                statement(X, s, r, b, i, j)

    return main


@T.macro
def fold(s, i, j):
    if j < 32:
        s[i, j] += s[i, j + 32]


def put(buffer, index, value):
    buffer[index] = value


@T.macro
def put_if(condition, buffer, index, value):
    if condition:
        buffer[index] = value


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (lambda X, s, r, b, i, j: put(r, i, r[i] * s[i, j]), r"iterations \(i=0, j=0\) and \(i=0, j=1\) both write"),
        (lambda X, s, r, b, i, j: put(s, (i, 0), s[i, 0] + 1), "both write"),
        (lambda X, s, r, b, i, j: put(r, i, T.max(r[i] / 2, s[i, j])), "both write"),
        (lambda X, s, r, b, i, j: put(X, (b, i + j), s[i, j]), "both write"),
        (lambda X, s, r, b, i, j: put_if(b + i < 5, X, (i, j // 2), j), "both write"),
        (lambda X, s, r, b, i, j: put(s, (i, j), s[i, 63 - j]), "which another iteration writes"),
        (lambda X, s, r, b, i, j: put(T.alloc_local(64, "int32"), j, 1), "Each thread has its own"),
        (lambda X, s, r, b, i, j: put(s, (i, j + 1), 0), "Index 1 of s reaches 64"),
        (lambda X, s, r, b, i, j: put(X, (i, j), r[i + b]), "Index 0 of r reaches 8"),
    ],
)
def test_races_and_overruns(statement, message):
    with pytest.raises(TileLangError, match=message):
        check(in_parallel(statement), None, Options())


@pytest.mark.parametrize(
    "statement",
    [
        lambda X, s, r, b, i, j: put(r, i, X[i, 0]),
        lambda X, s, r, b, i, j: put(X, (i, j // 32), s[i, j // 32]),
        lambda X, s, r, b, i, j: put(X, (i, j // 32), s[i, (b * 64 + j) // 32]),
        lambda X, s, r, b, i, j: put_if(j == 0, r, i, r[i] + s[i, j]),
        lambda X, s, r, b, i, j: put_if(s[i, j] > 0, r, i, j),
        lambda X, s, r, b, i, j: put(X, (i, T.if_then_else(j < 5, j, -1)), s[i, j]),
        lambda X, s, r, b, i, j: fold(s, i, j),
        lambda X, s, r, b, i, j: put(X, (i, j), T.if_then_else(j < 63, s[i, j + 1], 0)),
        lambda X, s, r, b, i, j: put(X, (i, j), r[i - i]),
    ],
)
def test_valid_loops_pass(statement):
    given = in_parallel(statement)
    assert check(given, None, Options()).launches[0].body == given.launches[0].body


def test_an_output_that_a_setting_leaves_unused_is_zero():
    saving = False

    @T.prim_func
    def main(Y: T.Tensor(4), Saved: T.Tensor(4), Forgotten: T.Tensor(4)):
        with T.Kernel(1):
            T.clear(Y)
            if saving:
                T.clear(Saved)

    assert not tilelang.compile(main, out_idx=[0, 1])(torch.empty(4))[1].any()
    with pytest.raises(TileLangError, match="output Forgotten is never written"):
        tilelang.compile(main, out_idx=[0, 2])


def test_an_output_must_be_written():
    with pytest.raises(TileLangError, match="output X is never written"):
        tilelang.compile(program(lambda X, s, f: T.copy(X, s)), out_idx=0)()


@pytest.mark.parametrize(
    ("body", "threads", "error", "message"),
    [
        (lambda X, s, f: T.clear(f), 512, ResourceError, "512 threads"),
        (lambda X, s, f: T.clear(s), 128, UnsupportedError, "small has no float16"),
        (lambda X, s, f: T.sync_grid(), 128, UnsupportedError, "sync_grid"),
        (lambda X, s, f: T.clear(T.alloc_fragment((4096, 4096), "int32")), 128, ResourceError, "the limit is"),
    ],
)
def test_limits_of_a_chip(body, threads, error, message):
    chip = Chip(
        name="small",
        lanes=Lanes(width=32, max_threads=256),
        memories=(Memory(name="shared", capacity=1024),),
        engines=(Engine(name="lanes"),),
        dtypes=frozenset(ir.DTYPES) - {"float16"},
    )
    with pytest.raises(error, match=message):
        check(program(body, threads), chip, Options())


def test_runaway_programs_are_stopped(monkeypatch):
    @T.macro
    def forever(X, s, f):
        forever(X, s, f)

    with pytest.raises(ResourceError, match="nest too deeply"):
        program(forever)
    monkeypatch.setattr("tilelang_core.language.trace.MOST_STATEMENTS", 100)
    with pytest.raises(ResourceError, match="more than 100 statements"):
        program(lambda X, s, f: [T.clear(s) for _ in range(101)])
