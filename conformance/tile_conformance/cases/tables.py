"""The chip's description agrees with itself, and its limits are enforced."""

from collections import Counter

import pytest

import tilelang.language as T
from tile_conformance.kit import BASE_TYPES, cases
from tile_conformance.plugin import subject
from tilelang_core import ir
from tilelang_core.errors import ResourceError
from tilelang_core.ir import explicit
from tilelang_core.layout import SLOT, THREAD

pytestmark = pytest.mark.base
CHIPS = [subject().chip] if subject().chip else []
WITH_LANES = [chip for chip in CHIPS if chip.lanes]


@cases("chip", CHIPS)
def test_declares_the_base_and_only_known_names(chip):
    assert {*BASE_TYPES, "bool"} <= chip.dtypes <= set(ir.DTYPES)
    known = (*vars(ir.operations).values(), *vars(explicit).values())
    assert chip.operations <= {each.name for each in known if isinstance(each, ir.Operation)}


@cases("chip", CHIPS)
def test_names_are_unique(chip):
    for table in (chip.memories, chip.engines, chip.matrix_instructions, chip.copy_instructions):
        assert [name for name, count in Counter(each.name for each in table).items() if count > 1] == []
    assert len({(rule.first, rule.then) for rule in chip.sync_rules}) == len(chip.sync_rules)
    assert not chip.producer or chip.producer.role in {engine.role for engine in chip.engines[1:]}


@cases("chip", CHIPS)
def test_matrix_instructions(chip):
    for each in chip.matrix_instructions:
        assert {each.a.dtype, each.b.dtype, each.c.dtype} <= chip.dtypes, each.name
        assert each.expand or not chip.lanes, each.name
        assert not each.max_n or each.max_n % each.shape[1] == 0, each.name
        if chip.lanes:
            assert each.threads <= chip.lanes.max_threads, each.name
            assert each.threads == 1 or each.threads % chip.lanes.width == 0, each.name
            moves = {(copy.source, copy.destination) for copy in chip.copy_instructions if copy.registers}
            there_and_back = {(ir.FRAGMENT, each.c.memories[0]), (each.c.memories[0], ir.FRAGMENT)}
            assert each.c.layout or there_and_back <= moves, f"threads cannot reach the result of {each.name}"


@cases("chip", WITH_LANES)
def test_copy_instructions(chip):
    for each in chip.copy_instructions:
        assert (each.expand is None) != (each.vector is None), f"{each.name} needs either expand or vector"
        assert bool(each.vector) == bool(each.vector_bytes), each.name
        assert all(isinstance(each.vector(size), ir.Operation) for size in each.vector_bytes), each.name


@cases("chip", CHIPS)
def test_register_layouts_number_their_threads_and_slots_without_gaps(chip):
    layouts = [(each.name, side.layout) for each in chip.matrix_instructions for side in (each.a, each.b, each.c)]
    for name, layout in [*layouts, *((move.operation.name, move.layout) for move in chip.row_moves)]:
        if layout:
            assert layout.is_exact, name
            for axis in (THREAD, SLOT):
                steps = [1, *(digit.step * digit.extent for digit in layout.on(axis))]
                assert [digit.step for digit in layout.on(axis)] == steps[:-1], name


@cases("chip", WITH_LANES)
def test_lanes_and_row_moves(chip):
    assert chip.lanes.max_threads % chip.lanes.width == 0
    for move in chip.row_moves:
        assert move.layout.threads == chip.lanes.width, move.operation.name
        assert move.layout.shape[0] <= chip.lanes.width, f"{move.operation.name} has more rows than lanes to name them"


@cases("chip", WITH_LANES)
def test_too_much_memory_is_refused(trial, chip):
    count = chip.memory("shared").capacity // 4 + 1

    @T.prim_func
    def main(X: T.Tensor((count,), "int32"), Y: T.Tensor((count,), "int32")):
        with T.Kernel(1, threads=128):
            hoard = T.alloc_shared((count,), "int32")
            T.copy(X, hoard)
            for j in T.Parallel(count):
                Y[j] = hoard[X[j]]

    with pytest.raises(ResourceError, match="hoard"):
        trial.compile(main)


@cases("chip", WITH_LANES)
def test_too_many_threads_are_refused(trial, chip):
    @T.prim_func
    def main(Y: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=chip.lanes.max_threads + chip.lanes.width):
            T.clear(Y)

    with pytest.raises(ResourceError, match="threads"):
        trial.compile(main)
