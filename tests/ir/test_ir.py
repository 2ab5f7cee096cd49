import math

import pytest

from tilelang_core import ir
from tilelang_core.errors import CompilerBug, Span

X = ir.Buffer("X", ir.as_exprs([8, 8]), ir.FLOAT32, ir.GLOBAL)
TILE = ir.Buffer("tile", ir.as_exprs([4, 8]), ir.FLOAT32, ir.SHARED)


def test_equal_expressions_are_one_object_and_equal_names_are_not():
    i, twin = ir.Var("i"), ir.Var("i")
    assert i * 4 + 1 is i * 4 + 1
    assert i + 1 is not twin + 1
    assert ir.Const(0.0, ir.FLOAT32) is not ir.Const(-0.0, ir.FLOAT32)
    assert ir.Const(math.nan, ir.FLOAT32) is ir.Const(math.nan, ir.FLOAT32)


@pytest.mark.parametrize(
    ("op", "a", "b", "dtype", "expected"),
    [
        ("floordiv", -7, 2, ir.INT32, -4),
        ("floormod", 7, -2, ir.INT32, -1),
        ("truncdiv", -7, 2, ir.INT32, -3),
        ("truncmod", -7, 2, ir.INT32, -1),
        ("add", 200, 100, ir.UINT8, 44),
        ("shl", 100, 1, ir.INT8, -56),
    ],
)
def test_constants_fold_as_the_hardware_would_compute_them(op, a, b, dtype, expected):
    assert ir.apply(op, ir.Const(a, dtype), ir.Const(b, dtype)) is ir.Const(expected, dtype)


def test_what_may_trap_or_meet_a_nan_is_not_folded():
    assert isinstance(ir.Const(1) // 0, ir.Op)
    assert isinstance(X[0, 0] * 0.0, ir.Op)


def test_effects_reach_through_views_indices_and_nesting():
    view = ir.Buffer("view", ir.as_exprs([32]), ir.INT32, ir.SHARED, base=TILE)
    i = ir.Var("i")
    loop = ir.For(i, ir.Const(4), (ir.Store(X, (view[i], i), ir.Const(1, ir.FLOAT32)),))
    assert (ir.reads([loop]), ir.writes([loop])) == ({TILE}, {X})


def test_a_rewrite_keeps_what_it_does_not_change_and_passes_spans_on():
    kept, changed = ir.Barrier(), ir.Jump("return", span=Span("kernel.py", 7))
    first, second = ir.rewrite((kept, changed), stmt=lambda stmt: ir.Barrier() if stmt is changed else None)
    assert first is kept
    assert second.span == changed.span


def test_a_clone_can_stand_beside_its_original():
    i, j = ir.Var("i"), ir.Var("j")
    block = (ir.For(i, ir.Const(4), (ir.Let(j, i + 1), ir.Store(TILE, (i, j), X[i, j]))),)
    ir.verify_block((*block, *ir.clone(block)), [])
    with pytest.raises(CompilerBug, match="bound twice"):
        ir.verify_block((*block, *block), [])


@pytest.mark.parametrize(
    ("stmt", "problem"),
    [
        (ir.Store(TILE, (ir.Var("stray"), ir.ZERO), X[0, 0]), "outside its scope"),
        (ir.Store(TILE, (ir.ZERO,), X[0, 0]), "wrong number of indices"),
        (ir.Store(TILE, (ir.ZERO, ir.ZERO), ir.ONE), "wrong type"),
        (ir.If(ir.ONE, ()), "not a bool"),
        (ir.Copy(ir.Region.whole(X), ir.Region.whole(TILE)), "differ in shape"),
        (ir.Parallel((ir.Var("i"),), (ir.ONE,), (ir.Fill(ir.Region.whole(TILE), X[0, 0]),)), "out of place"),
    ],
)
def test_the_verifier_blames_the_compiler(stmt, problem):
    with pytest.raises(CompilerBug, match=problem) as caught:
        ir.verify_block((stmt,), [])
    assert "bug in the compiler" in str(caught.value)


def test_the_printer_tells_apart_what_has_one_name():
    i, twin = ir.Var("i"), ir.Var("i")
    copy = ir.Copy(ir.Region(X, ((i - twin) * 4, ir.ZERO), TILE.shape), ir.Region.whole(TILE))
    nest = ir.For(i, ir.Const(2), (ir.For(twin, i, (copy,), stages=2),))
    assert ir.show(nest).splitlines() == [
        "for i in serial(2):",
        "    for i'1 in serial(i, stages=2):",
        "        copy(X[(i - i'1) * 4 :+ 4, 0 :+ 8], tile)",
    ]
