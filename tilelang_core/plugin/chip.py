"""The description of a chip, which a plugin fills in and the shared passes read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from tilelang_core import ir
from tilelang_core.ir import pipes
from tilelang_core.layout import Layout


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)


class BankRule(Model):
    """How loads, or stores, of `bytes` a lane are served, where that is not in turns of consecutive lanes."""

    bytes: PositiveInt
    """The size of each lane's access."""
    writes: bool
    """The rule is for stores, not loads."""
    count: PositiveInt
    """The banks that they see."""
    turns: tuple[int, ...]
    """The turn of each lane of a warp, from 0."""


class Banks(Model):
    """A warp's access is served in turns of `count * width` bytes; lanes of one turn collide within a bank."""

    count: PositiveInt = 32
    """How many there are."""
    width: PositiveInt = 4
    """The bytes of each."""
    exceptions: tuple[BankRule, ...] = ()
    """The sizes of access that are served otherwise."""

    def service(self, size: int, writes: bool, lanes: int) -> tuple[int, tuple[int, ...]]:
        """For an access of `size` bytes a lane: the banks that it sees, and the turn of each of a warp's lanes."""
        for rule in self.exceptions:
            if (rule.bytes, rule.writes) == (size, writes):
                return rule.count, rule.turns[:lanes]
        together = max(1, self.count * self.width // max(size, self.width))
        return self.count, tuple(lane // together for lane in range(lanes))


class Memory(Model):
    """An addressed on-chip memory. On a chip with lanes it is named `shared`."""

    name: str
    """What buffers, instructions and `Printer.memory` call it."""
    capacity: PositiveInt
    """The most bytes that one block can have."""
    alignment: PositiveInt = 16
    """Every buffer in it starts at a multiple of so many bytes."""
    banks: Banks | None = None
    """If given, tiles are arranged to avoid conflicts in them, and the simulator counts those left."""
    row_bytes: PositiveInt = 1
    """Without lanes: each row of a tile is padded to a multiple of this."""
    square: PositiveInt = 1
    """Without lanes: above 1, tiles are held in square blocks whose side is at least this, and at least a row."""
    reserved: Callable[..., int] | None = None
    """Given a kernel's scheduled body, the bytes at the top that its instructions take for themselves."""
    arrange: Callable[[ir.Buffer], Layout | None] | None = None
    """With lanes, for a memory that only instructions reach: how a tile lies in it, or `None` if it cannot."""

    def room_for(self, body: ir.Block) -> int:
        """The bytes that a kernel's buffers can have."""
        return self.capacity - (self.reserved(body) if self.reserved else 0)

    def grain(self, dtype: ir.DType) -> int:
        """The number of elements to a multiple of which a row is padded."""
        return max(self.square, self.row_bytes // dtype.bytes)

    def padded(self, buffer: ir.Buffer) -> tuple[ir.Expr, ...]:
        """The shape that a tile takes up. One with strides of its own is not padded."""
        rank, grain = len(buffer.shape), self.grain(buffer.dtype)
        axes = () if buffer.strides else (rank - 2, rank - 1) if self.square > 1 else (pipes.column_axis(buffer),)
        return tuple(ir.ceildiv(n, grain) * grain if axis in axes else n for axis, n in enumerate(buffer.shape))


class Engine(Model):
    """Something that executes operations, in the order in which it is given them."""

    name: str
    """What instructions, sync rules and a statement's `engine` call it."""
    completion: Literal["immediate", "counted", "signalled"] = "immediate"
    """How one learns that its work is done: it is on return, by `Commit` and `Wait`, or by `Signal` and `Await`."""
    role: str = "main"
    """Whose control flow issues its work: a kind of core, or a group of warps."""
    one_thread: bool = False
    """Only the first thread of a team issues its work and waits for it."""
    drain: bool = False
    """Its work must be waited for before the kernel ends."""


class SyncRule(Model):
    """What work on `then` needs after conflicting work on `first`, beyond what `Engine.completion` says."""

    first: str
    """The engine of the earlier access."""
    then: str
    """The engine of the later one."""
    fence: str | None = None
    """A fence that `first` must pass after writing an addressed memory, before any barrier or signal.

    Without lanes, a rule is from a pipe to itself, and its fence goes between any two accesses that conflict.
    """
    in_order: bool = False
    """The hardware keeps the two in order on an accumulator that both update, so nothing need be waited for."""


class Signals(Model):
    """How the chip holds the channels of signalled engines."""

    memory: str | None = None
    """Where each slot has 8 bytes of state; `None` if slots are hardware flags, which a wait consumes."""
    counts_bytes: bool = False
    """A signalled copy reports its bytes to the channel, and the `Signal` after it announces how many."""


class Lanes(Model):
    """The threads of a chip that has them."""

    width: PositiveInt
    """The threads in a warp. A program's own warps have 32 on every chip."""
    sequential: bool = False
    """A block is one hardware thread, which does the work of the program's threads in turn."""
    prefetch: ir.Operation | None = None
    """If `sequential`: `(address)` starts to fetch that line of 64 bytes into the core's cache."""
    progress: Literal["threads", "warps", "none"] = "warps"
    """What is sure to run while a thread polls memory: every other thread, only other warps, or nothing."""
    max_threads: PositiveInt = 1024
    """The most threads in a block."""
    vector_bytes: PositiveInt = 16
    """The widest access that one thread can make."""
    registers: PositiveInt = 255
    """32-bit registers that one thread can have."""
    core_registers: PositiveInt = 65536
    """The registers that the blocks on one core share."""
    core_threads: PositiveInt = 2048
    """The most threads on one core. Reports estimate occupancy from this and `core_registers`."""
    spill_margin: int = 16
    """The fewest registers that a thread needs beside its fragments. With less room, its block gets more threads.

    This margin and the next four stand for the addresses and temporaries that only the vendor's compiler can count.
    """
    overlap_margin: int = 28
    """Beside the operands of gemms that overlap elementwise work. It is tight, as overlap is worth a small spill."""
    instruction_margin: int = 32
    """Beside the result of one matrix instruction, which cannot spill: the vendor's compiler would fail."""
    prefetch_margin: int = 40
    """Beside accumulators and tiles that are loaded ahead into registers, whose addresses stay live too."""
    producer_margin: int = 56
    """Beside all fragments, before a producer is asked for registers. It is wide, as asking costs little."""
    keeps_operands: bool = False
    """A left operand that a loop never changes stays in registers, where fragments then take at most half of them."""
    barriers: PositiveInt = 1
    """Numbered barriers. With more than one, part of a block can synchronise alone."""
    atomic_bits: PositiveInt = 64
    """On wider elements, the plugin may refuse every atomic but an addition that returns nothing."""
    narrow_arithmetic: frozenset[str] = frozenset()
    """The floats of under 32 bits on which the printer gets `add`, `sub` and `mul` as they are, not as float32."""
    wide_additions: tuple[tuple[str, PositiveInt], ...] = ()
    """Dtypes, each with the most neighbours in global memory to which one instruction adds atomically."""
    max_grid: tuple[int, int, int] = (2**31 - 1, 2**31 - 1, 2**31 - 1)
    """The most blocks along each axis of a grid."""
    max_cluster: PositiveInt = 1
    """The most blocks that an author's cluster can have."""


class VectorInstruction(Model):
    """An elementwise instruction of a chip without lanes: what one `ir.pipes.Apply` can do."""

    name: str
    """What the printer and the report call it."""
    op: str
    """The `Apply.op` that it does."""
    dtype: str
    """That of its last operand."""
    form: pipes.Form = "tiles"
    """The shapes of its operands."""
    result: str | None = None
    """The dtype of its result, where that differs from `dtype`."""


class Cores(Model):
    """The cores of a chip without lanes. Each role is a kind of core, and its first engine is its scalar unit."""

    engine: str
    """The pipe of elementwise work. It has the role of the chip's first engine."""
    count: PositiveInt = 1
    """How many cores of that role a block has, each with its own memory. It has one of every other role."""
    instructions: tuple[VectorInstruction, ...] = ()
    """All that the elementwise pipe can do."""
    events: tuple[int, ...]
    """The one-bit events that the compiler may use between any two pipes of a core, out of `event_count`."""
    event_count: PositiveInt
    """How many events the hardware has between two pipes."""
    counters: tuple[int, ...]
    """The flags that the compiler may use between cores, out of `counter_count`. Each counts to `counter_limit`."""
    counter_count: PositiveInt
    """How many flags it has between cores."""
    counter_limit: PositiveInt
    """How many posts a flag can hold before one is taken."""
    trusts_author: bool = False
    """In a kernel that has events or drains of its own, none are added for the tiles that its author placed."""
    workspace_word: str = ""
    """In a dialect, tensors with this in their name hand values over between loops that run side by side."""
    pairs_early_reads: bool = False
    """A core that reads such a tensor also waits for a write that comes later in the text, outside any loop."""

    def instruction(self, op: str, dtype: str, form: pipes.Form, result: str | None = None) -> VectorInstruction | None:
        """The one of `instructions` that does this, if any."""
        matches = (each for each in self.instructions if (each.op, each.dtype, each.form) == (op, dtype, form))
        return next((each for each in matches if (each.result or dtype) == (result or dtype)), None)


Refusal = Callable[..., str | None]
"""Says why an instruction cannot do something, or returns `None`."""


class MatrixOperand(Model):
    """What a matrix instruction needs of `a`, `b` or `c`."""

    dtype: str
    """That of its elements."""
    memories: tuple[str, ...] = (ir.SHARED, ir.FRAGMENT)
    """Where a gemm may find it. A value that is elsewhere is copied to the first."""
    layout: Layout | None = None
    """The registers it is taken from, as M×K, K×N or M×N. Without one, the instruction can only read memory."""
    in_place: bool = False
    """When it is in memory, the instruction reads it there."""


class MatrixInstruction(Model):
    """`c += a @ b`, done by `threads` threads together."""

    name: str
    """What reports call it, and `ir.Gemm.instruction`."""
    shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    """M, N and K."""
    a: MatrixOperand
    """The left factor, M×K."""
    b: MatrixOperand
    """The right factor, K×N."""
    c: MatrixOperand
    """The accumulator, M×N."""
    positions: MatrixOperand | None = None
    """For a sparse instruction: the registers of `ir.Gemm.positions`. K then counts all elements, and `a` is M×K/2."""
    scaling: ir.Scaling | None = None
    """For a block-scaled instruction: the scales that it takes, for both inputs."""
    scales_a: MatrixOperand | None = None
    """Where it takes the bytes of A's scales from, with a row for each of M and a column for each run of K."""
    scales_b: MatrixOperand | None = None
    """Likewise, with a row for each of N."""
    threads: PositiveInt = 1
    """How many threads do one instruction: a warp, or several."""
    engine: str = ""
    """What executes it. Empty means the chip's first engine."""
    max_n: PositiveInt | None = None
    """If set, one instruction covers any multiple of N up to this."""
    overwrites: bool = False
    """It can be told to ignore the old `c`."""
    pairs: bool = False
    """It can do an `ir.Gemm` that is `paired`, unless it `refuses`. The chip's loads must then follow `Signal.rank`."""
    transposes: bool = False
    """It reads both operands from memory at full speed, whichever of their dimensions runs along the rows."""
    truncates: bool = False
    """It multiplies float32 with fewer bits, so it is used only where the author has asked for that."""
    splits: bool = False
    """It multiplies float32 in parts, about as accurately as float32 arithmetic but not to the same bits."""
    longest_sum: PositiveInt | None = None
    """If set, its running sum loses bits. It then sums at most so much of K at a time, and threads add those sums."""
    refuses: Refusal | None = None
    """Given the `Context` and a gemm's `Tiling`: why it cannot do that gemm, for the user's report, or `None`."""
    adapt: Callable[..., Any] | None = None
    """Given a `Gemm`, returns the instruction to use for it: this one, perhaps repeated or with operands reordered."""
    expand: Callable[..., Any] | None = None
    """Given the `Context` and a `MatrixTile`, returns the statements of one instruction."""
    prologue: Callable[..., Any] | None = None
    """Given the `Context` and the addresses of a gemm's register operands, returns what must precede it."""

    @model_validator(mode="after")
    def _layouts_fit(self) -> MatrixInstruction:
        m, n, k = self.shape
        kept = k // 2 if self.positions else k
        for label, operand, shape in (("a", self.a, (m, kept)), ("b", self.b, (k, n)), ("c", self.c, (m, n))):
            if operand.dtype not in ir.DTYPES:
                raise ValueError(f"{self.name}: operand {label} has the unknown dtype {operand.dtype!r}")
            layout = operand.layout
            if layout and (layout.shape != shape or layout.threads != self.threads or not layout.is_exact):
                raise ValueError(
                    f"{self.name}: the layout of {label} must spread exactly {shape} over {self.threads} threads, "
                    f"but it is {layout}"
                )
        return self


class CopyInstruction(Model):
    """An instruction that moves tiles, and so an edge in the graph of memories."""

    name: str
    """What reports call it, and `ir.Copy.instruction`."""
    source: str
    """The memory that it reads."""
    destination: str
    """The memory that it writes."""
    engine: str
    """What executes it."""
    refuses: Refusal | None = None
    """Given the `Context` and a `Copy`: why it cannot do that copy, for the user's report, or `None`."""
    expand: Callable[..., Any] | None = None
    """Given the `Context`, a `Copy` and the `Signal` that will announce it, if any: its statements."""
    requires: Callable[..., Any] | None = None
    """In a kernel that is ordered by hand. Given the `Context` and a `Copy`: conditions to test before `expand`'s
    statements run. Where one fails, threads make the copy."""
    vector: Callable[[int], ir.Operation] | None = None
    """In place of `expand`: the operation `(dst, src, valid)` that copies so many bytes, or zeros if not `valid`."""
    vector_bytes: tuple[int, ...] = ()
    """The sizes that `vector` takes."""
    gathers: Callable[..., bool] | None = None
    """If it serves only some gathers, which `expand` gets whole. Given the `Context` and one: whether it is such."""
    adds: bool = False
    """It adds to its destination atomically, and serves only the copies with `Copy.adds`."""
    registers: Callable[..., Layout | None] | None = None
    """If one end is a fragment. Given the `Context`, the other end and a number of threads: the fragment's layout, or
    `None` if they cannot move that. In `expand`, `Context.warp` then counts from the first of those threads."""
    threads: PositiveInt = 1
    """With `registers`: the first of the threads that copy must be a multiple of this."""


class RowMove(Model):
    """An instruction with which a warp moves rows between shared memory and registers."""

    operation: ir.Operation
    """It takes `(dst, src)`. On the side of memory, lane r gives the address of row r."""
    loads: bool
    """It moves rows into registers, not out of them."""
    bits: int
    """The width of an element."""
    layout: Layout
    """How a tile of (rows, row length) is spread over the warp."""


class Producer(Model):
    """Warps that the compiler adds to a block, to run the engines of `role` ahead of the user's threads.

    Each further role among the chip's engines gets the next of those warps.
    """

    role: str
    """The `Engine.role` of the engines that they run."""
    plan: Callable[..., Any]
    """Given the `Context` and the body: the number of threads to add, their opening statements and the others'."""
    copiers: PositiveInt = 128
    """The threads that `plan` adds if the body uses one of their engines that is not for `one_thread`."""


class Clock(Model):
    """What a kernel can read of time. With it, `kernel.timeline` works on the chip."""

    ticks: ir.Operation
    """`()` gives a uint32 that counts evenly, and that all the warps of a block share. It must be quick."""
    nanoseconds: ir.Operation
    """`()` gives a uint64 that all blocks share. It may be slow and coarse."""
    waits: frozenset[str] = frozenset()
    """The names of the plugin's own operations in which a warp waits for others."""


class Rates(Model):
    """How fast a chip with lanes works, for the cost model. Rates are for one clock, and times in clocks."""

    cores: PositiveInt = 108
    """How many run blocks."""
    hertz: float = 1.4e9
    """Its clock under load."""
    products: float = 1024
    """A core's multiply-adds of 16 bits, on its best matrix instruction."""
    arithmetic: float = 64
    """A core's other operations."""
    shared_bytes: float = 128
    """What a core's shared memory can take or give."""
    core_bytes: float = 48
    """What one core can load from global memory."""
    padding_bytes: float = 48
    """The zeros that a core's loads can fill in, where a tile hangs over its tensor."""
    store_bytes: float = 24
    """What one core can store there, while the others do the same."""
    cache_bytes: float = 3500
    """What the last cache can give to all cores."""
    memory_bytes: float = 1200
    """What global memory can give or take."""
    latency: float = 1000
    """From asking for a tile until it is there."""
    step: float = 0
    """What a loop's loads take in each step, however small they are."""
    meeting: float = 1000
    """What it costs blocks to meet: at a cluster's barriers, or by a launch that depends on theirs."""
    launch: float = 4000
    """What an empty kernel takes."""
    cluster_shares: tuple[float, ...] = (1,)
    """The share of the cores that clusters of 1, 2, 3 and so on blocks can fill."""
    are_measured: bool = False
    """They have been fitted to the hardware. Only then does the compiler change an author's tiles by them."""

    def cores_for(self, cluster: int) -> int:
        """How many cores a grid of such clusters can use."""
        share = self.cluster_shares[min(cluster, len(self.cluster_shares)) - 1]
        return max(int(self.cores * share / cluster + 0.01), 1) * cluster


Pass = tuple[Literal["place", "layout", "schedule", "synchronise", "lower"], Callable[..., Any]]
"""The shared stage that a plugin's own pass follows, and that pass: `(Context, Block) -> Block | Launch`."""


class Chip(Model):
    """All that the shared passes know of a target. Tables list the best instruction first."""

    name: str
    """What errors and reports call it."""
    lanes: Lanes | None
    """Its threads, or `None` if it has none and feeds whole tiles to its pipes."""
    memories: tuple[Memory, ...]
    """Its on-chip memories. Global memory and registers are not listed."""
    engines: tuple[Engine, ...] = Field(min_length=1)
    """The first one runs control flow and `T.Parallel` loops."""
    cores: Cores | None = None
    """Without lanes: its cores, and their elementwise instructions."""
    elementwise_memory: str | None = None
    """Without lanes: the memory in which `T.Parallel` loops and reductions work."""
    matrix_instructions: tuple[MatrixInstruction, ...] = ()
    """With lanes, a gemm that none of these can do runs as scalar multiply-adds."""
    sparse_instructions: tuple[MatrixInstruction, ...] = ()
    """With lanes: those that take `positions`. A sparse gemm that none of them can do is expanded to a dense one."""
    scaled_instructions: tuple[MatrixInstruction, ...] = ()
    """With lanes: those that have a `scaling`, best first. A gemm that none of them can do scales its inputs."""
    copy_instructions: tuple[CopyInstruction, ...] = ()
    """With lanes, a copy that none of these can do runs as the threads' loads and stores."""
    row_moves: tuple[RowMove, ...] = ()
    """Warp-wide loads and stores of matrix operands."""
    sync_rules: tuple[SyncRule, ...] = ()
    """The fences that its engines need between them."""
    signals: Signals = Signals()
    """How it holds channels, if it has signalled engines."""
    producer: Producer | None = None
    """If set, pipelined loops may get warps that only load."""
    ring_depth_bytes: PositiveInt = 512
    """How much of each operand row a producer's ring must hold to keep the matrix engine busy."""
    ring_stages: tuple[PositiveInt, PositiveInt] = (3, 8)
    """The fewest and most stages to aim for with that. Of three, one is read, one is being freed and one loads."""
    ring_spare_bytes: int = 2048
    """The shared memory that such added stages leave free, for channels and alignment."""
    tile_layout: Callable[[ir.Buffer], Layout | None] | None = None
    """The arrangement of a shared tile that matrix instructions read or write; `None` is row-major."""
    free_tiles: bool = False
    """In place of `tile_layout`: any arrangement will do, so take the one with the fewest bank conflicts."""
    chiplets: PositiveInt = 1
    """Parts with a cache each, to which consecutive blocks are dealt in turn."""
    cache_bytes: PositiveInt = 24 << 20
    """Roughly how much of the last cache the running blocks can count on. Blocks are ordered to stay within it."""
    blocks_in_flight: PositiveInt = 128
    """Roughly how many blocks of a matrix kernel run at once."""
    multicast_pays: Callable[[list[ir.Copy]], bool] | None = None
    """Given the producer's loads that two neighbouring blocks have in common: whether to run the two as a cluster,
    which loads those once. The chip's instruction must then follow `Copy.multicast`."""
    starts_early: bool = False
    """Every launch is `dependent`, which shortens the gap after the one before. It needs `explicit.AWAIT_LAUNCH`."""
    merges_blocks: bool = False
    """A block may do the work of several that load the same data. The vendor's compiler must join equal loads."""
    rates: Rates = Rates()
    """How fast it is. Rough figures still rank a kernel's configurations."""
    dtypes: frozenset[str] = frozenset(ir.DTYPES) - {ir.FLOAT8_E4M3FNUZ, ir.FLOAT8_E5M2FNUZ}
    """The types that it has. A kernel that uses another is refused, with its line."""
    operations: frozenset[str] = frozenset()
    """The names of those in `ir.operations` and `ir.explicit` that it has. Without a shuffle, a vote or
    `sync_warp`, the core uses shared memory and barriers. A kernel that needs any other is refused."""
    clock: Clock | None = None
    """With lanes: the clocks that a timeline's probes read."""
    passes: tuple[Pass, ...] = ()
    """The plugin's own passes."""

    @model_validator(mode="after")
    def _names_resolve(self) -> Chip:
        engines = {"", *(engine.name for engine in self.engines)}
        memories = {ir.GLOBAL, ir.FRAGMENT, *(memory.name for memory in self.memories)}
        uses: list[tuple[str, str, set[str]]] = []
        for rule in self.sync_rules:
            uses += [("a sync rule", name, engines) for name in (rule.first, rule.then)]
        for copy in self.copy_instructions:
            uses += [(copy.name, copy.engine, engines), (copy.name, copy.source, memories)]
            uses.append((copy.name, copy.destination, memories))
        for matrix in (*self.matrix_instructions, *self.sparse_instructions, *self.scaled_instructions):
            uses.append((matrix.name, matrix.engine, engines))
            for operand in (matrix.a, matrix.b, matrix.c):
                uses += [(matrix.name, name, memories) for name in operand.memories]
        uses += [("the chip", name, memories) for name in (self.elementwise_memory, self.signals.memory) if name]
        uses += [("the cores", self.cores.engine, engines)] if self.cores else []
        for user, name, known in uses:
            if name not in known:
                raise ValueError(f"{user} names {name!r}, which {self.name} does not declare: {sorted(known - {''})}")
        if self.lanes is None and (self.elementwise_memory is None or self.cores is None):
            raise ValueError("a chip without lanes needs cores and an elementwise_memory")
        if self.lanes is not None and ir.SHARED not in memories:
            raise ValueError("a chip with lanes needs a memory named 'shared'")
        return self

    def engine(self, name: str) -> Engine:
        """The engine of this name. The empty name means the first."""
        return next(engine for engine in self.engines if name in ("", engine.name))

    def memory(self, name: str) -> Memory | None:
        """The on-chip memory of this name, if there is one."""
        return next((memory for memory in self.memories if memory.name == name), None)

    def has(self, operation: ir.Operation) -> bool:
        # No mask can name the lanes of a warp of over 64.
        is_nameable = operation not in ir.operations.WARP_WIDE or (self.lanes is not None and self.lanes.width <= 64)
        return is_nameable and operation.name in self.operations

    @property
    def async_copy(self) -> CopyInstruction | None:
        """The instruction with which each thread copies into shared memory and waits later, if there is one."""
        for copy in self.copy_instructions:
            is_load = (copy.source, copy.destination) == (ir.GLOBAL, ir.SHARED)
            if is_load and copy.vector and self.engine(copy.engine).completion == "counted":
                return copy
        return None

    def rule(self, first: str, then: str) -> SyncRule | None:
        first, then = self.engine(first).name, self.engine(then).name
        return next((rule for rule in self.sync_rules if (rule.first, rule.then) == (first, then)), None)
