import copy
import pickle
import subprocess
import sys
import threading
import types
import warnings

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang import PassConfigKey
from tilelang_core.errors import ArgumentError, TileLangWarning
from tilelang_core.runtime import jit
from tilelang_core.runtime.configs import options_of

OFFSET = 1
TABLE = {"values": [0]}
SETTINGS = types.SimpleNamespace(extra=0)
IN_MACRO = 0
TRACED = []


def helper():
    return TABLE["values"][0] + SETTINGS.extra


@T.macro
def store(Out, value):
    Out[0] = value + IN_MACRO


def constant(value=0):
    TRACED.append(value)

    @T.prim_func
    def main(Out: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=1):
            store(Out, value + OFFSET + helper())

    return main


def fresh(**settings):
    return tilelang.jit(**{"out_idx": 0, "target": "reference", **settings})(constant)


def test_a_factory_runs_once_for_each_set_of_arguments():
    factory = fresh()
    TRACED.clear()
    kernels = [factory(value) for value in (1, 1.0, True, 0.0, -0.0, 1, 1.0)]
    assert list(map(repr, TRACED)) == ["1", "1.0", "True", "0.0", "-0.0"]
    assert kernels[0] is kernels[5] is factory.compile(1)
    assert copy.deepcopy(kernels)[0] is kernels[0]
    assert (factory.__name__, factory.out_idx, list(factory.signature.parameters)) == ("constant", 0, ["value"])


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setitem(globals(), "OFFSET", 6),
        lambda patch: patch.setitem(globals(), "IN_MACRO", 5),
        lambda patch: patch.setitem(globals(), "helper", lambda: 5),
        lambda patch: patch.setitem(TABLE, "values", [5]),
        lambda patch: TABLE["values"].insert(0, 5),
        lambda patch: patch.setattr(SETTINGS, "extra", 5),
    ],
)
def test_a_changed_global_recompiles(change, monkeypatch):
    monkeypatch.setitem(globals(), "TABLE", {"values": [0]})
    factory = fresh()
    assert factory()().item() == 1
    change(monkeypatch)
    assert factory()().item() == 6


class Config:
    def __init__(self):
        self.scale = 1

    def get(self):
        return self.scale

    @property
    def computed(self):
        return self.scale


@pytest.mark.parametrize("way", ["helper", "method", "property", "list", "argument", "function", "default"])
def test_an_attribute_recompiles_however_it_is_reached(way):
    config = Config()
    configs = [config]

    def scale_of(other):
        return other.scale

    function, *arguments = {
        "helper": [lambda: constant(scale_of(config))],
        "method": [lambda: constant(config.get())],
        "property": [lambda: constant(config.computed)],
        "list": [lambda: constant(configs[0].scale)],
        "argument": [lambda given: constant(given.scale), config],
        "function": [lambda read: constant(read()), config.get],
        "default": [lambda given=config: constant(given.scale)],
    }[way]
    factory = tilelang.jit(out_idx=0, target="reference")(function)
    kernel = factory(*arguments)
    assert kernel().item() == 2
    assert factory(*arguments) is kernel
    config.scale = 5
    assert factory(*arguments)().item() == 6


def test_an_eager_kernel_follows_its_closure_and_the_shapes_of_its_arguments():
    step = 1

    @tilelang.jit(target="reference")
    def add(X, times=1):
        n = T.const("n")
        X: T.Tensor((n,), "int32")
        Y = T.empty((n,), "int32")
        with T.Kernel(1):
            for i in T.Parallel(n):
                Y[i] = X[i] + step * times
        return Y

    x = torch.arange(3, dtype=torch.int32)
    assert (add(x).tolist(), add(x[:2], times=2).tolist()) == ([1, 2, 3], [2, 3])
    assert add.compile(x) is add.compile(n=3)
    step = 10
    assert add(x).tolist() == [10, 11, 12]
    with pytest.raises(ArgumentError, match="remove out_idx"):
        tilelang.jit(out_idx=0, target="reference")(add.func)(x)


SHAPE = (2,)


@tilelang.jit(target="reference")
def same(X, settings=None):
    X: T.Tensor(SHAPE, settings.dtype if settings else "float32")
    Y = T.empty(X.shape, X.dtype)
    with T.Kernel(1):
        T.copy(X, Y)
    return Y


def test_what_only_an_annotation_names_recompiles(monkeypatch):
    settings = Config()
    for shape, settings.dtype in (((2,), "int32"), ((3,), "int32"), ((3,), "int64")):
        monkeypatch.setitem(globals(), "SHAPE", shape)
        x = torch.ones(shape, dtype=getattr(torch, settings.dtype))
        assert same(x, settings).equal(x)


def test_a_decorated_function_is_copied_and_pickled_like_a_plain_one():
    assert copy.deepcopy(same) is pickle.loads(pickle.dumps(same)) is same


def test_arguments_that_are_compiled_at_once_are_all_watched(monkeypatch):
    both_traced, configs = threading.Barrier(2, timeout=60), [Config(), Config()]
    factory = tilelang.jit(out_idx=0, target="reference")(lambda config: constant(config.scale))
    for changed in configs:
        with monkeypatch.context() as patch:
            patch.setattr(jit, "compile", lambda *args, **kw: (both_traced.wait(), tilelang.compile(*args, **kw))[1])
            TRACED.append("so that both are stale")
            factory.par_compile([(config,) for config in configs], num_workers=2)
        changed.scale = 5
        assert factory(changed)().item() == 6


def test_par_compile_finds_the_target_on_the_callers_device(monkeypatch):
    current = threading.local()
    current.index = 3
    module = types.SimpleNamespace(
        is_initialized=lambda: True,
        current_device=lambda: current.index,
        set_device=lambda index: setattr(current, "index", index),
    )
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: "some accelerator")
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    factory = tilelang.jit(out_idx=0, target="reference")(lambda: constant(current.index))
    assert factory.par_compile([()])[0]().item() == 4


def test_forcing_a_target_reaches_functions_already_compiled(recorder, monkeypatch):
    factory = fresh(target="recorder")
    assert factory().target.kind == "recorder"
    monkeypatch.setenv("TILELANG_FORCE_TARGET", "reference")
    assert factory().target.kind == "reference"


def test_par_compile_keeps_the_order_and_can_pass_over_failures():
    kernels = fresh().par_compile([(1,), {"value": "bad"}, {"value": 2}], ignore_error=True)
    assert [kernel and kernel().item() for kernel in kernels] == [2, None, 3]
    assert [kernel().item() for kernel in tilelang.par_compile(map(constant, range(4)), 0, target="reference")] == [
        1,
        2,
        3,
        4,
    ]
    with pytest.raises(ArgumentError, match="is not a program"):
        tilelang.par_compile([constant], target="reference")


def test_debug_root_path_gets_the_source(recorder, tmp_path):
    fresh(target="recorder", debug_root_path=tmp_path / "debug")()
    assert (tmp_path / "debug" / "main.recorder.txt").read_text() == "kernel0"


def test_the_decorators_configs_win_and_flags_add_up(recorder):
    @T.prim_func
    def main(X: T.Tensor((1,), "float32")):
        T.annotate_pass_configs({PassConfigKey.TL_ENABLE_FAST_MATH: True, PassConfigKey.TL_EXACT_FLOAT32: True})
        T.annotate_compile_flags(["-DA"])
        with T.Kernel(1):
            X[0] = 0.0

    configs = {"tl.enable_fast_math": False, PassConfigKey.TL_DISABLE_WGMMA: True, "tl.device_compile_flags": ["-DD"]}
    tilelang.compile(main, target="recorder", pass_configs=configs, compile_flags="-DB -DC='x y'")
    (options,) = recorder.builds
    assert (options.fast_math, options.exact_float32) == (False, True)
    assert (options.flags, options.plugin) == (("-DA", "-DB", "-DC=x y", "-DD"), {"tl.disable_wgmma": True})


def test_every_key_is_accepted_and_a_misspelt_one_is_reported():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        options = options_of([(key, True) for key in PassConfigKey if key != "tl.device_compile_flags"], [])
    switches = options.model_dump(exclude={"flags", "plugin"})
    assert [name for name, value in switches.items() if value] == [
        "exact_float32",
        "fast_float8_accumulation",
        "async_copy",
        "keep_tiles",
    ]
    with pytest.warns(TileLangWarning, match=r"did you mean 'tl\.enable_fast_math'"):
        options_of([("tl.enable_fastmath", True)], [])
    with pytest.raises(ArgumentError, match="must be True or False"):
        options_of([("tl.enable_fast_math", "no")], [])


def test_importing_and_tracing_need_neither_torch_nor_tvm():
    script = (
        "import sys, tilelang; assert 'pydantic' not in sys.modules\n"
        "from examples.plain_kernels import gemm; gemm.get_tir(256, 256, 256)\n"
        "assert not {'torch', 'tvm'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(("forced", "version"), [("reference", (8, 6)), ("x86_64", (8, 6)), ("sim:sm_120", (12, 0))])
def test_a_program_that_asks_for_the_compute_version_runs_without_a_card(forced, version, monkeypatch):
    monkeypatch.setenv("TILELANG_FORCE_TARGET", forced)
    monkeypatch.setenv("TILE_TARGET_ARCH", "sm_86")
    nvcc, target = tilelang.contrib.nvcc, tilelang.utils.target.determine_target(return_object=True)
    assert nvcc.parse_compute_version(nvcc.get_target_compute_version(target)) == version


def test_spellings_of_older_tutorials():
    @T.prim_func
    def copy(A: T.Tensor(T.dynamic("n"), "int32"), B: T.Tensor(T.dynamic("n"), "int32")):
        with T.Kernel(A.shape[0], threads=1) as i:
            B[i] = A[i]

    configs = {tilelang.PassConfigKey.TL_FORCE_LET_INLINE: True}
    kernel = tilelang.JITKernel(copy, out_idx=[1], target="reference", pass_configs=configs)
    assert kernel(torch.arange(3, dtype=torch.int32)).tolist() == [0, 1, 2]
    assert "B[i] = A[i]" in copy.script() and "B[i] = A[i]" in kernel.kernel_source
    with pytest.raises(ImportError):
        from tilelang.intrinsics import no_such_layout  # noqa: F401
