"""The API reference is whole, and its examples run. `test_public_names.py` holds it and the pinned list together."""

import ast
import functools
import importlib
import inspect
import re
import runpy
import textwrap

import pytest
import torch

import tilelang
import tilelang.language as T
from tests.docs import reference
from tilelang_core import emit, plugin

ROOT = reference.ROOT
PLUGIN_SOURCES = [
    *ROOT.glob("plugins/*/tile_*/**/*.py"),
    *ROOT.glob("tilelang_core/tools/plugin_template/package/*.py.txt"),
    ROOT / "tests/emit/opencl.py",
]
MOST_USED = """Kernel Tensor alloc_shared alloc_fragment alloc_local alloc_var alloc_reducer copy fill clear gemm
Parallel Pipelined serial reduce_sum reduce_max reduce_min reduce_abssum reduce_absmax cumsum atomic_add ceildiv
if_then_else cast"""
WITH_EXAMPLES = {name: getattr(T, name) for name in MOST_USED.split()}
WITH_EXAMPLES |= {"jit": tilelang.jit.jit, "compile": tilelang.compile, "autotune": tilelang.autotune}


@pytest.fixture(scope="module")
def public():
    return {path.removeprefix("tilelang_core.") for path in reference.shown_on(reference.PLUGIN_PAGES)}


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_an_operation_explains_each_argument_and_its_example_runs(name, tmp_path, monkeypatch):
    operation = WITH_EXAMPLES[name]
    text = inspect.getdoc(operation)
    explained = re.findall(r"^    \**(\w+): ", text.split("Args:")[1].split("Examples:")[0], re.MULTILINE)
    assert explained == list(inspect.signature(operation).parameters)
    (example,) = re.findall(r"```python\n(.*?) *```", text, re.DOTALL)
    assert "assert" in example
    # The tuner needs a target that it can time.
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", "cpu" if name == "autotune" else "reference")
    monkeypatch.setattr(tilelang, "autotune", functools.partial(tilelang.autotune, isolate=False))  # For speed.
    (script := tmp_path / "example.py").write_text(textwrap.dedent(example), encoding="utf-8")
    runpy.run_path(str(script), {"torch": torch, "tilelang": tilelang, "T": T})


@pytest.mark.parametrize(("page", "module"), [("language", T), ("tilelang", tilelang)])
def test_every_name_of_the_language_is_on_its_page(page, module):
    entries = {name for _, options in reference.blocks(page) for name in options["members"]}
    mentioned = set(re.findall(r"`(\w+)`", (ROOT / "docs/api" / f"{page}.md").read_text(encoding="utf-8")))
    names = {name for name in dir(module) if not name.startswith("_")}
    assert {name for name in names - entries - mentioned if not inspect.ismodule(getattr(module, name))} == set()
    assert [name for name in entries if not hasattr(module, name)] == []  # Plugins add some.


@pytest.mark.parametrize(
    "name",
    ["plugin", "ir", "layout", "dialect", "emit", "emit.library", "lowering", "simulate.semantics", "simulate.host"],
)
def test_all_that_a_module_exports_is_shown(name, public):
    module = importlib.import_module(f"tilelang_core.{name}")
    exported = {f"{name}.{each}" for each in module.__all__ if not inspect.ismodule(getattr(module, each))}
    assert exported - public == set()


def test_every_field_that_a_plugin_fills_in_and_every_member_of_the_printer_is_shown(public):
    names = {f"emit.Printer.{name}" for name in dir(emit.Printer) if not name.startswith("_")}
    for name in plugin.__all__:
        names |= {f"plugin.{name}.{field}" for field in getattr(getattr(plugin, name), "model_fields", ())}
    assert "plugin.Chip.lanes" in names
    assert names - public == set()


def test_our_plugins_use_only_what_is_shown(public):
    modules = {name.rpartition(".")[0] for name in public}
    prefixes = {"ir": "ir", "operations": "ir.operations", "pipes": "ir.pipes", "ctx": "lowering.Context"}
    prefixes["prover"] = "prover.Prover"
    used = set()
    for path in PLUGIN_SOURCES:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8").replace("$", ""))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("tilelang_core"):
                used |= {f"{node.module}.{alias.name}".removeprefix("tilelang_core.") for alias in node.names}
            elif isinstance(node, ast.Attribute):
                owner = ast.unparse(node.value).rpartition(".")[2]
                if owner in prefixes:
                    used.add(f"{prefixes[owner]}.{node.attr}")
    assert {"ir.Barrier", "lowering.Context.launch", "emit.Printer"} <= used
    assert sorted(used - public - modules) == []


def test_the_opencl_printer_needs_only_what_is_shown(public):
    text = (ROOT / "tests/emit/opencl.py").read_text(encoding="utf-8")
    used = re.findall(r"(?:self\.|super\(\)\.|Printer\.|def |^    (?=\w+(?:: ClassVar)? = ))(\w+)", text, re.MULTILINE)
    assert {"language", "swapping_atomic"} <= set(used)
    assert {f"emit.Printer.{name}" for name in used} - public == set()
