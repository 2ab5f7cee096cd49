"""The conformance cases for serving kernels show their results. These show that they take the fast paths."""

import inspect

import numpy as np
import pytest
import torch

import tilelang
from examples import paged_decoding, plain_kernels
from tile_conformance.cases import paging, serving


class Compiled(Exception):
    pass


class Reporter:
    """Stands in for a trial, and ends the case with its kernel's report."""

    def __init__(self, target):
        self.target = target

    def run(self, program, **_):
        raise Compiled(tilelang.compile(program, target=self.target).report)


def report_of(case, *parameters, target="sim:sm_90a"):
    rng = [np.random.default_rng(0)] if "rng" in inspect.signature(case).parameters else []
    with pytest.raises(Compiled) as caught:
        case(Reporter(target), *rng, *parameters)
    return caught.value.args[0]


def moves(report):
    """The instruction that reads each tensor or tile."""
    return {
        each.buffers[0]: each.instruction for each in report if each.code in ("instruction.copy", "instruction.gather")
    }


def codes(report):
    return {remark.code for remark in report}


@pytest.mark.parametrize(
    ("page", "fill", "queries", "instruction"),
    [(16, "copies", 64, "tma.load"), (1, "elements", 64, "producer.cp.async"), (16, "masked", 16, "cp.async")],
)
def test_pages_are_loaded_ahead(page, fill, queries, instruction):
    report = report_of(serving.test_a_paged_cache, page, fill, "float16", queries)
    assert moves(report)["K"] == moves(report)["V"] == instruction
    assert "schedule.not_loaded_ahead" not in codes(report)


@pytest.mark.parametrize(("target", "queries"), [("sim:sm_90a", 16), ("sim:sm_90a", 64), ("sim:sm_80", 16)])
def test_a_narrow_cache_is_widened_in_registers_where_the_product_reads_those(target, queries):
    report = report_of(serving.test_a_paged_cache, 16, "elements", "float8_e4m3fn", queries, target=target)
    assert moves(report)["K"] == ("tma.load" if target == "sim:sm_90a" else "cp.async")
    assert ("instruction.converted_in_registers" in codes(report)) == (queries == 16)
    assert "schedule.not_loaded_ahead" not in codes(report)


def test_a_gather_runs_beside_tma_and_a_scatter_is_wide():
    report = report_of(serving.test_experts_gather_and_scatter_their_rows, "add", "bfloat16", 128)
    assert (moves(report)["X"], moves(report)["W"]) == ("producer.cp.async", "tma.load")
    assert [remark.count for remark in report if remark.code == "instruction.scatter"] == [16]


@pytest.mark.parametrize(
    ("strides", "form", "instruction"),
    [
        ((1, 1), "im2col", "tma.im2col"),
        ((2, 3), "masked", "tma.im2col"),
        ((1, 9), "plain", "producer.cp.async"),
        ((1, 1), "holed", "producer.cp.async"),
    ],
)
def test_patches_are_one_instruction_where_it_can_walk_them(strides, form, instruction):
    report = report_of(serving.test_a_convolution, (2, 9, 16, 32), (3, 3), strides, (1, 1), 1, 32, form)
    assert moves(report)["X"] == instruction


@pytest.mark.parametrize("grid", ["persistent", "stolen_with_break", "returned"])
def test_a_blocks_own_loop_keeps_the_producer_and_the_tma_store(grid):
    report = report_of(serving.test_blocks_that_find_their_own_tiles, grid, "plain")
    assert moves(report) == {"A": "tma.load", "B": "tma.load", "C_staged": "tma.store"}


def test_a_table_steers_the_producer_unless_the_kernel_computes_it():
    assert (
        moves(report_of(serving.test_only_the_listed_tiles_are_multiplied, "shared_in_loop", "continue"))["A"]
        == "tma.load"
    )
    report = report_of(serving.test_only_the_listed_tiles_are_multiplied, "computed", "if")
    *_, load = (remark for remark in report if remark.buffers == ("A", "a"))
    assert load.instruction == "cp.async" and load.passed_over[0].startswith("tma.load")


def test_parts_are_loaded_ahead_only_if_they_fill_their_tile():
    assert moves(report_of(serving.test_a_tile_is_filled_from_two_tensors, "columns", "aligned"))["Y"] == "tma.load"
    assert "schedule.not_loaded_ahead" in codes(
        report_of(serving.test_a_tile_is_filled_from_two_tensors, "gap", "aligned")
    )


@pytest.mark.parametrize(("condition", "is_cut"), [("rows_reversed", True), ("alternating", False)])
def test_a_loop_is_cut_where_it_turns_to_another_tensor(condition, is_cut):
    report = report_of(paging.test_some_keys_are_cached_and_the_others_new, condition)
    assert (moves(report)["Cache"] == moves(report)["New"] == "tma.load") == is_cut
    assert ("schedule.not_loaded_ahead" in codes(report)) != is_cut


def test_wide_page_numbers_keep_tma():
    assert set(moves(report_of(paging.test_a_wide_page_number_is_never_cut_short, "int64")).values()) == {
        "tma.load",
        "tma.store",
    }


def test_heads_with_short_rows_start_in_pairs_whatever_the_width_of_the_page_table(monkeypatch):
    q, *cache = paged_decoding.inputs("cpu", (3, 150), 4, 2, 128, 64, "float8_e4m3fn")
    program = paged_decoding.paged_decoding.get_tir(4, 2, 128, 64, "float8_e4m3fn", splits=2)
    kernel = tilelang.compile(program, -1, target="sim:sm_90a")
    assert "schedule.neighbours" in codes(kernel.report)
    monkeypatch.setattr(kernel, "_general_variant", lambda: pytest.fail("the call took the general variant"))
    expected = paged_decoding.reference(q.float(), *cache)
    torch.testing.assert_close(kernel(q, *cache).float(), expected, rtol=2e-2, atol=1e-2)


def test_a_tile_is_added_in_bulk():
    assert moves(report_of(serving.test_blocks_add_their_tiles_up, "float32", "tile"))["C_staged"] == "tma.add"


@pytest.mark.slow
@pytest.mark.parametrize("has_producer", [True, False])
def test_a_head_of_512_neither_spills_nor_serialises(has_producer):
    program = plain_kernels.attention.get_tir(1, 4, 1024, 512, True, bm=64, bn=64, threads=128)
    configs = {tilelang.PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: not has_producer}
    kernel = tilelang.compile(program, target="sm_90a", pass_configs=configs)
    assert [figures["spill_bytes"] for figures in kernel.resources.values()] == [0]
    assert [remark for remark in kernel.report if remark.topic == "warning"] == []
    assert ("schedule.producer" in codes(kernel.report)) == has_producer


def test_wgmma_takes_a_widened_left_operand_from_registers():
    report = report_of(serving.test_narrow_weights_as_the_left_operand, "int8", 128, False)
    assert moves(report)["W"] == "tma.load" and "instruction.converted_in_registers" in codes(report)


def test_a_gate_and_its_value_are_one_product():
    report = report_of(serving.test_a_gate_and_its_value, True, "in_turn")
    assert [remark.code for remark in report].count("instruction.gemm") == 1
    assert moves(report)["W"] == "tma.load" and "conversion" not in {remark.topic for remark in report}


@pytest.mark.parametrize("form", ["whole_or_masked", "row_by_row"])
def test_a_tile_that_either_arm_fills_is_loaded_ahead(form):
    report = report_of(serving.test_both_arms_of_a_branch_fill_the_tile, form)
    assert "schedule.producer" in codes(report) and "schedule.not_loaded_ahead" not in codes(report)


@pytest.mark.parametrize("fill", ["clamped", "values_masked"])
def test_only_tiles_at_the_edge_are_copied_in_vectors(fill):
    report = report_of(serving.test_a_paged_cache, 16, fill, "float16", 64)
    assert {"instruction.gather_in_boxes", "schedule.overlap"} <= codes(report)


def test_rows_whose_places_are_in_a_fragment_are_stored_wide():
    assert "instruction.scatter" in codes(report_of(serving.test_rows_go_where_the_kernel_has_worked_out, "fragment"))
