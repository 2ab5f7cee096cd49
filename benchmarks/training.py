"""The rows for training: a forward kernel and its derived gradient, beside torch's forward and backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch.nn.attention import SDPBackend

from benchmarks import rivals
from benchmarks.plain import GEMM_TILES
from benchmarks.work import Problem, Tile, Work, by, randn, tiles
from examples import gemm_bias_gelu, plain_kernels, rms_norm, window_attention
from tilelang.jit import JITImpl

Function = Callable[..., torch.Tensor]
TOLERANCE = 4e-3
ROW_TILES = tiles("bm threads", (1, 128), (1, 256), (1, 512))
ATTENTION_TILES = tiles("bm bn stages threads", (128, 128, 2, 256))


def both_passes(function: Function, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """The result and the inputs' gradients. The last tensor is the result's gradient."""
    *inputs, d_result = tensors
    result = function(*inputs)
    return [result, *torch.autograd.grad(result, inputs, d_result)]


class Training(Work):
    def kernel(self, tile: Tile) -> Any:
        return functools.partial(both_passes, super().kernel(tile))


def _problem(tensors: Sequence[torch.Tensor], exact: Function, others: dict[str, Function]) -> Problem:
    wide = [each.float().requires_grad_() for each in tensors]
    given = [*(each.requires_grad_() for each in tensors[:-1]), tensors[-1]]
    runners = {name: functools.partial(both_passes, function, *given) for name, function in others.items()}
    return Problem(given, [each.detach() for each in both_passes(exact, *wide)], runners)


def _compiled(function: Function) -> Function:
    return torch.compile(function, dynamic=False, fullgraph=True)


def bias_gelu(m: int, n: int, k: int) -> Work:
    def plain(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return F.gelu(torch.addmm(bias, a, b), approximate="tanh")

    def problem(device: str) -> Problem:
        a, b, bias, d_c = randn(device, (m, k), (k, n), (n,), (m, n))
        return _problem([a, b / k**0.5, bias, d_c], plain, {"torch.compile": _compiled(plain)})

    factory, work = gemm_bias_gelu.gemm_bias_gelu, 6 * m * n * k
    return Training("train_gemm", by(m, n, k), factory, (m, n, k), GEMM_TILES[:3], problem, work, tolerance=TOLERANCE)


def by_rows(factory: JITImpl, plain: Function, m: int, n: int, matrices: int, vectors: int) -> Work:
    def problem(device: str) -> Problem:
        tensors = randn(device, *[(m, n)] * matrices, *[(n,)] * vectors, (m, n))
        return _problem(tensors, plain, {"torch.compile": _compiled(plain)})

    # Each pass reads the inputs. There is one result, its gradient, and one gradient that the inputs share.
    moved = (2 * matrices + 3) * m * n * 2
    return Training(
        f"train_{factory.__name__}", by(m, n), factory, (m, n), ROW_TILES, problem, moved, "TB/s", TOLERANCE
    )


def _add_layer_norm(x: torch.Tensor, residual: torch.Tensor, gain: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(x + residual, gain.shape, gain, bias)


def _softmax(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(1)


def causal(*shape: int) -> Work:
    def problem(device: str) -> Problem:
        exact = functools.partial(F.scaled_dot_product_attention, is_causal=True)
        rival = functools.partial(rivals.attention, SDPBackend.CUDNN_ATTENTION, causal=True)
        return _problem(randn(device, *[shape] * 4), exact, {"cuDNN": rival})

    batch, heads, seq, dim = shape
    factory, work = plain_kernels.attention, 7 * batch * heads * seq * seq * dim
    return Training(
        "train_attention", by(*shape), factory, (*shape, True), ATTENTION_TILES, problem, work, tolerance=TOLERANCE
    )


def windowed(*shape: int, window: int, cap: float) -> Work:
    batch, heads, seq, dim = shape

    def flex(device: str) -> Function:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        mask = create_block_mask(lambda _b, _h, i, j: (j <= i) & (i - j < window), None, None, seq, seq, device)
        capped = lambda score, *_: cap * torch.tanh(score / cap)  # noqa: E731
        return functools.partial(_compiled(flex_attention), score_mod=lambda s, b, h, i, j: capped(s), block_mask=mask)

    def exact(*qkv: torch.Tensor) -> torch.Tensor:
        """Head by head, so that the scores of only one are held at a time."""
        one = functools.partial(window_attention.reference, window=window, cap=cap)
        parts = zip(*(each.flatten(0, 1) for each in qkv), strict=True)
        results = [torch.utils.checkpoint.checkpoint(one, *part, use_reentrant=False) for part in parts]
        return torch.stack(results).view(shape)

    def problem(device: str) -> Problem:
        return _problem(randn(device, *[shape] * 4), exact, {"FlexAttention": flex(device)})

    work = 14 * batch * heads * dim * sum(min(row + 1, window) for row in range(seq))
    factory, arguments = window_attention.attention, (*shape, window, cap)
    return Training(
        "train_window", by(*shape, window), factory, arguments, ATTENTION_TILES, problem, work, tolerance=TOLERANCE
    )


WORKS = [
    bias_gelu(4096, 14336, 4096),
    by_rows(plain_kernels.add_layer_norm, _add_layer_norm, 32768, 4096, 2, 2),
    by_rows(rms_norm.rms_norm, rms_norm.reference, 32768, 4096, 1, 1),
    by_rows(plain_kernels.softmax, _softmax, 32768, 4096, 1, 0),
    causal(4, 16, 4096, 128),
    windowed(4, 16, 4096, 128, window=1024, cap=50.0),
]
