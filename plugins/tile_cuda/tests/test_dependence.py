"""Ordinary launches may start early, and then touch no memory before the launch ahead has ended."""

import pytest
import torch

import tilelang
import tilelang.language as T
from examples.plain_kernels import add_into
from tile_cuda import dependence, toolchain
from tilelang_core.plugin import Options

WAIT = f'asm volatile("{dependence.WAIT}" ::: "memory");'
on_a_card = pytest.mark.skipif(not (torch.version.cuda and torch.cuda.is_available()), reason="needs an NVIDIA GPU")


def kernel(body):
    return f'extern "C" __global__ void k(const int* __restrict__ X, int* __restrict__ Y) {{ {body} }}'


def test_a_load_ahead_of_the_wait_is_seen():
    def code(body):
        return toolchain._compile(kernel(body), ["--gpu-architecture=sm_90a"])[0]

    assert dependence.may_load_early(code(f"int x = *(volatile const int*)X; {WAIT} Y[0] = x;"))
    assert not dependence.may_load_early(code(f"{WAIT} Y[0] = X[0];"))


def test_without_restrict_no_load_counts_as_constant():
    source = kernel(f"{WAIT} Y[0] = X[0];")
    assert "ld.global.nc" in toolchain.ptx_of(source, "sm_90a", Options())
    assert b"ld.global.nc" not in toolchain.build(source, "compute_90", Options()).code


@pytest.mark.parametrize(
    ("target", "configs", "is_dependent"),
    [("sm_90a", {}, True), ("sm_90a", {"tl.disable_dependent_launch": True}, False), ("sm_80", {}, False)],
)
def test_which_launches_start_early(target, configs, is_dependent):
    compiled = tilelang.compile(add_into.get_tir(4096), target=target, pass_configs=configs)
    (launch,) = compiled._variant.plan.launches
    assert launch.entry_point.dependent == (dependence.WAIT in compiled.get_kernel_source()) == is_dependent
    assert "__restrict__" in compiled.get_kernel_source()
    assert not dependence.may_load_early(compiled._variant.binary.code)


@pytest.mark.parametrize("loads", [False, True])
def test_a_kernel_whose_foreign_code_may_load_does_not_start_early(loads):
    @T.prim_func
    def main(X: T.Tensor((32,), "int32"), Y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            i = T.get_thread_binding()
            if loads:
                Y[i] = T.call_extern("int32", "__ldg", T.address_of(X[i]))
            else:
                Y[i] = T.call_extern("int32", "__popc", X[i])

    (launch,) = tilelang.compile(main, target="sm_90a")._variant.plan.launches
    assert launch.entry_point.dependent != loads


SIZE, BLOCKS = 1024, 264


@T.prim_func
def late_writer(X: T.Tensor((SIZE,), "int32"), Seen: T.Tensor((128, 128), "int32")):
    """It lets the next launch start at once. All cores then keep X in their caches, before it is increased."""
    with T.Kernel(128, threads=128) as block:
        T.pdl_trigger()
        thread, total = T.get_thread_binding(), T.alloc_var("int32")
        for step in T.serial(T.if_then_else(block == 0, 3000, 1500)):
            total += X[(thread + step * 128 + (total & 1) * 128) % SIZE]
        Seen[block, thread] = total
        T.sync_threads()
        if block == 0:
            for i in T.Parallel(SIZE):
                X[i] += 1


@T.prim_func
def reader(X: T.Tensor((SIZE,), "int32"), Y: T.Tensor((BLOCKS, SIZE), "int32")):
    with T.Kernel(BLOCKS, threads=128) as block:
        for i in T.Parallel(SIZE):
            Y[block, i] = X[i]


@T.prim_func
def idle(Y: T.Tensor((1,), "int32"), count: T.int32):
    """Ordered by hand, it ends without waiting if it has nothing to do."""
    with T.Kernel(1, threads=32):
        ready = T.alloc_barrier(32)
        T.barrier_arrive(ready)
        T.barrier_wait(ready, 0)
        if count > 0:
            T.pdl_sync()
            Y[0] = count


@on_a_card
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("between", ["nothing", "idle", "copy", "upload", "clearing", "event", "fork"])
def test_a_launch_sees_all_work_before_it(between, captured):
    from cuda.bindings import driver

    write, read, rest = tilelang.compile(late_writer, 1), tilelang.compile(reader, 1), tilelang.compile(idle, 0)
    x, far = torch.zeros(SIZE, dtype=torch.int32, device="cuda"), torch.ones(1 << 24, dtype=torch.int32, device="cuda")
    host, side = torch.ones(1 << 20, dtype=torch.int32).pin_memory(), torch.cuda.Stream()

    def step():
        """What the reader saw, and what it should have seen."""
        here, source = torch.cuda.current_stream(), x
        if between in ("event", "fork"):
            side.wait_stream(here)
            with torch.cuda.stream(side):
                write(x)
                write(x)
            if between == "fork":
                write(far[:SIZE])
            here.wait_stream(side)
        else:
            write(x)
        if between == "idle":
            rest(0)
        elif between in ("copy", "upload"):
            given = far if between == "copy" else host.add_(1)
            source = torch.empty_like(given, device="cuda").copy_(given, non_blocking=True)[-SIZE:]
        elif between == "clearing":
            driver.cuMemsetD32Async(far.data_ptr(), 0, far.numel(), here.cuda_stream)
            source = far[-SIZE:]
        return read(source), source

    results, graph = step(), torch.cuda.CUDAGraph()
    if captured:
        with torch.cuda.graph(graph):
            results = step()
    for _ in range(50):
        far.add_(1)
        seen, source = graph.replay() or results if captured else step()
        assert (seen == source).all()


@on_a_card
def test_a_chain_sees_each_result():
    add = add_into(1 << 20)
    x, y, one = torch.zeros(1 << 20, device="cuda"), torch.zeros(1 << 20, device="cuda"), torch.ones(1 << 20).cuda()

    def chain():
        for _ in range(200):
            add(x, one, y)
            add(y, one, x)
            x.copy_(x.flip(0))

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain()
    graph.replay()
    assert x.unique().tolist() == [800]
