"""The rows for `examples/plain_kernels.py`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

import tilelang
from benchmarks import rivals
from benchmarks.work import Problem, Work, by, randn, tiles
from examples import plain_kernels
from tilelang.jit import JITImpl

GEMM_KEYWORDS = "bm bn bk stages threads"
GEMM_TILES = tiles(
    GEMM_KEYWORDS,
    (128, 256, 64, 4, 256),
    (256, 128, 64, 4, 256),
    (128, 256, 64, 3, 256),
    (128, 128, 64, 4, 256),
    (64, 128, 64, 8, 128),
)
SM80_TILES = tiles(GEMM_KEYWORDS, (128, 256, 64, 3, 256), (256, 128, 64, 4, 256), (128, 128, 64, 3, 128))
FLOAT8_TILES = tiles(GEMM_KEYWORDS, (128, 256, 128, 4, 256), (256, 128, 128, 4, 256), (192, 128, 128, 4, 384))
FLOAT32_TILES = tiles(GEMM_KEYWORDS, (128, 128, 32, 3, 256), (128, 64, 32, 3, 128))
ATTENTION_TILES = {
    64: tiles("bm bn stages threads", (128, 128, 2, 256), (128, 176, 2, 256), (192, 128, 2, 384), (192, 128, 3, 384)),
    128: tiles("bm bn stages threads", (128, 128, 2, 256), (128, 176, 2, 256)),
}
ROW_TILES = tiles("bm threads", (1, 128), (1, 256), (1, 512), (2, 256), (1, 64))


def gemm(m: int, n: int, k: int, with_triton: bool = True) -> Work:
    def problem(device: str) -> Problem:
        a, b = randn(device, (m, k), (k, n))
        peers = {"Triton": rivals.triton_gemms(a, b)} if with_triton else {}
        library = "torch" if torch.version.hip else "cuBLAS"
        return Problem([a, b], a.float() @ b.float(), {library: lambda: torch.mm(a, b)}, peers)

    return Work("gemm", by(m, n, k), plain_kernels.gemm, (m, n, k), GEMM_TILES, problem, 2 * m * n * k)


def gemm_sm80(m: int, n: int, k: int) -> Work:
    """With sm_80's products and loads, mma.sync and cp.async, in place of wgmma and TMA."""
    keys = tilelang.PassConfigKey
    older = {keys.TL_DISABLE_WGMMA: True, keys.TL_DISABLE_TMA_LOWER: True}
    return dataclasses.replace(gemm(m, n, k, False), family="gemm_sm80", tiles=SM80_TILES, pass_configs=older)


def gemm_float8(m: int, n: int, k: int, fast: bool = False) -> Work:
    def problem(device: str) -> Problem:
        a, b = (operand.to(torch.float8_e4m3fn) for operand in randn(device, (m, k), (n, k)))
        one = torch.ones((), device=device)
        product = functools.partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.float16, use_fast_accum=fast)
        return Problem([a, b], a.float() @ b.float().T, {"_scaled_mm": product})

    arguments = (m, n, k, "float8_e4m3fn", "float16", True)
    work = Work("gemm_float8", by(m, n, k), plain_kernels.gemm, arguments, FLOAT8_TILES, problem, 2 * m * n * k)
    if not fast:
        return work
    # Tensor cores keep about 14 bits of a sum of float8 products.
    configs = {tilelang.PassConfigKey.TL_FAST_FLOAT8_ACCUMULATION: True}
    return dataclasses.replace(work, family="gemm_float8_fast", tolerance=2e-2, pass_configs=configs)


def gemm_float32(m: int, n: int, k: int) -> Work:
    def problem(device: str) -> Problem:
        a, b = torch.randn(m, k, device=device), torch.randn(k, n, device=device)
        return Problem([a, b], (a.double() @ b.double()).float(), {"cuBLAS": lambda: torch.mm(a, b)})

    arguments, flops = (m, n, k, "float32", "float32"), 2 * m * n * k
    return Work(
        "gemm_float32", by(m, n, k), plain_kernels.gemm, arguments, FLOAT32_TILES, problem, flops, tolerance=1e-5
    )


def attention(batch: int, heads: int, seq: int, dim: int, causal: bool) -> Work:
    shape = (batch, heads, seq, dim)

    def problem(device: str) -> Problem:
        q, k, v = randn(device, shape, shape, shape)
        expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)
        if torch.version.hip:  # ROCm has no cuDNN, and which fused kernel it has depends on the card.
            chosen = functools.partial(F.scaled_dot_product_attention, q, k, v, is_causal=causal)
            return Problem([q, k, v], expected, {"torch": chosen})
        backend = SDPBackend.CUDNN_ATTENTION if device == "cuda" else SDPBackend.MATH
        return Problem([q, k, v], expected, {"cuDNN": lambda: rivals.attention(backend, q, k, v, causal)})

    name, flops = by(*shape) + "-causal" * causal, 4 * batch * heads * seq * seq * dim / (1 + causal)
    return Work("attention", name, plain_kernels.attention, (*shape, causal), ATTENTION_TILES[dim], problem, flops)


def _rows(name: str, factory: JITImpl, function: Callable[..., torch.Tensor], *shapes: tuple[int, ...]) -> Work:
    """A kernel that only streams its tensors is set beside a copy of as many bytes."""
    m, n = shapes[0]
    moved = 2 * m * n * (shapes.count((m, n)) + 1)

    def problem(device: str) -> Problem:
        inputs = randn(device, *shapes)
        expected = function(*(tensor.float() for tensor in inputs))
        peers = {"torch.compile": {"": rivals.compiled(function, *inputs)}}
        return Problem(inputs, expected, {"a copy": rivals.copy(moved, device)}, peers)

    return Work(name, by(m, n), factory, (m, n), ROW_TILES, problem, moved, "TB/s")


def add_layer_norm(m: int, n: int) -> Work:
    def function(x: torch.Tensor, residual: torch.Tensor, gain: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(x + residual, gain.shape, gain, bias)

    return _rows("add_layer_norm", plain_kernels.add_layer_norm, function, (m, n), (m, n), (n,), (n,))


def softmax(m: int, n: int) -> Work:
    return _rows("softmax", plain_kernels.softmax, lambda x: x.softmax(1), (m, n))


WORKS = [
    *(gemm(size, size, size) for size in (1024, 2048, 4096, 8192)),
    gemm(8192, 8192, 1024),
    gemm(4096, 14336, 4096),
    gemm(4000, 4000, 4000),
    gemm_sm80(4096, 4096, 4096),
    gemm_float8(8192, 8192, 8192),
    gemm_float8(8192, 8192, 8192, fast=True),
    *(attention(4, 2048 // dim, 4096, dim, causal) for dim in (64, 128) for causal in (False, True)),
    add_layer_norm(32768, 4096),
    softmax(32768, 4096),
]
OTHERS = [
    gemm_float32(4096, 4096, 4096),
    dataclasses.replace(
        gemm(4096, 4096, 4096, False), family="gemm_small_tile", tiles=tiles(GEMM_KEYWORDS, (128, 128, 32, 3, 128))
    ),
    *(
        dataclasses.replace(attention(16384 // seq, 16, seq, 128, True), family="attention_length")
        for seq in (1024, 16384)
    ),
]
"""Cases that show where speed holds and where it falls."""

MODEL_TILES = tiles(
    GEMM_KEYWORDS,
    (128, 256, 64, 4, 256),
    (128, 128, 64, 4, 256),
    (192, 192, 64, 4, 384),
    (64, 128, 64, 4, 128),
    (64, 64, 128, 4, 128),
)
_LAYERS = ((4096, 4096), (4096, 14336), (2112, 7168), (5120, 1536))
SHAPES = [
    *(
        dataclasses.replace(gemm(m, n, k, False), family="gemm_model", tiles=MODEL_TILES, ranked=True)
        for m in (8, 96, 320, 777, 1280, 2500)
        for n, k in _LAYERS
    ),
    *(
        dataclasses.replace(gemm(*shape, False), family="gemm_uneven", tiles=MODEL_TILES)
        for shape in ((256, 256, 16384), (1536, 1536, 1536), (3000, 3000, 3000), (5000, 5000, 5000))
    ),
]
"""Sizes that no usual tile divides well among the cores."""
