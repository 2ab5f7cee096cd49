"""The simulator's checks, on hand-built kernels for an imaginary chip with 16 lanes."""

import itertools
import random

import numpy as np
import pytest

from tilelang_core import ir
from tilelang_core.errors import SimulationError, Span, UnsupportedError
from tilelang_core.ir import operations
from tilelang_core.layout import Layout
from tilelang_core.passes.result import Guards, Lowered
from tilelang_core.plugin import chip as model
from tilelang_core.simulate import machine, mutation
from tilelang_core.simulate.semantics import Semantics

FETCH, PEEK, SLOW_ADD, STREAM = (ir.Operation(name) for name in ("fetch", "peek", "slow_add", "stream"))
BY_ROWS = Layout.registers((4, 8), [(4, 1, 2), (4, 0, 1)], [(2, 1, 1)])
BY_COLUMNS = Layout.registers((8, 8), [(8, 1, 1), (2, 0, 4)], [(4, 0, 1)])
CHIP = model.Chip(
    name="toy",
    lanes=model.Lanes(width=16, barriers=4),
    memories=(model.Memory(name="shared", capacity=4096, banks=model.Banks(count=16)),),
    engines=(
        model.Engine(name="threads"),
        model.Engine(name="fetcher", completion="counted"),
        model.Engine(name="unit", completion="counted", drain=True),
        model.Engine(name="streamer", completion="signalled"),
    ),
    sync_rules=(
        model.SyncRule(first="threads", then="unit", fence="flush"),
        model.SyncRule(first="unit", then="unit", in_order=True),
    ),
    signals=model.Signals(memory="shared", counts_bytes=True),
    copy_instructions=(
        model.CopyInstruction(
            name="fetch",
            source="global",
            destination="shared",
            engine="fetcher",
            vector=lambda _: FETCH,
            vector_bytes=(4,),
        ),
    ),
    matrix_instructions=(
        model.MatrixInstruction(
            name="multiply",
            shape=(4, 8, 8),
            threads=16,
            a=model.MatrixOperand(dtype="int32", layout=BY_ROWS),
            b=model.MatrixOperand(dtype="int32", layout=BY_COLUMNS),
            c=model.MatrixOperand(dtype="int32", layout=BY_ROWS),
        ),
    ),
)
SEMANTICS = Semantics()
SEMANTICS.means("peek")(lambda instruction, dst, src: dst.write(src.read(1)))
SEMANTICS.means("slow_add")(lambda instruction, dst, src: dst.write(dst.read(1) + src.read(1)))
SEMANTICS.means("stream")(lambda instruction, dst, src, slot: dst.write(src.read(16, reports_to=slot), reports_to=slot))

BLOCK, GRID, TX, WARP, K = (ir.Var(name) for name in ("block", "grid", "tx", "warp", "k"))
X, Y = (ir.Buffer(name, (ir.Const(128),), ir.INT32, ir.GLOBAL) for name in "XY")
TILE, OTHER = (ir.Buffer(name, (ir.Const(64),), ir.INT32, ir.SHARED) for name in ("tile", "other"))
FULL_STATE, FREE_STATE = (ir.Buffer(name, (ir.Const(2),), ir.UINT64, ir.SHARED) for name in ("full", "free"))
R, S, T = (ir.Buffer(name, (ir.Const(4),), ir.INT32, ir.LOCAL) for name in "rst")
ADDRESSES = {TILE: ir.ZERO, OTHER: ir.ZERO, FULL_STATE: ir.Const(256), FREE_STATE: ir.Const(272)}
ALL = ir.Const(0xFFFF, ir.UINT32)
DATA = np.arange(128, dtype=np.int32) * 3 + 1
BARRIER = ir.Barrier()


def line(number):
    return Span("user.py", number)


def at(buffer, index, count=None):
    return ir.Address(buffer, (ir.as_expr(index),), count=count)


def store(buffer, index, value, number=1):
    return ir.Store(buffer, (ir.as_expr(index),), ir.as_expr(value), span=line(number))


def lowered(*body, threads=32):
    use = {"shared": ir.Const(288)}
    blocks = (BLOCK, ir.Var("y"), ir.Var("z"))
    kernel = ir.Kernel("k", (X, Y), (ir.ONE,) * 3, blocks, GRID, (threads, 1, 1), TX, WARP, body, ADDRESSES, use)
    return Lowered((kernel,), (), Guards(), ())


def arguments():
    memory = np.zeros(272, np.int32)
    start = -memory.ctypes.data // 4 % 16
    x, y = memory[start : start + 256].reshape(2, 128)
    x[:] = DATA
    return {X: x, Y: y}


def run(*body, threads=32):
    values = arguments()
    machine.run(lowered(*body, threads=threads), CHIP, SEMANTICS, values)
    return values[Y]


def fails(pattern, *body, **options):
    with pytest.raises(SimulationError, match=f"(?s){pattern}"):
        run(*body, **options)


def errors_of_mutants(*body, **options):
    return [str(mutant.error) for mutant in mutation.mutate(lowered(*body, **options), CHIP, SEMANTICS, arguments())]


FILL = store(TILE, TX, X[TX], 10)
REVERSE = store(Y, TX, TILE[31 - TX], 20)


def test_a_barrier_orders_a_write_before_reads():
    assert (run(FILL, BARRIER, REVERSE)[:32] == DATA[31::-1]).all()
    fails("race on tile.*no barrier.*user.py:10.*user.py:20", FILL, REVERSE)


def test_a_write_must_follow_every_reader():
    everyone_reads, one_writes = store(Y, TX, TILE[5], 30), ir.If(ir.equal(TX, 31), (store(TILE, 5, 0, 40),))
    fails("user.py:30.*user.py:40", FILL, BARRIER, everyone_reads, ir.Call(operations.SYNC_WARP, (ALL,)), one_writes)
    assert run(FILL, BARRIER, everyone_reads, BARRIER, one_writes)[0] == DATA[5]


def test_a_thread_needs_no_barrier_for_its_own_elements():
    assert (run(FILL, store(TILE, TX, TILE[TX] + 1), store(Y, TX, TILE[TX]))[:32] == DATA[:32] + 1).all()


def test_lanes_are_ordered_only_within_their_mask():
    def swap(distance, mask):
        return FILL, ir.Call(operations.SYNC_WARP, (mask,)), store(Y, TX, TILE[TX ^ distance])

    halves = ir.cast(ir.select(TX % 16 < 8, 0xFF, 0xFF00), ir.UINT32)
    assert run(*swap(8, ALL))[0] == DATA[8] and run(*swap(4, halves))[0] == DATA[4]
    fails("race on tile", *swap(16, ALL))
    fails("race on tile", *swap(8, halves))


def test_order_is_transitive_across_numbered_barriers():
    first, second = (ir.Barrier(ir.Const(number), ir.Const(32)) for number in (1, 2))

    def relay(*middle):
        rest = ir.If(WARP < 2, middle, (second, store(Y, TX, TILE[TX - 32])))
        return ir.If(WARP < 1, (FILL, first), (rest,))

    assert run(relay(first, second), threads=48)[47] == DATA[15]
    fails("race on tile", relay(second, first), threads=48)


def test_threads_may_write_one_value_to_one_element_but_not_two():
    assert run(ir.For(K, ir.Const(2), (store(TILE, 0, 7),)), BARRIER, store(Y, TX, TILE[0]))[3] == 7
    fails("race on tile: two threads write different values", store(TILE, 0, TX))
    fails("race on tile", store(TILE, 0, 7), ir.If(ir.equal(TX, 31), (store(TILE, 0, 8),)))


def test_reused_bytes_race_and_start_uninitialised():
    fails("race on other and tile, which reuse", FILL, BARRIER, REVERSE, store(OTHER, TX, 0))
    fails("uninitialised read of other: its byte 0 holds data of tile", FILL, BARRIER, store(Y, TX, OTHER[TX]))
    fails("uninitialised read of tile: its byte 128 has not.*user.py:3", FILL, BARRIER, store(Y, TX, TILE[TX + 1], 3))


def test_a_narrow_write_races_with_an_earlier_wide_read():
    wide = ir.If(TX < 16, (ir.Move(at(TILE, TX * 4, 4), at(X, TX * 4, 4)),))
    read = ir.If(ir.equal(TX, 0), (ir.Move(at(R, 0, 4), at(TILE, 8, 4)),))
    fails("race on tile", wide, BARRIER, read, ir.If(ir.equal(TX, 1), (store(TILE, 11, 0),)))
    assert run(wide, BARRIER, read, ir.If(ir.equal(TX, 1), (store(TILE, 12, 0),)), store(Y, TX, R[3]))[0] == DATA[11]


def test_atomics_race_only_with_plain_accesses():
    clear, count = store(TILE, TX, 0), ir.Atomic("add", TILE, (TX % 3,), ir.ONE)
    body = clear, BARRIER, count, count, BARRIER, store(Y, TX, TILE[TX])
    assert run(*body)[:4].tolist() == [22, 22, 20, 0]
    assert ["race on tile" in error for error in errors_of_mutants(*body)] == [True] * 2


@pytest.mark.parametrize(
    ("release", "acquire"), list(itertools.product(["release", "relaxed"], ["acquire", "relaxed"]))
)
def test_a_flag_orders_accesses_only_with_release_and_acquire(release, acquire):
    seen = ir.Var("seen")
    poll = ir.While(
        ir.equal(R[0], 0), (ir.Atomic("load", Y, (ir.Const(99),), ir.ZERO, seen, acquire), store(R, 0, seen))
    )
    publish = ir.Atomic("store", Y, (ir.Const(99),), ir.ONE, order=release)
    body = ir.If(ir.equal(TX, 0), (poll, store(Y, 0, TILE[1])), (FILL, publish))
    if "relaxed" in (release, acquire):
        fails("race on tile", body, threads=2)
    else:
        assert run(body, threads=2)[0] == DATA[1]


@pytest.mark.parametrize(
    ("stmt", "pattern"),
    [
        (store(TILE, TX * 3, 0), "out-of-bounds access to tile: bytes 264 to 267 of its 256, in thread 22"),
        (store(Y, TX - 1, 0), "out-of-bounds access to Y: bytes -4"),
        (store(R, 4, 0), "out-of-bounds access to r"),
        (store(R, TX, 0), "out-of-bounds access to r.*thread 4"),
        (ir.Move(at(R, 0, 4), at(X, TX * 2, 4), span=line(1)), "misaligned access to X: its address is 8 past"),
        (ir.Move(at(TILE, TX + 1, 2), at(R, 0, 2), span=line(1)), "misaligned access to tile"),
        (ir.If(TX < 16, (ir.Barrier(span=line(1)),)), "deadlock.*only 16 of 32"),
        (ir.Barrier(ir.Const(4), ir.Const(32), span=line(1)), "has no barrier 4"),
        (ir.If(TX < 20, (ir.Call(operations.SYNC_WARP, (ALL,), span=line(1)),)), "names threads 20-31"),
    ],
)
def test_faults_name_the_line(stmt, pattern):
    fails(f"{pattern}.*user.py:1", stmt)


def fetch(offset):
    return ir.Call(FETCH, (at(TILE, TX + offset), at(X, TX + offset), TX < 30), engine="fetcher")


def test_counted_copies_finish_a_group_at_a_time():
    issue = fetch(0), ir.Commit("fetcher"), fetch(32), ir.Commit("fetcher"), ir.Wait("fetcher", 1), BARRIER
    assert run(*issue, REVERSE)[:3].tolist() == [0, 0, DATA[29]]
    fails("thread 0 has not waited for fetcher", *issue, store(Y, TX, TILE[TX + 32]))
    assert ["race on tile" in error for error in errors_of_mutants(*issue, REVERSE)] == [True] * 4


def test_nothing_overtakes_an_asynchronous_copy_in_global_memory():
    finish = ir.Commit("fetcher"), ir.Wait("fetcher", 0)
    assert run(fetch(0), store(X, TX + 30, 0), *finish, store(X, TX, 0), store(Y, TX, TILE[TX]))[29] == DATA[29]
    fails("race on X.*byte 116.*has not waited for fetcher", fetch(0), store(X, TX + 29, 0), *finish)
    put = ir.Call(PEEK, (at(Y, TX), at(X, TX)), engine="fetcher")
    assert run(put, *finish, BARRIER, store(Y, TX + 32, Y[31 - TX]))[32] == DATA[31]
    fails("race on Y.*has not waited for fetcher", put, BARRIER, store(Y, TX + 32, Y[31 - TX]), *finish)


def test_a_fence_must_come_before_the_barrier():
    peek = ir.Call(PEEK, (at(R, 0), at(TILE, 31 - TX)), engine="unit"), ir.Commit("unit"), ir.Wait("unit", 0)
    assert run(FILL, ir.Fence("flush"), BARRIER, *peek, store(Y, TX, R[0]))[0] == DATA[31]
    fails("no fence makes that visible to unit", FILL, BARRIER, ir.Fence("flush"), *peek)


def test_registers_belong_to_an_engine_until_the_wait():
    add = ir.Call(SLOW_ADD, (at(R, 0), at(S, 0)), engine="unit")
    start, wait = (store(S, 0, TX), add, add, ir.Commit("unit")), ir.Wait("unit", 0)
    assert run(*start, store(R, 1, S[0]), wait, store(Y, TX, R[0] + R[1]))[5] == 15
    fails("race on the registers of r", *start, store(Y, TX, R[0]), wait)
    fails("race on the registers of s", *start, store(S, 0, 0), wait)
    fails("the kernel ends before threads 0-31 waited for unit", *start)


def pipeline(announced=64):
    ring = ir.Ring("ring", 2)
    full = ir.Channel("full", ring, "streamer", "threads", 1, state=FULL_STATE)
    free = ir.Channel("free", ring, "threads", "streamer", 2, primed=True, state=FREE_STATE)
    slot, phase = K % 2, K // 2 % 2
    produce = (
        ir.Await(free, slot, phase ^ 1),
        ir.Call(STREAM, (at(TILE, slot * 16), at(X, K * 16), at(FULL_STATE, slot)), engine="streamer"),
        ir.Signal(full, bytes=announced, slot=slot),
    )
    consume = ir.Await(full, slot, phase), store(R, 0, R[0] + TILE[slot * 16 + TX % 16]), ir.Signal(free, slot=slot)
    producer = ir.If(ir.equal(TX, 32), (ir.For(K, ir.Const(5), produce),))
    roles = ir.If(WARP < 2, (ir.For(K, ir.Const(5), consume), store(Y, TX, R[0])), (producer,))
    return ir.If(ir.equal(TX, 0), (ir.Open((full, free)),)), BARRIER, roles


def test_a_producer_and_its_consumers():
    assert (run(*pipeline(), threads=48)[:16] == DATA[:80].reshape(5, 16).sum(0)).all()
    fails("deadlock.*slot 0 of channel full.*64 bytes fewer than announced", *pipeline(128), threads=48)
    errors = errors_of_mutants(*pipeline(), threads=48)
    assert [error.split()[0] for error in errors] == [
        "uninitialised",
        "race",
        "uninitialised",
        "deadlock",
        "race",
        "deadlock",
    ]


def test_a_signal_covers_only_the_copies_that_report_to_its_slot():
    full = ir.Channel("full", ir.Ring("ring", 2), "streamer", "threads", 1, state=FULL_STATE)
    copies = [ir.Call(STREAM, (at(TILE, n * 16), at(X, 0), at(FULL_STATE, n)), engine="streamer") for n in range(2)]
    body = ir.Open((full,)), *copies, ir.Signal(full, bytes=64, slot=ir.ONE), ir.Await(full, ir.ONE)
    assert run(*body, store(Y, 0, TILE[17]), threads=1)[0] == DATA[1]
    fails("nothing awaits that copy's signal", *body, store(Y, 0, TILE[1]), threads=1)


@pytest.mark.parametrize(("stride", "expected"), [(0, {}), (1, {}), (2, {line(9): 2}), (4, {line(9): 6})])
def test_bank_conflicts_are_counted_by_line(stride, expected):
    body = FILL, store(TILE, TX + 32, 0), BARRIER, store(Y, TX, TILE[TX % 16 * stride], 9)
    assert machine.run(lowered(*body), CHIP, None, arguments()).bank_conflicts == expected


def test_a_matrix_instruction_means_what_its_row_says():
    loads = [store(S, slot, X[TX * 2 + slot]) for slot in range(2)]
    loads += [store(T, slot, X[64 + (TX // 8 * 4 + slot) * 8 + TX % 8]) for slot in range(4)]
    multiply = ir.Call(ir.Operation("multiply"), (at(R, 0), at(S, 0), at(T, 0)))
    result = run(*loads, multiply, ir.Move(at(Y, TX * 2, 2), at(R, 0, 2)), threads=16)
    assert (result[:32].reshape(4, 8) == DATA[:32].reshape(4, 8) @ DATA[64:].reshape(8, 8)).all()
    fails("all 16 threads of a group", ir.If(TX < 24, (multiply,)))
    with pytest.raises(UnsupportedError, match="gives the operation mystery no meaning"):
        run(ir.Call(ir.Operation("mystery")))


class SetModel:
    """Happens-before by brute force: each thread has the set of accesses that it knows to be finished."""

    def __init__(self):
        self.accesses, self.races = [], False
        self.known, self.begun, self.groups = ([kind() for _ in range(48)] for kind in (set, set, list))

    def access(self, thread, cells, writes, counted=False):
        for number, (others, wrote) in enumerate(self.accesses):
            self.races |= bool((writes or wrote) and others & cells and number not in self.known[thread])
        (self.begun if counted else self.known)[thread].add(len(self.accesses))
        self.accesses.append((cells, writes))

    def meet(self, threads):
        known = set().union(*(self.known[thread] for thread in threads))
        for thread in threads:
            self.known[thread] = set(known)


def random_step(rng, expected):
    kind = rng.choices(["read", "write", "fetch", "warps", "pair", "commit", "wait"], [6, 1, 1, 3, 3, 2, 2])[0]
    first, last = sorted(rng.sample(range(4), 2))
    threads = range(first * 16, last * 16)
    if kind in ("read", "write", "fetch"):
        width, thread = 1 if kind == "fetch" else rng.choice([1, 2, 4]), rng.choice([0, 1, 2, 16, 17, 32])
        threads, start = range(thread, thread + rng.choice([1, 2])), rng.randrange(16 // width)
        spacing = rng.choice([0, 1]) if kind == "read" else 1
        tile = at(TILE, (start + (TX - thread) * spacing) * width, width)
        for t in threads:
            cell = (start + (t - thread) * spacing) * width
            expected.access(t, set(range(cell, cell + width)), kind != "read", kind == "fetch")
        stmt = ir.Move(at(R, 0, width), tile) if kind == "read" else ir.Move(tile, at(R, 0, width))
        stmt = ir.Call(FETCH, (tile, at(X, 0), ir.TRUE), engine="fetcher") if kind == "fetch" else stmt
    elif kind == "warps":
        stmt = ir.Call(operations.SYNC_WARP, (ALL,))
        for warp in range(first, last):
            expected.meet(range(warp * 16, warp * 16 + 16))
    elif kind == "pair":
        stmt = ir.Barrier(ir.ONE, ir.Const(len(threads)))
        expected.meet(threads)
    else:
        pending = rng.randrange(2)
        stmt = ir.Commit("fetcher") if kind == "commit" else ir.Wait("fetcher", pending)
        for t in threads:
            if kind == "commit":
                expected.groups[t].append(set(expected.begun[t]))
            elif len(expected.groups[t]) > pending:
                expected.known[t] |= expected.groups[t][-1 - pending]
    return ir.If(ir.all_of([threads.start <= TX, threads.stop > TX]), (stmt,))


def test_random_programs_race_exactly_when_brute_force_says_so():
    for seed in range(150):
        rng, expected = random.Random(seed), SetModel()
        body = [ir.If(TX < 16, (ir.Move(at(TILE, TX * 4, 4), at(R, 0, 4)),)), BARRIER]
        while not expected.races:
            body.append(random_step(rng, expected))
        run(*body[:-1], threads=48)
        fails("race on tile", *body, threads=48)
