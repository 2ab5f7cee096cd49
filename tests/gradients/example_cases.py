"""Each kernel of `examples/`, with small arguments and the torch code that it stands for."""

import importlib

import torch
import torch.nn.functional as F

from examples import (
    convolution,
    flash_attention,
    float8_quantisation,
    gemm_int4,
    mixture_of_experts,
    mla_decoding,
    paged_decoding,
    paged_prefill,
    rms_norm,
)
from examples.train_transformer import TORCH

SMALL = {"bm": 64, "bn": 32, "threads": 128}
PRODUCT = {**SMALL, "bk": 32}


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def spread(shape, step, limit, dtype=torch.int32):
    return torch.arange(torch.Size(shape).numel()).mul(step).remainder(limit).view(shape).to(dtype)


CODES = spread((40, 256), 7, 13, torch.uint8)
PAGES = spread((2, 8), 7, 16)
ROUTED = mixture_of_experts.arrange(spread((70, 2), 2, 3) // 2 * 2, torch.ones(70, 2), 3)
"""The second expert gets no tokens."""
ROWS = len(ROUTED.pair)


class Case:
    def __init__(self, reference, *args, given=(), sizes=None, **kwargs):
        """`given` are the inputs that are not floats, and `sizes` the dynamic sizes. The rest goes to `compile`."""
        self.reference, self.args, self.given, self.sizes, self.kwargs = reference, args, given, sizes or {}, kwargs


def kernel_of(name):
    """What follows a colon tells the cases of one kernel apart."""
    module, function = name.partition(":")[0].split(".")
    factory = getattr(importlib.import_module(f"examples.{module}"), function)
    return factory.compile(*CASES[name].args, **CASES[name].kwargs)


def attend(q, k, v, causal=False):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def attend_with_logarithms(q, k, v):
    scores = (q @ k.mT / 32**0.5).masked_fill(torch.ones(80, 80).triu(1).bool(), -torch.inf)
    return attend(q, k, v, True), scores.logsumexp(3) * flash_attention.LOG2_E


def attend_in_window(q, k, v):
    back = torch.arange(150)[:, None] - torch.arange(150)
    return (2 * torch.tanh(q @ k.mT / 32**0.5 / 2)).masked_fill((back < 0) | (back >= 40), -torch.inf).softmax(3) @ v


def bias_gelu(a, b, bias):
    return F.gelu(a @ b + bias, approximate="tanh")


def block_scaled(a, b, scale_a, scale_b):
    return a * scale_a.T.repeat_interleave(128, 1)[:, :200] @ (b * scale_b.repeat_interleave(128, 1)[:, :200]).T


def microscaled(a, exponents_a, b, exponents_b):
    a, b = (x * 2 ** (e.double() - 127).repeat_interleave(32, 1) for x, e in ((a, exponents_a), (b, exponents_b)))
    return a @ b.T


def grouped(x, w, offsets):
    return torch.cat([rows @ each.T for rows, each in zip(x.split(offsets.diff().tolist()), w, strict=True)])


def quantised(x):
    scale = x.abs().amax(-1) / float8_quantisation.LARGEST
    return x / scale[..., None], scale


def gated(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def gated_and_quantised(x):
    values, scale = quantised(gated(x).unflatten(1, (-1, 128)))
    return values.flatten(1), scale.T


def by_expert(x, w, expert):
    return (x.unflatten(0, (len(expert), -1)) @ w[expert].mT).flatten(0, 1)


def down(y, w, pair, weight, expert):
    return (by_expert(y, w, expert) * weight[:, None])[pair.argsort()[-140:]]


CASES = {
    "plain_kernels.gemm": Case(torch.mm, 100, 72, 80, **PRODUCT),
    "plain_kernels.gemm:nk": Case(F.linear, 100, 72, 80, b_is_nk=True, **PRODUCT),
    "plain_kernels.attention": Case(attend, 1, 2, 80, 32, False, **SMALL),
    "plain_kernels.attention:causal": Case(lambda *qkv: attend(*qkv, True), 1, 2, 80, 32, True, **SMALL),
    "plain_kernels.add_layer_norm": Case(lambda x, r, *affine: F.layer_norm(x + r, (200,), *affine), 5, 200, bm=2),
    "plain_kernels.softmax": Case(lambda x: x.softmax(1), 5, 200, bm=2),
    "plain_kernels.add_into": Case(lambda a, b, c: a + b, 1500),
    "rms_norm.rms_norm": Case(rms_norm.reference, 5, 200),
    "gemm_bias_gelu.gemm_bias_gelu": Case(bias_gelu, 100, 72, 80, **PRODUCT),
    "flash_attention.forward": Case(attend_with_logarithms, 1, 2, 1, 80, 32, True, **SMALL),
    "window_attention.attention": Case(attend_in_window, 1, 1, 150, 32, 40, 2.0, **SMALL),
    "convolution.convolution": Case(lambda *xw: convolution.reference(*xw, 2, 1), 2, 7, 6, 8, 24, 3, 2, 1, **PRODUCT),
    "gemm_block_scaled.gemm_block_scaled": Case(block_scaled, 70, 40, 200, bm=64, threads=128),
    "gemm_microscaled.gemm_microscaled": Case(
        microscaled, 70, 40, 96, given=[spread((n, 3), 1, 4, torch.uint8) + 125 for n in (70, 40)], **SMALL
    ),
    "gemm_grouped.gemm_grouped": Case(grouped, 4, 100, 40, 48, given=[integers(0, 70, 70, 73, 100)], **PRODUCT),
    "gemm_int4.gemm_int4": Case(
        lambda x, packed, scales: x @ gemm_int4.dequantise(CODES, scales).T, 13, 40, 256, given=[gemm_int4.pack(CODES)]
    ),
    "gemm_small_m.gemm_small_m": Case(F.linear, 13, 72, 80, bk=64),
    "gemm_split_k.gemm_split_k": Case(torch.mm, 70, 40, 150, splits=3, **PRODUCT),
    "mla_decoding.mla_decoding": Case(lambda *qc: mla_decoding.reference(*qc, 64), 1, 40, 70, 64, 16, **SMALL),
    "split_kv_decoding.split_kv_decoding": Case(
        lambda q, k, v: attend(q.unflatten(1, (2, 2)), k, v).flatten(1, 2), 1, 4, 2, 150, 32, splits=3, **SMALL
    ),
    "paged_decoding.paged_decoding": Case(
        paged_decoding.reference,
        *(4, 2, 32, 16, "bfloat16", 2, 32),
        given=[PAGES, integers(3, 100)],
        sizes={"pages": 16, "batch": 2},
    ),
    "paged_prefill.paged_prefill": Case(
        lambda q, k, v, table, *_: paged_prefill.reference(q, k, v, table, [90, 37], 40),
        *(2, 1, 32, 16, 40),
        given=[PAGES, integers(0, 90, 127), integers(90, 37), 90],
        sizes={"tokens": 127, "pages": 16},
        **SMALL,
    ),
    "mixture_of_experts.route": Case(
        lambda logits: (logits.topk(3).indices, logits.topk(3).values.softmax(1)), 8, 3, sizes={"tokens": 21}
    ),
    "mixture_of_experts.gate_and_up": Case(
        lambda x, w, token, expert: gated(by_expert(x[token], w, expert)),
        *(3, 48, 32, "bfloat16", 32, 32),
        given=[ROUTED.token, ROUTED.expert],
        sizes={"tokens": 70},
    ),
    "mixture_of_experts.down": Case(
        down, 140, 3, 40, 48, bn=32, bk=32, given=[ROUTED.pair, ROUTED.expert], sizes={"rows": ROWS}
    ),
    "float8_quantisation.per_token": Case(quantised, 200, sizes={"tokens": 3}),
    "float8_quantisation.swiglu_per_group": Case(gated_and_quantised, 256, bm=4, sizes={"tokens": 5}),
    "linear_cross_entropy.partial_log_sums": Case(
        lambda x, w: torch.stack([each.logsumexp(1) for each in F.linear(x, w).split(64, 1)]),
        *(88, 48, "bfloat16", 2),
        sizes={"tokens": 70},
        **PRODUCT,
    ),
    "linear_cross_entropy.logit_gradients": Case(
        lambda x, w, log_sum, target: (F.linear(x, w) - log_sum[:, None]).exp() - F.one_hot(target, 40),
        *(40, 48),
        given=[spread((70,), 7, 40, torch.int64)],
        sizes={"tokens": 70},
        **PRODUCT,
    ),
    "linear_cross_entropy.product": Case(lambda a, b: a.T @ b, 72, 40, 80, True, **PRODUCT),
    "train_transformer.rms_norm": Case(TORCH.rms_norm, M=11, N=64),
    "train_transformer.attention": Case(TORCH.attention, batch=1, seq=48, heads=2, dim=16),
    "train_transformer.gated": Case(TORCH.gated, M=70, N=40, K=48),
    "train_transformer.cross_entropy": Case(TORCH.cross_entropy, M=11, N=32, given=[spread((11,), 7, 32, torch.int64)]),
    "gpt2.add_layer_norm": Case(
        lambda x, r, *affine: (x + r, F.layer_norm(x + r, (96,), *affine)), 5, 96, 1e-5, "float16"
    ),
    "gpt2.linear_gelu": Case(bias_gelu, 70, 40, 48, "float16", 64, 32, 32),
    "gpt2.causal_attention": Case(
        lambda qkv: TORCH.attention(qkv.unflatten(2, (3, 2, 32))).flatten(2), 1, 80, 2, 32, "float16", 64
    ),
}

WITHOUT_GRADIENT = {
    "flash_attention.backward": "It is itself a backward pass, whose inputs must agree with one another.",
    "gemm_roles.gemm_roles": "Its roles and barriers are explicit operations of the hardware.",
    "gemm_sparse.sparse_matmul": "T.gemm_sp has no derivative.",
}
