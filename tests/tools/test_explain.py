import dataclasses
import html.parser
import re
from pathlib import Path

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang_core import plugin
from tilelang_core.tools.explain import conflicts


def notes(text, fragment):
    """What the report says under the line that holds `fragment`."""
    (body,) = re.findall(rf"^ +\d+  .*{re.escape(fragment)}.*\n((?: {{9}}.*\n)+)", text + "\n", re.MULTILINE)
    return " ".join(body.split())


def gemm(threads=128, stages=2, depth=32):
    @T.prim_func
    def main(A: T.Tensor((64, 512), "float16"), B: T.Tensor((512, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=threads):
            a = T.alloc_shared((64, depth), "float16")
            b = T.alloc_shared((depth, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            for step in T.Pipelined(512 // depth, num_stages=stages):
                T.copy(A[0, step * depth], a)
                T.copy(B[step * depth, 0], b)
                T.gemm(a, b, c)
            T.copy(c, C)

    return main


def transpose(rows, padding=0):
    @T.prim_func
    def main(X: T.Tensor((rows, 32), "float32"), Y: T.Tensor((rows, 32), "float32")):
        with T.Kernel(T.ceildiv(rows, 32), threads=32) as part:
            tile, lane = T.alloc_shared((32, 32 + padding), "float32"), T.get_thread_binding()
            for i in T.serial(32):
                tile[i, lane] = X[part * 32 + i, lane]
            for i in T.serial(32):
                Y[part * 32 + i, lane] = tile[lane, i]
            T.print(lane)

    return main


@pytest.fixture(scope="module")
def pipelined():
    return tilelang.compile(gemm(), target="sm_80")


def first(kernel, code):
    return next(remark for remark in kernel.report if remark.code == code)


def test_each_line_says_what_became_of_it(pipelined):
    text = pipelined.explain()
    assert first(pipelined, "instruction.copy").text in notes(text, "T.copy(A")
    assert "reads A 16 bytes at a time" in notes(text, "T.copy(A")
    assert first(pipelined, "schedule.loaded_ahead").text in notes(text, "T.Pipelined")
    assert first(pipelined, "instruction.gemm").text in notes(text, "T.gemm")
    assert re.search(r"sync +waits for cp_async", text) and re.search(r"sync +a barrier for the block", text)


def test_the_figures_are_the_toolchains_and_give_the_occupancy(pipelined):
    text, registers = " ".join(pipelined.explain().split()), pipelined.resources["main_kernel"]["registers"]
    assert f"registers {registers} spill bytes 0" in text and "a: 64×32 float16, 2 stages, 8,192 bytes" in text
    shared = int(re.search(r"shared memory ([\d,]+) of 166,912", text)[1].replace(",", ""))
    assert f"at most {min(16, 65536 // (128 * registers), 166912 // shared)} blocks" in text


def test_it_says_why_not_a_faster_instruction():
    kernel = tilelang.compile(gemm(threads=64), target="sim:sm_90a", pass_configs={"tl.keep_tiles": True})
    reason = first(kernel, "instruction.gemm").passed_over[0]
    assert reason.startswith("wgmma") and f"not {reason}" in notes(kernel.explain(), "T.gemm")


def test_only_the_attempt_that_fits_is_shown():
    kernel = tilelang.compile(gemm(stages=4, depth=128), target="sim:sm_86")
    text = kernel.explain()
    assert first(kernel, "fit.fewer_stages").text in notes(text, "T.Kernel") and "a: 64×128 float16, 3 stages" in text
    assert text.html().count("<code>normalise</code>") == 1


@pytest.mark.parametrize("rows", [32, 2**24, T.dynamic("rows")], ids=str)
def test_bank_conflicts_are_those_of_one_block(rows, capsys):
    plain, padded = (tilelang.compile(transpose(rows, pad), target="sim:sm_80").explain() for pad in (0, 1))
    turns = int(re.search(r"conflicts cost (\d+) extra turns", notes(plain, "tile[lane, i]"))[1])
    assert "no bank conflicts" in padded and "extra turns" not in padded and not capsys.readouterr().out
    whole = tilelang.compile(transpose(32), target="sim:sm_80")
    whole(torch.zeros(32, 32), torch.zeros(32, 32))
    assert [turns] == list(whole.simulation.bank_conflicts.values())


def test_a_simulation_that_stops_is_not_taken_for_no_conflicts(monkeypatch):
    monkeypatch.setattr(conflicts, "SECONDS", -1)
    text = tilelang.compile(transpose(32), target="sim:sm_80").explain()
    assert "only up to where its simulation stopped: it took more" in text and "no bank conflicts" not in text


def test_a_conversion_is_reported_and_the_authors_barrier_is_not():
    @T.prim_func
    def main(X: T.Tensor((32, 32), "float32"), Y: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=64):
            x = T.alloc_fragment((32, 32), "float32")
            T.copy(X, x)
            T.sync_threads()
            for i, j in T.Parallel(32, 32):
                Y[i, j] = x[i, j] + x[j, i]

    text = tilelang.compile(main, target="sim:sm_80").explain()
    assert re.search(r"\bconversion ", text) and "T.sync_threads" not in text


def test_a_processor_has_vector_loops_and_no_empty_figures():
    text = tilelang.compile(gemm(), target="x86_64").explain()
    assert "rows of 32 are left to the toolchain" in notes(text, "T.copy(A") and "wait" not in text


def test_reference_has_no_chip_to_report_on():
    text = tilelang.compile(gemm(), target="reference").explain()
    assert "interprets the program as written" in text and "The program as traced" in text.html()


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_has_the_hardwares_layouts_and_each_pass(pipelined):
    page = Page(pipelined.explain().html())
    assert not {"script", "link", "img"} & page.tags and not {"src", "href"} & page.attributes
    # The PTX manual's accumulator of m16n8k16, and rows of 128 bytes whose 16-byte pieces are XORed with the row.
    assert {"[1, 2]: thread 5, slot 0", "[8, 1]: thread 0, slot 3", "[1, 0]: byte 144"} <= set(page.texts)
    passes = [text for text in page.texts if text in ("select_mma", "schedule", "synchronise", "vectorise")]
    assert passes[-4:] == ["select_mma", "schedule", "synchronise", "vectorise"]
    assert any("gemm(a, b, c" in text for text in page.texts)


def test_names_stay_text_in_the_terminal_and_the_page(cli, write, tmp_path):
    name = "<blink>[bold]{{1+1}}"
    write(
        f"""
        @T.prim_func
        def main(X: T.Tensor((8, 8), "float32")):
            with T.Kernel(1, threads=32):
                x = T.alloc_shared((8, 8), "float32")
                T.copy(X, x)  # {name}
                T.copy(x, X)
        """,
        f"{name}.py",
    )
    outcome = cli(f"tilelang explain {name}.py -t sim:sm_80 --html new/page.html")
    page = Page(Path("new/page.html").read_text(encoding="utf-8"))
    assert outcome.out.count(name) == "".join(page.texts).count(name) == 2 and "blink" not in page.tags

    page = Page(tilelang.compile(dataclasses.replace(gemm(), name=name), target="reference").explain().html())
    assert f"{name} for reference" in page.texts and "blink" not in page.tags


def test_the_page_never_replaces_the_kernels_file(cli, write):
    before = write("").read_text()
    assert "ends in .html" in cli("tilelang explain k.py --html k.py").err and Path("k.py").read_text() == before


@pytest.mark.parametrize("backend", plugin.backends(), ids=lambda backend: backend.kind)
def test_every_installed_plugin_can_be_explained(backend):
    kernel = tilelang.compile(gemm(), target=f"sim:{backend.default_architecture}")
    (remark,) = (each for each in kernel.report if each.code == "instruction.gemm")
    text = kernel.explain()
    assert remark.instruction in notes(text, "T.gemm") and "The plan of" in text.html()
