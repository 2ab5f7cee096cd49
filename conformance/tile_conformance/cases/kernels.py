"""The plain kernels, whole, at sizes that fit no instruction."""

from itertools import product

import numpy as np
import pytest

from tile_conformance.kit import cases, close, rounded, same, small
from tile_conformance.workloads import plain

FAST_MATH = {"tl.enable_fast_math": True}


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def check_gemm(trial, rng, size, dtype, **keywords):
    a, b = small(rng, size[::2], limit=2), small(rng, size[:0:-1], limit=2)
    program = plain.gemm.get_tir(*size, dtype=dtype, **keywords)
    same(trial.run(program, A=a, B=b.T if keywords.get("b_is_nk") else b)["C"], a @ b)


@cases(
    "size, tile, threads, stages, b_is_nk",
    [
        ((128, 128, 128), (64, 64, 32), 128, 2, False),
        ((100, 144, 72), (48, 48, 24), 128, 2, False),
        ((200, 150, 130), (100, 100, 40), 128, 2, True),
        ((1, 7, 5), (64, 64, 32), 128, 3, False),
        ((200, 136, 104), (64, 64, 32), 128, 3, True),
        ((200, 200, 120), (100, 100, 40), 256, 3, False),
        ((96, 96, 96), (48, 48, 24), 96, 0, True),
        ((192, 80, 96), (192, 40, 32), 384, 2, False),
        ((65, 67, 33), (32, 32, 16), 32, 1, True),
        ((640, 1000, 64), (64, 64, 32), 128, 4, False),
    ],
    quick=6,
)
@pytest.mark.base
def test_gemm(trial, rng, size, tile, threads, stages, b_is_nk):
    tiles = dict(zip(("bm", "bn", "bk"), tile, strict=True))
    check_gemm(trial, rng, size, "float16", threads=threads, stages=stages, b_is_nk=b_is_nk, **tiles)


@cases("dtype, b_is_nk, size", product(("float16", "bfloat16"), (False, True), ((384, 512, 256), (300, 520, 200))), 1)
def test_gemm_with_its_own_tiles(trial, rng, dtype, b_is_nk, size):
    check_gemm(trial, rng, size, dtype, b_is_nk=b_is_nk)


def check_attention(trial, rng, heads, seq, dim, causal, dtype, **tiles):
    q, k, v = (rounded(rng.normal(size=(1, heads, seq, dim)), dtype) for _ in range(3))
    kernel = trial.compile(plain.attention.get_tir(1, heads, seq, dim, causal, dtype, **tiles), FAST_MATH)
    scores = q @ k.swapaxes(2, 3) / dim**0.5
    weights = softmax(np.where(np.tri(seq, dtype=bool) | (not causal), scores, -np.inf))
    close(kernel(Q=q, K=k, V=v)["Out"], weights @ v, dtype, floor=3e-3 if dtype == "float16" else 2e-2)


@pytest.mark.base
@cases("seq, dim, causal", [(100, 64, True), (70, 48, False), (1, 64, False), (192, 32, True)], quick=2)
def test_attention(trial, rng, seq, dim, causal):
    check_attention(trial, rng, 2, seq, dim, causal, "float16", bm=64, bn=32, threads=128)


@cases("dim, seq, causal", product((128, 64, 80, 96, 192, 256), (256, 300), (True, False)), quick=3)
def test_attention_with_its_own_tiles(trial, rng, dim, seq, causal):
    check_attention(trial, rng, 1, seq, dim, causal, "bfloat16" if dim == 96 else "float16")


def softmax_sizes():
    """Every width, with the row and thread counts in rotation. The longest rows meet them all."""
    shapes = list(product((1, 3, 4), (96, 128, 256)))
    yield from ((width, *shapes[width % 9]) for width in range(1, 301))
    yield from ((width, *shape) for width in (384, 576, 1000, 2880, 5000) for shape in shapes)


@pytest.mark.base
@cases("width, rows, threads", softmax_sizes(), quick=14)
def test_softmax(trial, rng, width, rows, threads):
    x = rounded(rng.normal(size=(5, width)) * 2 - 20, "float16")
    kernel = trial.compile(plain.softmax.get_tir(5, width, bm=rows, threads=threads), FAST_MATH)
    close(kernel(X=x)["Y"], softmax(x), "float16", 2, floor=1e-7)


@cases(
    "dtype, width, rows, threads",
    [(d, *s) for d in ("float16", "float32", "bfloat16") for s in ((1000, 1, 256), (48, 3, 96), (2048, 2, 384))],
    quick=3,
    base=True,
)
def test_add_layer_norm(trial, rng, dtype, width, rows, threads):
    x, residual = rounded(rng.normal(size=(2, 7, width)), dtype)
    gain, bias = rounded(rng.normal(size=(2, width)), dtype)
    program = plain.add_layer_norm.get_tir(7, width, dtype, rows, threads)
    y = trial.run(program, X=x, Residual=residual, Gain=gain, Bias=bias)["Y"]
    centred = x + residual - (x + residual).mean(1, keepdims=True)
    close(y, centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) * gain + bias, dtype, floor=1e-5)


@pytest.mark.base
@cases("length", [1, 1000, 4096, 4099], quick=2)
def test_add(trial, rng, length):
    a, b = small(rng, (2, length), limit=1000)
    same(trial.run(plain.add_into.get_tir(length), A=a, B=b)["C"], a + b)
