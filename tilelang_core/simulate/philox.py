"""Each thread's stream of random numbers: Philox4x32-10, keyed and positioned as cuRAND does it."""

from __future__ import annotations

import numpy as np

from tilelang_core import ir
from tilelang_core.simulate.numerics import Value

_LOW, _HALF = np.uint64(0xFFFFFFFF), np.uint64(32)


def philox(counter: Value, sequence: Value, key: Value) -> Value:
    """The four 32-bit words for 64-bit counters, sequence numbers and keys."""
    a, b, c, d = counter & _LOW, counter >> _HALF, sequence & _LOW, sequence >> _HALF
    low, high = key & _LOW, key >> _HALF
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (second >> _HALF) ^ b ^ low, second & _LOW, (first >> _HALF) ^ d ^ high, first & _LOW
        low, high = (low + np.uint64(0x9E3779B9)) & _LOW, (high + np.uint64(0xBB67AE85)) & _LOW
    return np.stack([a, b, c, d]).astype(np.uint32)


class Streams:
    def __init__(self, threads: int) -> None:
        self._state = np.zeros((3, threads), np.uint64)

    def seed(self, threads: Value, seed: Value, sequence: Value, offset: Value) -> None:
        for row, value in enumerate((seed, sequence, offset)):
            self._state[row, threads] = value

    def bits(self, threads: Value) -> Value:
        seed, sequence, drawn = self._state[:, threads]
        self._state[2, threads] += np.uint64(1)
        return philox(drawn >> np.uint64(2), sequence, seed)[drawn & np.uint64(3), np.arange(len(threads))]

    def uniform(self, threads: Value, dtype: ir.DType) -> Value:
        if dtype != ir.FLOAT64:
            return self.bits(threads).astype(np.float32) * np.float32(2.0**-32) + np.float32(2.0**-33)
        low, high = (self.bits(threads).astype(np.uint64) for _ in range(2))
        return (low ^ (high << np.uint64(21))).astype(np.float64) * 2.0**-53 + 2.0**-54

    def normal(self, threads: Value, dtype: ir.DType) -> Value:
        radius, angle = (self.uniform(threads, dtype).astype(np.float64) for _ in range(2))
        return (np.sqrt(-2 * np.log(radius)) * np.sin(2 * np.pi * angle)).astype(str(dtype))
