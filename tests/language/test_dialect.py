"""A plugin adds names and keywords to the language, and a missing plugin is named."""

import contextlib
import types

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang_core import dialect, ir
from tilelang_core.errors import UnsupportedError
from tilelang_core.plugin import CONTRACT_VERSION, Backend, discovery, hookimpl


class Halves(dialect.Launcher):
    """Runs the body for each half of a block."""

    def __init__(self, blocks, in_halves):
        super().__init__([blocks], threads=1)
        self.exits = contextlib.ExitStack()

    def __enter__(self):
        block, half = super().__enter__(), dialect.new_variable(ir.INT32, 2)
        self.exits.enter_context(dialect.enclosed(lambda body: ir.For(half, ir.as_expr(2), body)))
        return block, dialect.Value(half)

    def __exit__(self, *error):
        self.exits.__exit__(*error)
        super().__exit__(*error)


def twice(dst, src):
    for i in dialect.Parallel(*dst.shape):
        dst[i] = src[i] * 2


@pytest.fixture
def registry(monkeypatch):
    empty = discovery.Registry()
    monkeypatch.setattr(discovery, "registry", lambda: empty)
    return empty


def test_a_dialect(registry, run):
    names = {
        "Kernel.in_halves": Halves,
        "alloc_scratch": lambda shape, dtype: dialect.allocate(shape, dtype, "scratch"),
        "twice": twice,
        "PassConfigKey.TL_TOY": "tl.toy",
    }
    backend = Backend.model_construct(kind="toy", contract=CONTRACT_VERSION)
    registry.add(
        types.SimpleNamespace(tilelang_backend=hookimpl(lambda: backend), tilelang_language=hookimpl(lambda: names))
    )

    @T.prim_func
    def main(X: T.Tensor(16), Y: T.Tensor(16)):
        with T.Kernel(2, in_halves=True) as (b, half):
            tile = T.alloc_scratch(4, "float32")
            T.copy(X[b * 8 + half * 4], tile)
            T.twice(tile, tile)
            T.copy(tile, Y[b * 8 + half * 4])

    assert torch.equal(run(main, torch.arange(16.0)), torch.arange(16.0) * 2)
    assert tilelang.PassConfigKey.TL_TOY == "tl.toy"


@pytest.mark.parametrize(
    "use",
    [
        lambda: T.Kernel(1, is_npu=True),
        lambda: T.alloc_L0C,
        lambda: T.barrier_all,
        lambda: T.tile,
        lambda: tilelang.PassConfigKey.TL_ASCEND_AUTO_SYNC,
    ],
)
def test_a_missing_or_broken_plugin_is_named(registry, use):
    with pytest.raises(UnsupportedError, match=r"(?s)is not installed.*pip install ./plugins/tile_ascend"):
        use()
    registry.broken["ascend"] = ImportError("no toolkit")
    with pytest.raises(UnsupportedError, match="did not load: no toolkit"):
        use()


def test_a_misspelt_config_key():
    assert not hasattr(tilelang.PassConfigKey, "TL_DISABLE_WGMA")
    with pytest.raises(tilelang.TileLangError, match="use TL_DISABLE_WGMMA"):
        _ = tilelang.PassConfigKey.TL_DISABLE_WGMA
