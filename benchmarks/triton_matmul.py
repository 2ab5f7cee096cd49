"""The Triton rival: a persistent matrix product that loads and stores through tensor descriptors."""

# Triton's language is not typed Python.
# mypy: ignore-errors

from __future__ import annotations

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

PANEL = 16


@triton.jit(do_not_specialize=["down", "across", "steps"])
def _matmul(
    A,
    B,
    C,
    down,
    across,
    steps,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PANEL: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    for tile in tl.range(tl.program_id(0), down * across, BLOCKS, flatten=True):
        top = tile // (PANEL * across) * PANEL
        height = tl.minimum(down - top, PANEL)
        within = tile % (PANEL * across)
        row, column = (top + within % height) * BM, within // height * BN
        total = tl.zeros((BM, BN), tl.float32)
        for step in range(steps):
            total = tl.dot(A.load([row, step * BK]), B.load([step * BK, column]), total)
        # Storing in halves leaves shared memory for a fourth stage.
        left, right = total.to(tl.float16).reshape(BM, 2, BN // 2).permute(0, 2, 1).split()
        C.store([row, column], left)
        C.store([row, column + BN // 2], right)


def runner(a: torch.Tensor, b: torch.Tensor, tile: tuple[int, ...]) -> Callable[[], torch.Tensor]:
    bm, bn, bk, stages, warps = tile
    c = a.new_full((a.shape[0], b.shape[1]), float("nan"))
    cores = torch.cuda.get_device_properties(a.device).multi_processor_count
    boxes = ((a, [bm, bk]), (b, [bk, bn]), (c, [bm, bn // 2]))
    descriptors = [TensorDescriptor.from_tensor(tensor, box) for tensor, box in boxes]
    down, across, steps = triton.cdiv(c.shape[0], bm), triton.cdiv(c.shape[1], bn), triton.cdiv(a.shape[1], bk)
    launch = _matmul[(min(down * across, cores),)]

    def run() -> torch.Tensor:
        launch(*descriptors, down, across, steps, bm, bn, bk, PANEL, cores, num_stages=stages, num_warps=warps)
        return c

    return run
