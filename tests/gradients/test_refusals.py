"""What has no certain derivative runs forward, and raises at `backward` with its line."""

import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang_core.errors import UnsupportedError

Vector = T.Tensor((32,), "float32")


def by_thread(X: Vector, Y: Vector):
    with T.Kernel(1, threads=32):
        thread = T.get_thread_binding()
        Y[thread] = X[thread]  # refused: thread's index


def shuffle(X: Vector, Y: Vector):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(32):
            Y[i] = T.shfl_xor(X[i], 1)  # refused: thread-level


def bits(X: Vector, Y: Vector):
    with T.Kernel(1):
        for i in T.Parallel(32):
            Y[i] = T.reinterpret("float32", T.reinterpret("int32", X[i]) & -2)  # refused: reinterpret


def bits_between_launches(X: Vector, Y: Vector):
    Bits = T.alloc_global((32,), "int32")
    with T.Kernel(1):
        for i in T.Parallel(32):
            Bits[i] = T.reinterpret("int32", X[i])
    with T.Kernel(1):
        for i in T.Parallel(32):
            Y[i] = T.reinterpret("float32", Bits[i])  # refused: as bits


def view_of_bits(X: Vector, Y: Vector):
    with T.Kernel(1):
        T.copy(T.view(X, (32,), "int32"), T.view(Y, (32,), "int32"))  # refused: another type


def unbounded(X: Vector, Y: Vector):
    with T.Kernel(1):
        left = T.alloc_var("int32", 2)
        while left > 0:  # refused: no known length
            left -= 1
            T.copy(X, Y)


def atomic_maximum(X: Vector, Y: Vector):
    with T.Kernel(2):
        for i in T.Parallel(32):
            T.atomic_max(Y[i], X[i])  # refused: atomic max


def ticket(X: Vector, Y: Vector):
    with T.Kernel(1):
        count = T.alloc_shared((1,), "int32")
        T.clear(count)
        for i in T.Parallel(32):
            Y[T.atomic_add(count[0], 1, return_prev=True)] = X[i]  # refused: order


def shares_of_a_sum(X: Vector, Y: Vector):
    with T.Kernel(1, threads=8):
        share = T.alloc_var("float32")
        for i in T.Parallel(32):  # refused: one thread's share
            share += X[i]
        T.atomic_add(Y[0], share)


def reading_back(X: Vector, Y: Vector):
    with T.Kernel(1):
        for k in T.serial(1, T.int32(X[0]) + 5):
            Y[k] = Y[k - 1] * X[k]  # refused: read back


def one_threads_variable(X: Vector, Y: Vector):
    with T.Kernel(1, threads=32):
        own = T.alloc_var("float32")
        if T.get_thread_binding() == 0:  # refused: thread's index
            own = X[0]
        T.atomic_add(Y[0], own)


PROGRAMS = [by_thread, shuffle, bits, bits_between_launches, view_of_bits, unbounded, atomic_maximum, ticket]


@pytest.mark.parametrize("function", [*PROGRAMS, shares_of_a_sum, reading_back, one_threads_variable])
def test_backward_names_the_line(function):
    x, y = torch.ones(32, requires_grad=True), torch.zeros(32)
    tilelang.compile(T.prim_func(function), target="reference")(x, y)
    with pytest.raises(UnsupportedError, match=f"a gradient has reached {function.__name__}") as caught:
        y.sum().backward()
    assert caught.value.span.text.split("# refused: ")[1] in caught.value.cause


def test_only_the_way_to_the_loss_needs_a_derivative():
    @T.prim_func
    def main(X: Vector, Scale: Vector, Y: Vector, Largest: T.Tensor((1,), "float32")):
        Scales = T.alloc_global((32,), "float32")
        with T.Kernel(1, threads=32):
            Scales[T.get_thread_binding()] = T.shfl_xor(Scale[T.get_thread_binding()], 1)
        with T.Kernel(1):
            for i in T.Parallel(32):
                Y[i] = X[i] * Scales[i]
                T.atomic_max(Largest[0], X[i])

    x, y, largest = torch.ones(32, requires_grad=True), torch.zeros(32), torch.zeros(1)
    tilelang.compile(main, target="reference")(x, torch.arange(32.0), y, largest)
    (y.sum() + 0 * largest.sum()).backward()
    assert x.grad.tolist() == [i ^ 1 for i in range(32)]
