"""The rows for kernels of real models, each beside a bound: the same work without what makes it awkward."""

from __future__ import annotations

import random

import torch
import torch.nn.functional as F

from benchmarks import rivals
from benchmarks.kernels import BFLOAT16_TOLERANCE
from benchmarks.timing import Runner
from benchmarks.work import Problem, Work, by, tiles
from examples import float8_quantisation, linear_cross_entropy, mixture_of_experts, paged_decoding, paged_prefill

_FLOAT8_TOLERANCE = 0.04
"""Half a step at the largest value."""
_ATTENTION_TOLERANCE = 2 * BFLOAT16_TOLERANCE
"""The expected values are rounded too."""
_HEADS = (32, 8, 128)
_PROMPTS = (4096, 3000, 1777, 4096, 513, 2900)


def _bound(runner: Runner) -> Runner:
    """It computes something else, so it gives nothing to check."""

    def run() -> None:
        runner()

    return run


def _randn(device: str, *shape: int, scale: float = 1) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16) * scale


def prefill(page: int, lengths: tuple[int, ...] = _PROMPTS, heads: tuple[int, int, int] = _HEADS) -> Work:
    def problem(device: str) -> Problem:
        inputs = paged_prefill.inputs(device, lengths, *heads, page)
        large = paged_prefill.inputs(device, lengths, *heads, 128)
        with_large_pages = paged_prefill.paged_prefill(*heads, 128)
        bounds = {"pages of 128": _bound(lambda: with_large_pages(*large))}
        return Problem(inputs, paged_prefill.reference(*inputs[:4], lengths).float(), bounds)

    flops = 2 * heads[0] * heads[2] * sum(length**2 for length in lengths)
    factory, choices = paged_prefill.paged_prefill, tiles("bm bn", (128, 128))
    return Work(
        "paged_prefill", by(page), factory, (*heads, page), choices, problem, flops, tolerance=_ATTENTION_TOLERANCE
    )


def decoding(
    page: int, stored: str, batch: int = 64, longest: int = 4096, heads: tuple[int, int, int] = _HEADS
) -> Work:
    dice = random.Random(0)
    lengths = [dice.randint(longest // 2, longest) for _ in range(batch)]
    size = 2 * sum(lengths) * heads[1] * heads[2] * getattr(torch, stored).itemsize

    def problem(device: str) -> Problem:
        inputs = paged_decoding.inputs(device, lengths, *heads, page, stored)
        return Problem(inputs, paged_decoding.reference(*inputs).float(), {"a copy": rivals.copy(size, device)})

    family = f"paged_decoding_{stored.split('_')[0]}"
    factory, choices = paged_decoding.paged_decoding, tiles("splits bn stages", (4, 64, 2))
    return Work(family, by(page), factory, (*heads, page, stored), choices, problem, size, "TB/s", _ATTENTION_TOLERANCE)


def routing(tokens: int, experts: int, top: int) -> Work:
    def problem(device: str) -> Problem:
        # Without ties, whose order torch leaves open.
        logits = torch.rand(tokens, experts, device=device).argsort(1) / 16

        def by_torch() -> tuple[torch.Tensor, torch.Tensor]:
            best, chosen = logits.topk(top)
            return chosen.float(), best.softmax(1)

        return Problem([logits], by_torch(), {"topk, softmax": by_torch})

    factory, size = mixture_of_experts.route, 4 * tokens * experts
    return Work(
        "moe_routing", by(tokens, experts, top), factory, (experts, top), tiles("bm", [16]), problem, size, "TB/s"
    )


def _routed(device: str, tokens: int, experts: int, top: int) -> mixture_of_experts.Rows:
    best, chosen = torch.randn(tokens, experts, device=device).topk(top)
    return mixture_of_experts.arrange(chosen.int(), best.softmax(1), experts)


def _even_bmm(pairs: int, w: torch.Tensor) -> dict[str, Runner]:
    """Every expert gets equally many rows, which lie in order."""
    rows = _randn(str(w.device), len(w), pairs // len(w), w.shape[2])
    return {"bmm": _bound(lambda: rows @ w.mT)}


def gathered(tokens: int, experts: int, top: int, hidden: int, inner: int) -> Work:
    def problem(device: str) -> Problem:
        rows = _routed(device, tokens, experts, top)
        x, w = _randn(device, tokens, hidden), _randn(device, experts, 2 * inner, hidden, scale=hidden**-0.5)
        expected = mixture_of_experts.gate_and_up_reference(x, w, rows)
        return Problem([x, w, rows.token, rows.expert], expected, _even_bmm(tokens * top, w))

    shape, flops = by(tokens, experts, top, hidden, inner), 4 * tokens * top * hidden * inner
    factory, arguments = mixture_of_experts.gate_and_up, (experts, hidden, inner)
    return Work(
        "moe_gathered", shape, factory, arguments, tiles("bn", [128]), problem, flops, tolerance=BFLOAT16_TOLERANCE
    )


def scattered(tokens: int, experts: int, top: int, hidden: int, inner: int) -> Work:
    def problem(device: str) -> Problem:
        rows = _routed(device, tokens, experts, top)
        y, w = _randn(device, len(rows.pair), inner), _randn(device, experts, hidden, inner, scale=inner**-0.5)
        expected = mixture_of_experts.down_reference(y, w, rows)
        return Problem([y, w, rows.pair, rows.weight, rows.expert], expected, _even_bmm(tokens * top, w))

    shape, flops = by(tokens, experts, top, hidden, inner), 2 * tokens * top * hidden * inner
    factory, arguments = mixture_of_experts.down, (tokens * top, experts, hidden, inner)
    return Work(
        "moe_scattered", shape, factory, arguments, tiles("bn", [256]), problem, flops, tolerance=BFLOAT16_TOLERANCE
    )


def per_token(tokens: int, hidden: int) -> Work:
    size = 3 * tokens * hidden

    def problem(device: str) -> Problem:
        x = _randn(device, tokens, hidden)
        return Problem([x], float8_quantisation.per_token_reference(x), {"a copy": rivals.copy(size, device)})

    factory, choices = float8_quantisation.per_token, tiles("threads", [128])
    return Work(
        "float8_per_token", by(tokens, hidden), factory, (hidden,), choices, problem, size, "TB/s", _FLOAT8_TOLERANCE
    )


def swiglu_per_group(tokens: int, hidden: int) -> Work:
    size = 5 * tokens * hidden

    def problem(device: str) -> Problem:
        x = _randn(device, tokens, 2 * hidden)
        return Problem([x], float8_quantisation.swiglu_per_group_reference(x), {"a copy": rivals.copy(size, device)})

    factory, choices = float8_quantisation.swiglu_per_group, tiles("bm", [32])
    return Work(
        "float8_swiglu", by(tokens, hidden), factory, (hidden,), choices, problem, size, "TB/s", _FLOAT8_TOLERANCE
    )


def log_sums(tokens: int, words: int, hidden: int) -> Work:
    per, width = 4, 256

    def problem(device: str) -> Problem:
        x, w = _randn(device, tokens, hidden), _randn(device, words, hidden, scale=hidden**-0.5)
        expected = torch.stack([(part @ x.T).float().logsumexp(0) for part in w.split(per * width)])
        return Problem([x, w], expected, {"the logits alone": _bound(lambda: x @ w.T)})

    factory, choices = linear_cross_entropy.partial_log_sums, tiles("per bn", (per, width))
    shape, flops = by(tokens, words, hidden), 2 * tokens * words * hidden
    return Work("cross_entropy", shape, factory, (words, hidden), choices, problem, flops)


def logit_gradients(tokens: int, words: int, hidden: int) -> Work:
    def problem(device: str) -> Problem:
        x, w = _randn(device, tokens, hidden), _randn(device, words, hidden, scale=hidden**-0.5)
        target, logits = torch.randint(words, (tokens,), device=device), (x @ w.T).float()
        expected = logits.softmax(1) - F.one_hot(target, words)
        return Problem([x, w, logits.logsumexp(1), target], expected, {"the logits alone": _bound(lambda: x @ w.T)})

    factory, choices = linear_cross_entropy.logit_gradients, tiles("bn", [256])
    shape, flops = by(tokens, words, hidden), 2 * tokens * words * hidden
    return Work(
        "logit_gradients", shape, factory, (words, hidden), choices, problem, flops, tolerance=BFLOAT16_TOLERANCE
    )


WORKS = [
    prefill(16),
    prefill(1),
    *(decoding(page, stored) for stored in ("float8_e4m3fn", "bfloat16") for page in (64, 16)),
    routing(8192, 128, 8),
    gathered(8192, 128, 8, 2048, 768),
    scattered(8192, 128, 8, 2048, 768),
    per_token(16384, 7168),
    per_token(16384, 2880),
    swiglu_per_group(16384, 4096),
    log_sums(4096, 128256, 4096),
    logit_gradients(4096, 128256, 4096),
]
