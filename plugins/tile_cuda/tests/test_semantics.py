"""CUDA's instructions under the simulator, on hand-built kernels."""

import numpy as np
import pytest

from tile_cuda.semantics import SEMANTICS
from tilelang_core import ir
from tilelang_core.errors import SimulationError
from tilelang_core.passes.result import Guards, Lowered
from tilelang_core.plugin import chip as model
from tilelang_core.simulate import machine, mutation

CHIP = model.Chip(
    name="hopper",
    lanes=model.Lanes(width=32, barriers=16),
    memories=(model.Memory(name="shared", capacity=227 * 1024, banks=model.Banks()),),
    engines=(
        model.Engine(name="threads"),
        model.Engine(name="wgmma", completion="counted"),
        model.Engine(name="tma_load", completion="signalled"),
        model.Engine(name="tma_store", completion="counted", drain=True),
    ),
    sync_rules=(
        model.SyncRule(first="threads", then="tma_store", fence="async_proxy"),
        model.SyncRule(first="threads", then="wgmma", fence="async_proxy"),
        model.SyncRule(first="wgmma", then="wgmma", in_order=True),
    ),
    signals=model.Signals(memory="shared", counts_bytes=True),
)
TX, WARP, STEP = (ir.Var(name) for name in ("tx", "warp", "step"))
LANE = TX % 32


def buffer(name, size, dtype=ir.FLOAT16, memory=ir.GLOBAL):
    return ir.Buffer(name, ir.as_exprs(size if isinstance(size, tuple) else (size,)), dtype, memory)


def at(of, index=0, count=None):
    return ir.Address(of, (ir.as_expr(index),), count=count)


def call(name, *args, result=None, engine=""):
    return ir.Call(ir.Operation(name), ir.as_exprs(args), result, engine=engine)


def lowered(body, threads, addresses=None, descriptors=()):
    addresses = {shared: ir.Const(address) for shared, address in (addresses or {}).items()}
    blocks, use = tuple(map(ir.Var, "xyz")), {"shared": ir.Const(227 * 1024)}
    shape = (threads, 1, 1)
    kernel = ir.Kernel(
        "k", descriptors, (ir.ONE,) * 3, blocks, ir.Var("grid"), shape, TX, WARP, tuple(body), addresses, use
    )
    return Lowered((kernel,), (), Guards(), ())


def small_integers(shape, dtype=ir.FLOAT16):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32).astype(dtype.numpy)


# Where element i of a lane is, as the PTX manual gives it from the lane's group g and its place t in the group.
FRAGMENTS = {
    "m16n8k16_f32_f16_f16": (
        (ir.FLOAT32, ir.FLOAT16),
        lambda g, t, i: (g + (0 if i < 2 or 4 <= i < 6 else 8), t * 2 + (i & 1) + (8 if i >= 4 else 0)),
        lambda g, t, i: (t * 2 + (i & 1) + (8 if i >= 2 else 0), g),
    ),
    "m16n8k8_f32_tf32_tf32": (
        (ir.FLOAT32, ir.FLOAT32),
        lambda g, t, i: (g + (8 if i in (1, 3) else 0), t + (4 if i >= 2 else 0)),
        lambda g, t, i: (t + 4 * i, g),
    ),
    "m16n8k32_f32_e4m3_e4m3": (
        (ir.FLOAT32, ir.FLOAT8_E4M3),
        lambda g, t, i: (g + (0 if i < 4 or 8 <= i < 12 else 8), t * 4 + (i & 3) + (16 if i >= 8 else 0)),
        lambda g, t, i: (t * 4 + (i & 3) + (16 if i >= 4 else 0), g),
    ),
    "m8n8k16_s32_s8_s8": ((ir.INT32, ir.INT8), lambda g, t, i: (g, t * 4 + i), lambda g, t, i: (t * 4 + i, g)),
    "m8n8k4_f64_f64_f64": ((ir.FLOAT64, ir.FLOAT64), lambda g, t, i: (g, t), lambda g, t, i: (t, g)),
}


def accumulator_element(g, t, i):
    return g + (8 if i >= 2 else 0), t * 2 + (i & 1)


@pytest.mark.parametrize("name", FRAGMENTS)
def test_mma(name):
    (c_type, input_type), a_element, b_element = FRAGMENTS[name]
    m, k = map(int, name.split("_")[0][1:].split("n8k"))
    a, b, c = small_integers((m, k), input_type), small_integers((k, 8), input_type), np.ones((m, 8), c_type.numpy)
    body, arguments, registers = [], {}, []
    for label, values, element in (("c", c, accumulator_element), ("a", a, a_element), ("b", b, b_element)):
        slots, dtype = values.size // 32, c_type if label == "c" else input_type
        tensor, held = buffer(label, values.size, dtype), buffer(label, slots, dtype, ir.LOCAL)
        arguments[tensor] = values
        places = [element(TX // 4, TX % 4, i) for i in range(slots)]
        places = [(ir.Const(i), row * values.shape[1] + column) for i, (row, column) in enumerate(places)]
        body += [ir.Store(held, (slot,), tensor[place]) for slot, place in places]
        if label == "c":
            stores = [ir.Store(tensor, (place,), held[slot]) for slot, place in places]
        registers.append(at(held))
    machine.run(lowered([*body, call(f"mma_{name}", *registers), *stores], 32), CHIP, SEMANTICS, arguments)
    assert (c == a.astype(float) @ b.astype(float) + 1).all()


@pytest.mark.parametrize("name", ["m16n8k32_f32_f16_f16", "m16n8k16_f16_bf16_bf16", "m16n8k32_s32_s8_e4m3"])
def test_an_mma_that_does_not_exist(name):
    registers = at(buffer("r", 64, memory=ir.LOCAL))
    with pytest.raises(SimulationError, match="PTX has no such"):
        machine.run(lowered([call(f"mma_{name}", *[registers] * 3)], 32), CHIP, SEMANTICS, {})


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_gives_each_lane_two_neighbours_of_each_matrix(transposed):
    X, Y = buffer("X", 256), buffer("Y", 256)
    tile, held = buffer("tile", 256, memory=ir.SHARED), buffer("held", 8, memory=ir.LOCAL)
    load = call("ldmatrix_x4" + "_trans" * transposed, at(held), at(tile, (31 - TX) * 8))
    body = ir.Move(at(tile, TX * 8, 8), at(X, TX * 8, 8)), load, ir.Move(at(Y, TX * 8, 8), at(held, 0, 8))
    x, y = np.arange(256, dtype=np.float16), np.zeros((32, 4, 2), np.float16)
    findings = machine.run(lowered(body, 32, {tile: 0}), CHIP, SEMANTICS, {X: x, Y: y})
    matrices = x.reshape(32, 8)[::-1].reshape(4, 8, 8)
    matrices = matrices.swapaxes(1, 2) if transposed else matrices
    assert (y == matrices.reshape(4, 32, 2).swapaxes(0, 1)).all() and not findings.bank_conflicts


def hopper_gemm(m=100, k=200, box_width=64, b_stride=1024):
    """One 128×128 tile in steps of 64, with descriptor offsets and a protocol that are known to work on an H100."""
    A, B, C = buffer("A", (m, k)), buffer("B", (k, 128)), buffer("C", (m, 128))
    boxes = {A: [128, box_width], B: [64, 64], C: [64, 64]}
    maps = {t: ir.Descriptor(ir.Var(t.name, ir.HANDLE), t, {"box": box, "swizzle": 128}) for t, box in boxes.items()}
    a, b, staged = (buffer(name, 2 * 8192, memory=ir.SHARED) for name in ("a", "b", "staged"))
    states = [buffer(name, 2, ir.UINT64, ir.SHARED) for name in ("full", "free")]
    acc, packed = buffer("acc", 64, ir.FLOAT32, ir.LOCAL), buffer("packed", 8, memory=ir.LOCAL)
    ring, steps = ir.Ring("ring", 2), ir.Const(-(-k // 64))
    full = ir.Channel("full", ring, "tma_load", "threads", 1, state=states[0])
    free = ir.Channel("free", ring, "threads", "tma_load", 8, primed=True, state=states[1])
    slot, phase, half = STEP % 2, STEP // 2 % 2, WARP // 4

    def load(dst, tensor, *corner):
        return call("tma_load_2d", dst, maps[tensor].var, at(full.state, slot), *corner, engine="tma_load")

    produce = (
        ir.Await(free, slot, phase ^ 1),
        load(at(a, slot * 8192), A, STEP * 64, 0),
        *(load(at(b, slot * 8192 + box * 4096), B, box * 64, STEP * 64) for box in range(2)),
        ir.Signal(full, bytes=32768, slot=slot),
    )
    consume = [ir.Await(full, slot, phase), call("wgmma_fence")]
    for depth in range(4):
        left, right = ir.Var("left", ir.UINT64), ir.Var("right", ir.UINT64)
        consume += [
            call("matrix_descriptor", at(a, slot * 8192 + half * 4096 + depth * 16), 16, 1024, 128, result=left),
            call("matrix_descriptor", at(b, slot * 8192 + depth * 1024), 8192, b_stride, 128, result=right),
            call("wgmma_m64n128k16_f32_f16_f16_kn", at(acc), left, right, STEP + depth > 0, engine="wgmma"),
        ]
    consume += [ir.Commit("wgmma"), ir.Wait("wgmma", 1), ir.Signal(free, when=STEP > 0, slot=(STEP + 1) % 2)]
    finish, row = [ir.Wait("wgmma", 0)], WARP % 4 * 16 + LANE % 16
    for box, j in np.ndindex(2, 4):
        finish += [ir.Store(packed, (ir.Const(i),), ir.cast(acc[box * 32 + j * 8 + i], ir.FLOAT16)) for i in range(8)]
        place = half * 8192 + box * 4096 + row * 64 + ((j * 2 + LANE // 16) ^ row % 8) * 8
        finish.append(call("stmatrix_x4", at(staged, place), at(packed)))
    stores = [
        call("tma_store_2d", at(staged, half * 8192 + box * 4096), maps[C].var, box * 64, half * 64, engine="tma_store")
        for box in range(2)
    ]
    finish += [ir.Fence("async_proxy"), ir.Barrier(ir.ONE, ir.Const(256))]
    finish.append(ir.If(ir.equal(TX % 128, 0), (*stores, ir.Commit("tma_store"), ir.Wait("tma_store", 0))))
    producer = ir.If(ir.equal(TX, 256), (ir.For(STEP, steps, produce),))
    roles = ir.If(WARP < 8, (ir.For(STEP, steps, tuple(consume)), *finish), (producer,))
    body = ir.If(ir.equal(TX, 0), (ir.Open((full, free)),)), ir.Barrier(), roles
    addresses = {a: 0, b: 32768, staged: 65536, states[0]: 98304, states[1]: 98320}
    arguments = {A: small_integers((m, k)), B: small_integers((k, 128)), C: np.zeros((m, 128), np.float16)}
    return lowered(body, 384, addresses, tuple(maps.values())), CHIP, SEMANTICS, arguments


def is_right(simulation):
    findings = machine.run(*simulation)
    a, b, c = (values.astype(float) for values in simulation[-1].values())
    return (c == a @ b).all() and not findings.bank_conflicts


def test_a_ragged_product_through_tma_and_wgmma():
    assert is_right(hopper_gemm())


def test_wgmma_reads_through_its_descriptor():
    assert not is_right(hopper_gemm(b_stride=0))


def test_each_of_its_synchronisations_is_needed():
    mutants = list(mutation.mutate(*hopper_gemm(), operations=["wgmma_fence"]))
    assert len(mutants) == 14 and [mutant.deleted for mutant in mutants if not mutant.error] == []


@pytest.mark.parametrize(("options", "rule"), [({"k": 100}, "strides that"), ({"box_width": 128}, "as wide as")])
def test_the_limits_of_tensor_maps(options, rule):
    with pytest.raises(SimulationError, match=f"descriptor of A.*{rule}"):
        machine.run(*hopper_gemm(**options))
