"""What the manual quotes and points at is there."""

import fnmatch
import re
from pathlib import Path

import pytest
import torch

import tilelang
import tilelang.language as T

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def test_links_lead_to_files():
    """MkDocs checks links within the site, but not the README's, nor those to source files."""
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https:)([^)#\s]+)[^)]*\)", read(page))]
    assert len(links) > 50
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", ["README.md", "README.zh.md"])
def test_the_readme_installs_every_plugin(page):
    named = re.findall(r"`pip install \. '?\./plugins/(\w+)", read(page))
    assert sorted(named) == sorted(path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml"))


def test_the_names_that_the_language_page_lists_exist():
    section = read("docs/language.md").split("## Names")[1].split("## ")[0]
    listed = " ".join(re.findall(r"\| `(.*)` \|", section)).split()
    assert len(listed) > 100
    assert [pattern for pattern in listed if not fnmatch.filter(dir(T), pattern)] == []


def test_what_porting_calls_missing_is_refused_with_a_fix():
    section = read("docs/porting.md").split("### What is missing")[1]
    names = re.findall(r"`T\.(\w+)`", " ".join(re.findall(r"^\|(.*?)\|", section, re.MULTILINE)))
    assert names
    for name in names:
        with pytest.raises(tilelang.TileLangError, match=r"not supported yet(?s:.*)Fix"):
            getattr(T, name)


@tilelang.jit(target="sm_80")
def faulty(X: T.Tensor((8, 8), "float32"), mistake=None):
    with T.Kernel(1):
        if mistake == "plain Python cannot take its truth value":
            X[0, 0] = max(X[0, 1], 0)
        elif mistake == "Python needs a number here":
            for i in range(2):
                X[0, i] = [1, 2][i]
        elif mistake == "a plain name cannot carry a value":
            last = 0.0
            for i in range(8):
                last = X[0, i]
            X[1, 0] = last
        elif mistake == "This T.Parallel loop has a race":
            for i, j in T.Parallel(8, 8):
                X[i, 0] += j
        elif mistake == "Each thread has its own":
            share = T.alloc_var("float32")
            for i in T.Parallel(8):
                share += X[0, i]
            X[1, 0] = share
        elif mistake == "Several threads store different values":
            X[0, 0] = T.get_thread_binding()
        elif mistake == "lives in registers, so its shape":
            T.alloc_fragment((T.dynamic("n"),), "float32")
        elif mistake == "bytes of shared memory, but":
            tile = T.alloc_shared((1024, 1024), "float32")
            T.copy(X[0, 0], tile)
            T.copy(tile, X[1, 1])
        elif mistake == "is not supported yet":
            T.tma_gather4(X, X)
        else:
            T.clear(X)


def define_without_a_file():
    exec("@T.prim_func\ndef kernel(X: T.Tensor((1,))): pass", {"T": T})


def call_with_a_transpose():
    tilelang.compile(faulty.get_tir(), target="reference")(torch.ones(8, 8).T)


OUTSIDE_A_KERNEL = {
    "a kernel is compiled from its text": define_without_a_file,
    "must be contiguous": call_with_a_transpose,
    "takes cuda tensors": lambda: faulty(torch.ones(8, 8)),
}
ERROR_TABLES = "".join(re.findall(r"\| The error says .*?\n\n", read("docs/troubleshooting.md"), re.DOTALL))
QUOTED = re.findall(r"`(.*?)`", " ".join(re.findall(r"^\| (`.*?`) \|", ERROR_TABLES, re.MULTILINE)))


@pytest.mark.parametrize("words", QUOTED)
def test_troubleshooting_quotes_real_errors(words):
    provoke = OUTSIDE_A_KERNEL.get(words, lambda: faulty.compile(mistake=words))
    with pytest.raises(tilelang.TileLangError) as raised:
        provoke()
    assert words in raised.value.cause
