"""What a kernel costs the host: to launch, to compile, and to read back from the disk cache."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

import torch

import tilelang
import tilelang.language as T
from benchmarks import timing
from benchmarks.work import randn
from examples import train_transformer
from examples.plain_kernels import add_into, gemm


@dataclass(frozen=True)
class Cost:
    what: str
    value: float
    unit: str
    note: str = ""


@tilelang.jit
def eager_add(A, B, C, block=1024):
    n = T.const("n")
    A: T.Tensor((n,), "float32")
    B: T.Tensor((n,), "float32")
    C: T.Tensor((n,), "float32")
    with T.Kernel(T.ceildiv(n, block), threads=256) as tile:
        for i in T.Parallel(block):
            C[tile * block + i] = A[tile * block + i] + B[tile * block + i]


def launch(device: str) -> list[Cost]:
    a, b, c = torch.randn(3, 1024, device=device).unbind()
    x, y = randn(device, (128, 64), (64, 128))
    add, product = add_into(1024), gemm(128, 128, 64, bm=64, bn=128, threads=128)
    add(a, b, c)
    timing.require_close("add_into", c, a + b)
    eager_add(a, b, c.zero_())
    timing.require_close("eager_add", c, a + b)
    timing.require_close("gemm", product(x, y), x.float() @ y.float())
    runners: dict[str, timing.Runner] = {
        "torch.add": lambda: torch.add(a, b, out=c),
        "add_into": lambda: add(a, b, c),
        "eager_add": lambda: eager_add(a, b, c),
        "torch.mm": lambda: torch.mm(x, y),
        "gemm": lambda: product(x, y),
    }

    def cost(what: str, ours: str, theirs: str) -> Cost:
        us = timing.host_us(runners[ours], runners[theirs], device, *((1, 1) if device == "cpu" else ()))
        return Cost(what, us.ratio, f"× {theirs}", f"{us.ours:.1f} µs against {us.theirs:.1f}")

    return [
        cost("launch with three tensors", "add_into", "torch.add"),
        cost("the same as an eager `jit` call", "eager_add", "add_into"),
        cost("launch of a GEMM that allocates its result", "gemm", "torch.mm"),
    ]


def compilation(device: str) -> list[Cost]:
    """Each figure comes from a process of its own."""

    def run(folder: str, *arguments: str) -> Any:
        environment = {**os.environ, "TILELANG_CACHE_DIR": folder}
        environment.pop("TILELANG_DISABLE_CACHE", None)
        command = [sys.executable, "-m", "benchmarks.compile_time", *arguments]
        return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        attention, product, hit = (
            run(first, "attention", "--after-imports"),
            run(second, "--after-imports"),
            run(second),
        )
    if not hit["from_cache"]:
        raise AssertionError("a new process compiled the GEMM again")
    return [
        Cost("cold compile of attention, imports aside", attention["wall"], "s", f"{attention['cpu']:.2f} s of CPU"),
        Cost("cold compile of the GEMM, imports aside", product["wall"], "s", f"{product['cpu']:.2f} s of CPU"),
        Cost("disk hit, first kernel of a process", hit["wall"] * 1e3, "ms", "imports TVM" * hit["tvm"]),
    ]


def transformer(device: str, steps: int = 200) -> list[Cost]:
    """The example's model is so small that the host sets its pace."""
    ours, eager = (
        train_transformer.train(ops, device, steps) for ops in (train_transformer.KERNELS, train_transformer.TORCH)
    )
    compiled = train_transformer.train(
        train_transformer.TORCH, device, steps, functools.partial(torch.compile, fullgraph=True)
    )
    timing.require_close("the loss", ours[0], eager[0], 1e-2)
    gap = float((ours[0] - eager[0]).abs().max())
    note = f"eager {eager[1] * 1e3:.2f}, torch.compile {compiled[1] * 1e3:.2f}"
    note += f"; the loss stays within {gap:.0e} of eager's for {steps} steps"
    return [Cost("a step of `examples/train_transformer.py`", ours[1] * 1e3, "ms", note)]


PARTS = {"launch": launch, "compile": compilation, "transformer": transformer}
