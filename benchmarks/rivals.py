"""Rivals that several rows share. Each does what can fail only when it is run, so that it fails alone."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.timing import Runner

# rows, columns, depth, stages, warps
TRITON_TILES = [
    (128, 256, 64, 3, 8),
    (128, 256, 64, 4, 8),
    (128, 128, 64, 4, 4),
    (64, 128, 64, 4, 4),
    (256, 128, 64, 3, 8),
]


def prepared(prepare: Callable[[], Runner]) -> Runner:
    """A runner that prepares itself at its first call, which is never timed."""
    once = functools.cache(prepare)
    return lambda: once()()


def compiled(function: Callable[..., object], *inputs: torch.Tensor) -> Runner:
    return prepared(lambda: functools.partial(torch.compile(function, dynamic=False, fullgraph=True), *inputs))


def copy(moved_bytes: int, device: str) -> Runner:
    source = torch.randn(moved_bytes // 4, dtype=torch.float16, device=device)
    destination = torch.empty_like(source)

    def run() -> None:
        destination.copy_(source)

    return run


def attention(backend: SDPBackend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def triton_gemms(a: torch.Tensor, b: torch.Tensor) -> dict[str, Runner]:
    def prepare(tile: tuple[int, ...]) -> Runner:
        from benchmarks import triton_matmul

        return triton_matmul.runner(a, b, tile)

    return {"/".join(map(str, tile)): prepared(functools.partial(prepare, tile)) for tile in TRITON_TILES}
