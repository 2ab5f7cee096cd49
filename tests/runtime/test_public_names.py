"""Change released/names.txt only on purpose. Taking out a line that the manual showed needs an upgrade step."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import typer

import tilelang
import tilelang.language as T
from tests.docs import reference
from tilelang_core.runtime.tuning.search import AutotuneResult
from tilelang_core.runtime.tuning.settings import TrialSettings
from tilelang_core.runtime.tuning.store import Trial
from tilelang_core.tools import command
from tilelang_core.tools.timeline import Timeline

ROOT = Path(__file__).parents[2]
LISTED = (Path(__file__).parent / "released" / "names.txt").read_text().splitlines()


def shown(name, value):
    if not inspect.isroutine(value) or not getattr(value, "__module__", "").startswith("tilelang"):
        return name
    signature = inspect.signature(value)
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return name + str(signature.replace(parameters=plain, return_annotation=signature.empty))


def modules():
    names = (module.name for module in pkgutil.walk_packages(tilelang.__path__, "tilelang."))
    public = (name for name in names if not name.startswith(("tilelang.language", "tilelang._")))
    for name in ["tilelang", *sorted(public)]:
        module = importlib.import_module(name)
        for member in sorted(dir(module) if module is tilelang else module.__all__):
            yield shown(f"{name}.{member}", getattr(module, member))


def members():
    @tilelang.jit(target="reference")
    def clear(X: T.Tensor((1,), "int32")):
        with T.Kernel(1):
            T.clear(X)

    kernel = clear.compile()
    result, trial = AutotuneResult(kernel, {}, 1, None), Trial(config={}, status="wrong")
    tuners = tilelang.autotune(configs=[])(clear), tilelang.autotuner.AutoTuner(clear, []), result
    for value in (clear, *tuners, kernel, kernel.params[0], kernel.get_profiler(), kernel.explain()):
        for name in dir(value):
            if not name.startswith("_") and not hasattr(str, name):
                member = getattr(value, name)
                yield shown(f"{type(value).__name__}.{name}", member if inspect.ismethod(member) else None)
    yield from (f"Timeline.{name}" for name in dir(Timeline(None, [], False)) if not name.startswith("_"))
    yield from (f"CompiledKernel.{name}" for name in dir(tilelang.CompiledKernel) if not name.startswith("_"))
    yield from (f"Trial.{name}" for name in trial.model_dump())
    yield from (f"autotune({name}={value!r})" for name, value in vars(TrialSettings()).items())
    for kind in (tilelang.PassConfigKey, tilelang.TensorSupplyType):
        yield from (f"{kind.__name__}.{each.name} = {each.value!r}" for each in kind)


def language():
    names = (name for name in dir(T) if not name.startswith("_") and not inspect.ismodule(getattr(T, name)))
    yield from (shown(f"T.{name}", getattr(T, name)) for name in names)
    members = (name for name in dir(tilelang.Program) if not name.startswith("_"))
    yield from (shown(f"Program.{name}", getattr(tilelang.Program, name)) for name in members)


def commands():
    for name, each in typer.main.get_command(command._tilelang()).commands.items():
        own = [param for param in each.params if not param.name.startswith("plugin_")]
        yield f"tilelang {name} " + " ".join(flag for param in own for flag in param.opts if flag[0] == "-")


def variables():
    text = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tilelang_core/**/*.py"))
    return sorted(set(re.findall(r'"(TILE(?:LANG)?_[A-Z_]+)"', text)))


def surface():
    return [line.strip() for line in (*modules(), *members(), *language(), *commands(), *variables())]


def test_the_public_names_are_those_listed():
    assert surface() == LISTED


def plugin_surface():
    """All that the reference shows to plugin authors."""
    for path in reference.shown_on(reference.PLUGIN_PAGES):
        name, value = path.removeprefix("tilelang_core."), reference.value_of(path)
        if isinstance(value, type) and dataclasses.is_dataclass(value) and name != "lowering.Context":
            yield f"{name}({', '.join(field.name for field in dataclasses.fields(value) if field.init)})"
        else:
            yield shown(name, value)


def test_the_plugin_api_in_the_manual_is_that_listed():
    assert list(plugin_surface()) == (Path(__file__).parent / "released" / "plugin_names.txt").read_text().splitlines()


def test_the_manual_has_every_flag_variable_keyword_and_member():
    manual = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("docs/**/*.md"))
    ours = (
        line for line in LISTED if not line.startswith(("PassConfigKey.", "TensorSupplyType.", "tilelang.tvm", "T."))
    )
    heads = (re.sub(r"^autotune\(|[(=].*", "", line) for line in ours)
    words = {
        word
        for head in heads
        for word in re.findall(r"(?<= )-[\w-]+|(?<!-)\b\w+$", re.sub("_(ge|gt|le|lt|eq)$", "", head))
    }
    assert {word for word in words if not re.search(rf"(?<![\w-]){word}(?![\w-])", manual)} == set()


@pytest.mark.parametrize("path", ["jit.adapter.base.BaseKernelAdapter._legalize_result_idx", "carver.arch.driver"])
def test_submodules_are_reached_as_attributes(path):
    assert eval(f"tilelang.{path}")
