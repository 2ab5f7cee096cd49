"""What Metal cannot do is refused, with the user's line."""

import runpy

import pytest

import tilelang
import tilelang.language as T
from tilelang_core.errors import ResourceError, UnsupportedError


def refusal(program, kind=UnsupportedError):
    with pytest.raises(kind) as caught:
        tilelang.compile(program, target="metal")
    assert caught.value.span
    return caught.value.cause


@pytest.mark.parametrize("dtype", ["float64", "float8_e4m3fn"])
def test_types(dtype):
    @T.prim_func
    def main(X: T.Tensor((32,), dtype)):
        with T.Kernel(1, threads=32):
            X[T.get_thread_binding()] = 1

    assert dtype in refusal(main)


@pytest.mark.parametrize(
    "misdeed, cause",
    [
        (lambda X: T.atomic_max(X[0], 1), "32 bits"),
        (lambda X: T.sync_threads(1, 64), "part of a block"),
        (lambda X: T.atomic_add(T.make_tensor(X[0], (1,), "int32")[0], 1), "comes from an address"),
    ],
)
def test_statements(misdeed, cause):
    @T.prim_func
    def main(X: T.Tensor((1,), "int64")):
        with T.Kernel(1, threads=128):
            if T.get_thread_binding() < 64:
                misdeed(X)

    assert cause in refusal(main)


def test_buffer_slots(tmp_path):
    def program(tensors, scalars):
        parameters = [f"X{i}: T.Tensor((1,), 'int32')" for i in range(tensors)]
        parameters += [f"n{i}: T.int32" for i in range(scalars)]
        total = " + ".join([*(f"X{i}[0]" for i in range(tensors)), *(f"n{i}" for i in range(scalars))])
        path = tmp_path / f"sum_{tensors}_{scalars}.py"
        heading = f"import tilelang.language as T\n@T.prim_func\ndef main({', '.join(parameters)}):\n"
        path.write_text(f"{heading}    with T.Kernel(1, threads=1):\n        X0[0] = {total}\n")
        return runpy.run_path(str(path))["main"]

    assert "tl_scalars [[buffer(30)]]" in tilelang.compile(program(30, 9), target="metal").get_kernel_source()
    assert "X30 [[buffer(30)]]" in tilelang.compile(program(31, 0), target="metal").get_kernel_source()
    assert "needs 32" in refusal(program(31, 1), ResourceError)
