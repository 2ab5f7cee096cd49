"""Trains a small transformer whose attention, norm, gated MLP and loss are forward kernels with derived gradients.

The same model in plain torch trains beside it, from the same weights, and the losses must agree. The task is to
continue a sequence that repeats. With `--processes 2`, each has half of the batch, under DistributedDataParallel.
"""

import argparse
import os
import sys
import tempfile
import time
import types

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import tilelang
import tilelang.language as T

NOTHING = -T.infinity("float32")


@tilelang.jit
def rms_norm(X, Gain, bm=8):
    M, N = T.const("M, N")
    X: T.Tensor((M, N), "float32")
    Gain: T.Tensor((N,), "float32")
    Y = T.empty((M, N), "float32")
    with T.Kernel(T.ceildiv(M, bm)) as tile:
        x, square = (T.alloc_fragment((bm, N), "float32") for _ in range(2))
        total = T.alloc_fragment((bm,), "float32")
        T.copy(X[tile * bm, 0], x)
        for i, j in T.Parallel(bm, N):
            square[i, j] = x[i, j] * x[i, j]
        T.reduce_sum(square, total, dim=1)
        for i, j in T.Parallel(bm, N):
            Y[tile * bm + i, j] = x[i, j] * T.rsqrt(total[i] / N + 1e-6) * Gain[j]
    return Y


@tilelang.jit
def attention(QKV, bm=32, bn=32):
    """Causal. It reads queries, keys and values where their one projection leaves them."""
    batch, seq, heads, dim = T.const("batch, seq, heads, dim")
    QKV: T.Tensor((batch, seq, 3, heads, dim), "float32")
    Out = T.empty((batch, seq, heads, dim), "float32")
    with T.Kernel(T.ceildiv(seq, bm), heads, batch) as (tile, head, item):
        q = T.alloc_shared((bm, dim), "float32")
        k, v = (T.alloc_shared((bn, dim), "float32") for _ in range(2))
        score, out = T.alloc_fragment((bm, bn), "float32"), T.alloc_fragment((bm, dim), "float32")
        peak, decay, total = (T.alloc_fragment((bm,), "float32") for _ in range(3))
        T.copy(QKV[item, tile * bm : (tile + 1) * bm, 0, head, :], q)
        T.fill(peak, NOTHING)
        for step in T.Pipelined(T.ceildiv((tile + 1) * bm, bn), num_stages=2):
            T.copy(QKV[item, step * bn : (step + 1) * bn, 1, head, :], k)
            T.gemm(q, k, score, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(bm, bn):
                score[i, j] = T.if_then_else(step * bn + j <= tile * bm + i, score[i, j] * dim**-0.5, NOTHING)
            T.copy(peak, decay)
            T.reduce_max(score, peak, dim=1, clear=False)
            for i in T.Parallel(bm):
                decay[i] = T.exp(decay[i] - peak[i])
                total[i] *= decay[i]
            for i, j in T.Parallel(bm, bn):
                score[i, j] = T.exp(score[i, j] - peak[i])
            T.reduce_sum(score, total, dim=1, clear=False)
            for i, j in T.Parallel(bm, dim):
                out[i, j] *= decay[i]
            T.copy(QKV[item, step * bn : (step + 1) * bn, 2, head, :], v)
            T.gemm(score, v, out)
        for i, j in T.Parallel(bm, dim):
            Out[item, tile * bm + i, head, j] = out[i, j] / total[i]
    return Out


@tilelang.jit
def gated(X, Gate, Up, bm=64, bn=64, bk=32):
    """silu(X Gateᵀ) × X Upᵀ."""
    M, N, K = T.const("M, N, K")
    X: T.Tensor((M, K), "float32")
    Gate: T.Tensor((N, K), "float32")
    Up: T.Tensor((N, K), "float32")
    Y = T.empty((M, N), "float32")
    with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm)) as (col, row):
        x = T.alloc_shared((bm, bk), "float32")
        w_gate, w_up = (T.alloc_shared((bn, bk), "float32") for _ in range(2))
        gate, up = (T.alloc_fragment((bm, bn), "float32") for _ in range(2))
        for step in T.Pipelined(T.ceildiv(K, bk), num_stages=2):
            T.copy(X[row * bm, step * bk], x)
            T.copy(Gate[col * bn, step * bk], w_gate)
            T.copy(Up[col * bn, step * bk], w_up)
            T.gemm(x, w_gate, gate, transpose_B=True)
            T.gemm(x, w_up, up, transpose_B=True)
        for i, j in T.Parallel(bm, bn):
            Y[row * bm + i, col * bn + j] = gate[i, j] * T.sigmoid(gate[i, j]) * up[i, j]
    return Y


@tilelang.jit
def cross_entropy(Logits, Labels, bm=8):
    M, N = T.const("M, N")
    Logits: T.Tensor((M, N), "float32")
    Labels: T.Tensor((M,), "int64")
    Losses = T.empty((M,), "float32")
    with T.Kernel(T.ceildiv(M, bm)) as tile:
        x, picked = (T.alloc_fragment((bm, N), "float32") for _ in range(2))
        peak, total, right = (T.alloc_fragment((bm,), "float32") for _ in range(3))
        T.copy(Logits[tile * bm, 0], x)
        T.reduce_max(x, peak, dim=1)
        for i, j in T.Parallel(bm, N):
            picked[i, j] = T.if_then_else(Labels[tile * bm + i] == j, x[i, j], 0)
            x[i, j] = T.exp(x[i, j] - peak[i])
        T.reduce_sum(picked, right, dim=1)
        T.reduce_sum(x, total, dim=1)
        for i in T.Parallel(bm):
            Losses[tile * bm + i] = T.log(total[i]) + peak[i] - right[i]
    return Losses


def torch_attention(qkv):
    return F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True).transpose(1, 2)


KERNELS = types.SimpleNamespace(rms_norm=rms_norm, attention=attention, gated=gated, cross_entropy=cross_entropy)
TORCH = types.SimpleNamespace(
    rms_norm=lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-6),
    attention=torch_attention,
    gated=lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up),
    cross_entropy=lambda logits, labels: F.cross_entropy(logits, labels, reduction="none"),
)
WORDS, SEQ, BATCH, WIDTH, HEADS = 32, 48, 4, 64, 2


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(torch.ones(2, WIDTH))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate, self.up = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x, ops):
        qkv = self.qkv(ops.rms_norm(x, self.gains[0])).view(-1, SEQ, 3, HEADS, WIDTH // HEADS)
        x = x + self.out(ops.attention(qkv).reshape(x.shape))
        return x + self.down(ops.gated(ops.rms_norm(x, self.gains[1]), self.gate.weight, self.up.weight))


class Transformer(nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.ops, self.layers = ops, nn.ModuleList([Layer(), Layer()])
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.randn(SEQ, WIDTH))
        self.gain, self.head = nn.Parameter(torch.ones(WIDTH)), nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, text):
        x = (self.words(text[:, :-1]) + self.places).flatten(0, 1)
        for layer in self.layers:
            x = layer(x, self.ops)
        return self.ops.cross_entropy(self.head(self.ops.rms_norm(x, self.gain)), text[:, 1:].flatten()).mean()


def train(ops, device, steps, wrap=lambda model: model, rank=0, processes=1):
    """The loss of each step, and the median seconds that one took."""
    torch.manual_seed(0)
    model = wrap(Transformer(ops).to(device))
    optimiser, losses, times = torch.optim.Adam(model.parameters(), lr=3e-3), [], []
    texts = torch.randint(WORDS, (steps, BATCH, 4)).repeat(1, 1, SEQ)[..., : SEQ + 1]
    for text in texts[:, rank::processes].to(device):
        start = time.perf_counter()
        loss = model(text)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    return torch.tensor(losses), sorted(times)[steps // 2]


def _process(rank, processes, device, steps, folder):
    os.environ.setdefault(
        "GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo"
    )  # They are all on this machine.
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=processes)
    losses, seconds = train(KERNELS, device, steps, nn.parallel.DistributedDataParallel, rank, processes)
    dist.all_reduce(losses)
    if rank == 0:
        torch.save((losses / processes, seconds), f"{folder}/result")
    dist.destroy_process_group()


def train_together(device, steps, processes):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_process, (processes, device, steps, folder), processes)
        return torch.load(f"{folder}/result")


def check(device, steps=3, processes=1):
    ours = train(KERNELS, device, steps) if processes == 1 else train_together(device, steps, processes)
    theirs = train(TORCH, device, steps)
    torch.testing.assert_close(ours[0], theirs[0], rtol=1e-2 if steps > 20 else 1e-5, atol=0)
    return ours, theirs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--processes", type=int, default=1, choices=[1, 2, 4])
    parser.add_argument("--compile", action="store_true", help="also train both under torch.compile")
    options, device = parser.parse_args(), tilelang.utils.device.get_current_device()
    runs = dict(zip(("kernels", "eager"), check(device, options.steps, options.processes), strict=True))
    for name, ops in {"kernels, compiled": KERNELS, "torch.compile": TORCH}.items() if options.compile else ():
        runs[name] = train(ops, device, options.steps, lambda model: torch.compile(model, fullgraph=True))
    for name, (losses, seconds) in runs.items():
        gap = (losses - runs["eager"][0]).abs().max()
        print(f"{name:18} last loss {losses[-1]:.3f}, always within {gap:.0e} of eager, {seconds * 1e3:.1f} ms a step")
