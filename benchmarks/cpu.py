"""The plain kernels on `cpu`, beside torch with the same threads: `python -m benchmarks.cpu [--threads N]`."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Iterator

import torch
from torch.nn import functional

from benchmarks.timing import Runner, paired_rounds, require_close
from examples import plain_kernels

Case = tuple[str, Runner, Runner]
"""A name, our call, and torch's."""


def gemm(size: int) -> Case:
    a, b = torch.randn(size, size), torch.randn(size, size)
    kernel = plain_kernels.gemm(size, size, size, "float32", "float32", bm=256, bn=256, bk=128)
    return f"GEMM {size}³", lambda: kernel(a, b), lambda: torch.matmul(a, b)


def one_row(size: int, b_is_nk: bool) -> Case:
    a, b = torch.randn(1, size), torch.randn(size, size)
    kernel = plain_kernels.gemm(1, size, size, "float32", "float32", b_is_nk, bm=1, bn=256, bk=128)
    right = b.T if b_is_nk else b
    return f"GEMM 1×{size}×{size}{', B as N×K' * b_is_nk}", lambda: kernel(a, b), lambda: torch.matmul(a, right)


def add_layer_norm(rows: int, columns: int) -> Case:
    x, residual, (gain, bias) = torch.randn(rows, columns), torch.randn(rows, columns), torch.randn(2, columns)
    kernel = plain_kernels.add_layer_norm(rows, columns, "float32")
    return (
        f"add + layer norm {rows}×{columns}",
        lambda: kernel(x, residual, gain, bias),
        lambda: functional.layer_norm(x + residual, (columns,), gain, bias),
    )


def softmax(rows: int, columns: int) -> Case:
    x, kernel = torch.randn(rows, columns), plain_kernels.softmax(rows, columns, "float32")
    return f"softmax {rows}×{columns}", lambda: kernel(x), lambda: torch.softmax(x, 1)


def attention(heads: int, length: int, dim: int, causal: bool) -> Case:
    q, k, v = torch.randn(3, 1, heads, length, dim)
    kernel = plain_kernels.attention(1, heads, length, dim, causal, "float32")
    return (
        f"{'causal ' * causal}attention {heads}×{length}×{dim}",
        lambda: kernel(q, k, v),
        lambda: functional.scaled_dot_product_attention(q, k, v, is_causal=causal),
    )


def cases() -> Iterator[Case]:
    yield gemm(1024)
    for size in (1024, 4096):
        yield one_row(size, b_is_nk=False)
        yield one_row(size, b_is_nk=True)
    for shape in ((1024, 1024), (4096, 4096)):
        yield add_layer_norm(*shape)
        yield softmax(*shape)
    yield attention(8, 1024, 64, causal=False)
    yield attention(8, 1024, 128, causal=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, for a machine that is busy")
    options = parser.parse_args()
    os.environ["TILELANG_FORCE_TARGET"] = "cpu"
    torch.set_num_threads(options.threads)
    clock = time.process_time if options.cpu_time else time.perf_counter

    def milliseconds(runner: Runner) -> float:
        runner()
        calls, started = 0, clock()
        while (elapsed := clock() - started) < 0.01:
            runner()
            calls += 1
        return elapsed / calls * 1e3

    print(f"float32, {options.threads} threads, torch {torch.__version__}")
    print(f"{'':34}{'ours ms':>9}{'torch ms':>10}{'speed':>7}")
    for name, ours, theirs in cases():
        require_close(name, torch.as_tensor(ours()), torch.as_tensor(theirs()), tolerance=1e-4)
        times = paired_rounds(ours, theirs, options.rounds, milliseconds)
        print(f"{name:34}{times.ours:9.3f}{times.theirs:10.3f}{1 / times.ratio:7.2f}", flush=True)


if __name__ == "__main__":
    main()
