"""Random float64 programs in the shape of real kernels: a grid of tiles, and a loop that steps through tensors.

They have no torch twin. Their gradients, as they are before any arranging, are what `programs.py` checks.
"""

import linecache
import random

import torch

import tilelang.language as T


class Writer:
    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        self.bm, self.bn, self.d = dice.choice([1, 2, 4, 8]), dice.choice([2, 4, 8]), dice.choice([2, 3, 4, 16])
        self.m, self.n = (tile * dice.choice([2, 3, 4]) - dice.choice([0, 0, 1]) for tile in (self.bm, self.bn))
        self.heads = dice.choice([1, 2, 4])
        self.range = self.steps()

    def rarely(self, usual, *others):
        return self.dice.choice([usual] * 3 * len(others) + list(others))

    def steps(self):
        bm, bn, every = self.bm, self.bn, f"T.ceildiv(n, {self.bn})"
        stop = self.dice.choice([every, every, f"T.ceildiv(T.min(n, (b + 1) * {bm}), {bn})", f"(b * {bm}) // {bn} + 1"])
        start = self.dice.choice(["0", "0", f"T.max(b * {bm} - 3, 0) // {bn}", "b // 2", "1"])
        return self.rarely(f"{start}, {stop}", "3 - b", "b % 2 + 1", f"{every} - 1", "h + 1", "b - 1, b + 1")

    def change(self):
        row, column = f"(b * {self.bm} + i)", f"(step * {self.bn} + j)"
        usual = self.dice.choice(
            [
                "T.sin(s[i, j])",
                f"T.if_then_else({column} <= {row}, s[i, j], 0)",
                f"T.if_then_else({row} - {column} < 3, T.tanh(s[i, j]), 0.5)",
                f"s[i, j] * W[{column}]",
                f"s[i, j] + T.cos(W[{row}])",
                "s[i, j] * scale",
                f"s[i, j] * X[h, {row}, {column}]",
            ]
        )
        odd = ("s[i, j] * W[j]", "s[i, j] * W[i]", "s[i, j] * W[step]", "s[i, j] + W[b]", "s[i, j] * (j + step + 1)")
        return ["for i, j in T.Parallel(bm, bn):", f"    s[i, j] = {self.rarely(usual, *odd)}"]

    def mixing(self):
        return self.dice.choice(
            [
                ["T.reduce_sum(s, total, dim=1, clear=False)"],
                ["T.reduce_sum(s, total, dim=1, clear=False)"],
                ["T.reduce_sum(s, total, dim=1)"],
                ["T.reduce_max(s, own, dim=1)", "for i, j in T.Parallel(bm, bn):", "    s[i, j] -= own[i]"],
                ["T.reduce_sum(s, own, dim=1)", "for i in T.Parallel(bm):", "    total[i] += T.sin(own[i])"],
                ["for i in T.Parallel(bm):", "    total[i] += scale"],
                ["T.cumsum(s, s, dim=1)"],
                ["for _ in T.serial(3):", "    for i, j in T.Parallel(bm, bn):", "        s[i, j] = T.sin(s[i, j])"],
                ["for i, j in T.Parallel(bm, d):", "    out[i, j] *= 0.5"],
            ]
        )

    def iteration(self):
        dice, head = self.dice, self.dice.choice(["h", "h // 2", "0", "h % 2"])
        start = self.rarely("step * bn", "step * bn + 1", "step * (bn // 2)", "(step + b) * bn")
        lines = dice.choice(
            [
                [f"T.copy(K[{head}, {start}, 0], k)", "T.gemm(q, k, s, transpose_B=True, clear_accum=True)"],
                ["T.copy(X[h, b * bm, step * bn], s)"],
                [
                    "T.copy(X[h, b * bm, step * bn], s)",
                    f"T.copy(K[{head}, {start}, 0], k)",
                    "T.gemm(q, k, s, False, True)",
                ],
            ]
        )
        for _ in range(dice.choice([0, 0, 1, 2, 3])):
            lines += self.change() if dice.random() < 0.75 else self.mixing()
        lines += [f"T.copy({dice.choice('VVK')}[{self.rarely(head, 'h')}, step * bn, 0], v)"]
        lines += [self.rarely("T.gemm(s, v, out)", "T.gemm(s, v, out, clear_accum=True)")]
        if dice.random() < 0.3:
            tests = [
                "(step + b) % 3 != 1",
                "step * bn < (b + 1) * bm",
                "(step + 1) * bn >= b * bm - 1",
                "h <= step",
                "b < 2",
            ]
            lines = [f"if T.And({', '.join(dice.choices(tests, k=2))}):", *(f"    {line}" for line in lines)]
        return [
            f"for step in T.Pipelined({self.rarely(self.range, self.steps())}, num_stages=2):",
            *(f"    {line}" for line in lines),
        ]

    def source_text(self):
        dice = self.dice
        body = ["T.copy(Q[h, b * bm, 0], q)", *self.rarely(["T.clear(out)"], ["T.copy(q, out)"])]
        for _ in range(dice.choice([0, 1, 1, 1, 1, 2, 2])):
            body += self.iteration()
        result = dice.choice(["out[i, j]", "T.sin(out[i, j] + W[j])", "out[i, j] * T.cos(total[i]) + q[i, j] * W[j]"])
        rows = dice.choice([str(self.m), "T.dynamic('m')"])
        columns = dice.choice([str(self.n), "T.dynamic('n')"])
        lines = [
            f"bm, bn, d, m, n = {self.bm}, {self.bn}, {self.d}, {rows}, {columns}",
            f"Rows, Keys = (T.Tensor(({self.heads}, size, d), 'float64') for size in (m, n))",
            f"Scores, Vector = T.Tensor(({self.heads}, m, n), 'float64'), T.Tensor((32,), 'float64')",
            "@T.prim_func",
            "def main(Q: Rows, K: Keys, V: Keys, X: Scores, W: Vector, scale: T.float64, Out: Rows):",
            f"    with T.Kernel(T.ceildiv(m, bm), {self.heads}, threads={dice.choice([32, 128])}) as (b, h):",
            f"        b = {self.rarely('b', 'T.ceildiv(m, bm) - 1 - b')}",
            "        q, k, v = (T.alloc_shared((size, d), 'float64') for size in (bm, bn, bn))",
            "        s, out = (T.alloc_fragment((bm, size), 'float64') for size in (bn, d))",
            "        total, own = (T.alloc_fragment((bm,), 'float64') for _ in range(2))",
            *(f"        {line}" for line in body),
            "        for i, j in T.Parallel(bm, d):",
            f"            Out[h, b * bm + i, j] = {result} + q[i, j]",
        ]
        return "\n".join(lines) + "\n"


def tiled_program(seed, dtype="float64"):
    """Its source, the program, whose last parameter is its result, and its inputs."""
    writer = Writer(seed)
    source, file = writer.source_text().replace("float64", dtype), f"<tiled program {seed}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    names = {"__name__": "program", "T": T}
    exec(compile(source, file, "exec"), names)
    heads, m, n, d = writer.heads, writer.m, writer.n, writer.d
    shapes = [(heads, m, d), (heads, n, d), (heads, n, d), (heads, m, n), (32,), ()]
    generator = torch.Generator().manual_seed(seed)
    return (
        source,
        names["main"],
        [torch.randn(shape, generator=generator, dtype=getattr(torch, dtype)) for shape in shapes],
    )
