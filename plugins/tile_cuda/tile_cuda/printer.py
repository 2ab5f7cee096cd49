"""Prints lowered kernels as CUDA C++ for NVRTC. The text includes no header, unless the author's own code needs one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

from tile_cuda import (
    accumulators,
    arithmetic,
    clamps,
    halves,
    launch_bounds,
    library,
    negations,
    offsets,
    ptx,
    shifts,
    tcgen05,
    tensor_memory,
    wgmma,
)
from tile_cuda.architectures import capability_of
from tilelang_core import ir
from tilelang_core.emit import Code, Precedence, Printer
from tilelang_core.emit import library as portable
from tilelang_core.errors import CompilerBug
from tilelang_core.ir import explicit
from tilelang_core.plugin import Options

_QUEUES = {
    "cp_async": ("cp.async.commit_group;", "cp.async.wait_group {};"),
    "producer_cp_async": ("cp.async.commit_group;", "cp.async.wait_group {};"),
    "wgmma": ("wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned {};"),
    "tma_store": ("cp.async.bulk.commit_group;", "cp.async.bulk.wait_group.read {};"),
}
"""The instructions that commit a group of each counted engine, and that wait for its groups."""
_MOVERS = {tensor_memory.LOAD_ENGINE: "ld", tensor_memory.STORE_ENGINE: "st"}
"""These have no groups: a wait is for all of their work."""
_WARP_FUNCTIONS = {
    "shuffle": "__shfl_sync",
    "shuffle_xor": "__shfl_xor_sync",
    "shuffle_up": "__shfl_up_sync",
    "shuffle_down": "__shfl_down_sync",
    "vote_any": "__any_sync",
    "vote_all": "__all_sync",
    "ballot": "__ballot_sync",
    "match_any": "__match_any_sync",
    "sync_warp": "__syncwarp",
}
_INSTRUCTIONS = {
    explicit.ARRIVE: "bar.arrive %0, %1;",
    explicit.AWAIT_LAUNCH: "griddepcontrol.wait;",
    explicit.RELEASE_LAUNCH: "griddepcontrol.launch_dependents;",
}
_ATOMICS = {
    "add": "atomicAdd",
    "max": "atomicMax",
    "min": "atomicMin",
    "bitand": "atomicAnd",
    "bitor": "atomicOr",
    "bitxor": "atomicXor",
}
_WORDS = {8: ir.UINT8, 16: ir.UINT16, 32: ir.UINT32, 64: ir.UINT64}


def emit(kernels: Sequence[ir.Kernel], arch: str, options: Options) -> str:
    return _CudaPrinter(capability_of(arch)).source(kernels)


class _CudaPrinter(Printer):
    function_prefix = "__device__ __forceinline__"
    reserved = frozenset(
        {"threadIdx", "blockIdx", "blockDim", "gridDim", "warpSize", "atomicCAS", "CUDART_VERSION", *_ATOMICS.values()}
        | {*library.FOREIGN_TYPES.values(), "TL_FUNCTION", "TL_DEVICE", "meet_twin", clamps.FENCE_MACRO}
    )
    functions: ClassVar = {**Printer.functions, **arithmetic.INTRINSICS}

    def __init__(self, capability: int) -> None:
        super().__init__()
        self.capability = capability
        self.require(ptx.SHARED_ADDRESS)

    def function(self, kernel: ir.Kernel) -> Iterator[str]:
        self.counters = offsets.unrolled_counters(kernel.body)
        self.short_counters = offsets.short_counters(kernel.body)
        self.arrays_of_words = halves.arrays_of_words(kernel.body)
        return super().function(kernel)

    def element(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> str:
        text = super().element(buffer, indices)
        is_tile = buffer.memory == ir.SHARED and indices
        if is_tile and (terms := offsets.of_swizzled(indices[0], buffer.dtype, self.counters)):
            self.require(offsets.FROM)
            array = text.removesuffix(f"[{self.expr(indices[0])}]")
            return f"tl_from({array}, {self.expr(terms[0])})[{self.expr(terms[1])}]"
        if is_tile and (terms := offsets.of_run(indices[0], self.short_counters)):
            array = text.removesuffix(f"[{self.expr(indices[0])}]")
            return f"({array} + ({self.expr(terms[0])}))[{self.expr(terms[1])}]"
        return text

    def conversions(self, dtype: ir.DType) -> str:
        return library.conversions(dtype, self.capability) or super().conversions(dtype)

    def operator(self, value: ir.Op) -> Code:
        if definition := arithmetic.instruction(value.op, value.dtype, self.capability):
            self.require(definition)
            return Code(f"tl_{value.op}({self.arguments(value.args)})")
        if value.op.startswith("ieee_div") and value.args[0] is ir.Const(1, value.dtype):
            return Code(f"{arithmetic.reciprocal(value)}({self.expr(value.args[1])})")
        if value.dtype in (ir.FLOAT16, ir.BFLOAT16):
            self.type(value.dtype)
            self.require(library.narrow_arithmetic(value.op, value.dtype))
            return Code(f"tl_{value.op}({self.arguments(value.args)})")
        # ptxas gets some clamps wrong: see clamps.py.
        if value.op in ("min", "max") and value.dtype.is_integer:
            self.require(clamps.EXTREMES)
            function = "tl_least" if value.op == "min" else "tl_greatest"
            return Code(f"{function}<{self.type(value.dtype)}>({self.arguments(value.args)})")
        if value.op == "min" and all(arg.value == 1 for arg in value.args if isinstance(arg, ir.Const)):
            self.require(clamps.FLOAT_MINIMUM)
            return Code(f"tl_fmin({self.arguments(value.args)})")
        # It gets some negations wrong too: see negations.py.
        if value.op == "checked_abs":
            self.require(negations.HIDDEN)
            return Code(f"tl_wrapping_abs<{self.type(value.dtype)}>({self.arguments(value.args)})")
        if negations.must_hide(value):
            self.require(negations.HIDDEN)
            function = "tl_hidden_long" if value.dtype.bits == 64 else "tl_hidden"
            return Code(f"{function}({super().operator(value).text})")
        if value.op == "checked_shr" and shifts.may_know_sign(value):
            self.require(shifts.HIDDEN_SIGN)
            shifted, count = map(self.expr, value.args)
            return Code(f"tl_shift_right({shifted}, {count})")
        if value.op in ("lt", "le"):
            left, right = (self.compared(value, position) for position in range(2))
            return Code(f"{left} {'<' if value.op == 'lt' else '<='} {right}", Precedence.COMPARISON)
        return super().operator(value)

    def compared(self, comparison: ir.Op, position: int) -> str:
        """An operand of `<` or `<=`, in a form from which no faulty clamp is made."""
        operand = comparison.args[position]
        if clamps.is_risky_bound(comparison, position):
            self.require(clamps.HIDDEN_ONE)
            return f"{self.operand(operand, Precedence.SUM)} * tl_one"
        if operand.dtype in (ir.INT16, ir.UINT16) and not isinstance(operand, ir.Const):
            self.require(clamps.EXTREMES)
            return f"tl_unfused<int>({self.expr(operand)})"
        return self.operand(operand, Precedence.COMPARISON)

    def cast(self, source: ir.Expr, dtype: ir.DType) -> Code:
        if isinstance(source, ir.Load) and source.buffer in self.arrays_of_words:
            self.require(halves.WIDEN)
            return Code(f"tl_widen_at({self.name(source.buffer)}, {self.expr(source.indices[0])})")
        if negations.must_hide_source(source, dtype):
            self.require(negations.HIDDEN)
            return self.narrowed(Code(f"tl_hidden({self.expr(source)})"), dtype)
        return super().cast(source, dtype)

    def signature(self) -> str:
        kernel = self.kernel
        in_common = self.tensors_in_common()
        opens_with_wait = any(isinstance(s, ir.Call) and s.operation == explicit.AWAIT_LAUNCH for s in kernel.body[:1])
        if kernel.dependent and not opens_with_wait:
            # ptxas may move loads above the wait, and `dependence.py` can check only one that comes first.
            in_common = {argument for argument in kernel.arguments if isinstance(argument, ir.Buffer)}
        parameters = []
        for argument in kernel.arguments:
            if isinstance(argument, ir.Descriptor):
                self.require(ptx.TENSOR_MAP)
                parameters.append(f"const __grid_constant__ tl_tensor_map {self.name(argument.var)}")
            else:
                parameters.append(self.parameter(argument, "" if argument in in_common else "__restrict__"))
        cluster = f"__cluster_dims__({kernel.cluster}, 1, 1) " if kernel.cluster > 1 else ""
        heading = f'extern "C" __global__ void {cluster}__launch_bounds__({self.launch_bounds()}) {kernel.name}('
        return heading + ",".join(f"\n    {parameter}" for parameter in parameters) + ")"

    def launch_bounds(self) -> str:
        kernel = self.kernel
        threads = math.prod(kernel.thread_shape)
        # setmaxnreg needs the second bound, which also stops ptxas from saving registers.
        has_roles = any(isinstance(stmt, ir.Team) and stmt.role for stmt in ir.walk(kernel.body))
        has_roles = has_roles or any(name.startswith("setmaxnreg") for name in self.called())
        # To fill a core with small blocks, it would keep so few registers that their loads wait for one another.
        if has_roles or kernel.min_blocks_per_core > 1 or threads <= ptx.WARPGROUP:
            return f"{threads}, {kernel.min_blocks_per_core}"
        # Blocks that wait for one another may count on how many are resident.
        waits = kernel.cooperative or any(isinstance(stmt, ir.While) for stmt in ir.walk(kernel.body))
        if self.capability == 90 and not waits and not any("mma" in name for name in self.called()):
            return launch_bounds.offer(threads)
        return str(threads)

    def called(self) -> set[str]:
        """The names of the kernel's operations."""
        return {stmt.operation.name for stmt in ir.walk(self.kernel.body) if isinstance(stmt, ir.Call)}

    def flat_thread(self) -> str:
        x, y, z = self.kernel.thread_shape
        terms = ["threadIdx.x"]
        if y > 1:
            terms.append(f"{x} * threadIdx.y")
        if z > 1:
            terms.append(f"{x * y} * threadIdx.z")
        return " + ".join(terms)

    def builtins(self) -> dict[ir.Var, str]:
        kernel = self.kernel
        axes = zip(kernel.blocks, kernel.grid, "xyz", strict=True)
        blocks = {var: "0" if extent is ir.ONE else f"blockIdx.{axis}" for var, extent, axis in axes}
        thread = self.flat_thread()
        warp = f"({thread}) / 32"
        if math.prod(kernel.thread_shape) % 32 == 0:
            warp = f"__shfl_sync(~0u, {warp}, 0)"  # So the compiler knows that all lanes agree on it.
        return {**blocks, kernel.grid_size: "gridDim.x", kernel.thread: thread, kernel.warp: warp}

    def memory(self, name: str) -> tuple[str, str]:
        # Swizzled tiles repeat every 1024 bytes, counted from address 0.
        return "extern __shared__ __align__(1024) char tl_memory[];", "tl_memory"

    def has_pointers(self, memory: str) -> bool:
        return memory != tensor_memory.NAME

    def declarations(self, statements: list[ir.Stmt]) -> Iterator[str]:
        yield from super().declarations(statements)
        for tile, address in self.kernel.addresses.items():
            if tile.memory == tensor_memory.NAME:
                yield f"const unsigned {self.name(tile)} = {self.expr(address)};"

    def code(self, value: ir.Expr) -> Code:
        if not isinstance(value, ir.Address) or value.buffer.memory != tensor_memory.NAME:
            return super().code(value)
        self.require(tensor_memory.CELL)
        offset = self.operand(value.indices[0] * value.buffer.dtype.bytes, Precedence.SUM)
        return Code(f"tl_cell({self.name(value.buffer.storage)} + {offset})")

    @property
    def uses_tensor_memory(self) -> bool:
        return self.kernel.memory_use.get(tensor_memory.NAME, ir.ZERO) is not ir.ZERO

    def loop(self, loop: ir.For) -> list[str]:
        # A way round a loop of products would define their accumulator too, and ptxas would then serialise them.
        if loop.is_entered and any(isinstance(stmt, ir.Wait) for stmt in loop.body):
            return [f"__builtin_assume({self.operand(loop.extent, Precedence.COMPARISON)} > 0);", *super().loop(loop)]
        return super().loop(loop)

    def move(self, stmt: ir.Move) -> str:
        if not stmt.adds:
            return super().move(stmt)
        addition = library.wide_add(stmt.dst.buffer.dtype, stmt.dst.count or 1)
        return self.call(ir.Call(addition, (stmt.dst, stmt.src)))

    def synchronisation(self, stmt: ir.Stmt) -> Iterable[str]:
        lines = self.ordering(stmt)
        if not self.uses_tensor_memory:
            return lines
        # Tensor memory is ordered by barriers only between these two fences.
        before, after = (ptx.asm(f"tcgen05.fence::{side}_thread_sync;") for side in ("before", "after"))
        if isinstance(stmt, ir.Barrier | ir.ClusterBarrier):
            return [before, *lines, after]
        return [*lines, after] if isinstance(stmt, ir.Await) and stmt.engine != "tma_load" else lines

    def ordering(self, stmt: ir.Stmt) -> Iterable[str]:
        match stmt:
            case ir.Commit(queue) if queue in _MOVERS:
                return []
            case ir.Wait(queue) if queue in _MOVERS:
                pins = self.block(tuple(map(wgmma.pin, stmt.may_settle)))
                return [ptx.asm(f"tcgen05.wait::{_MOVERS[queue]}.sync.aligned;"), *pins]
            case ir.Fence(tensor_memory.FENCE):
                return [ptx.asm("tcgen05.fence::before_thread_sync;")]
            case ir.Signal(channel, slot=slot) if tcgen05.ENGINE in (channel.sender, stmt.after):
                mask = 0b11 if channel.remote else 0 if stmt.rank is None else 1 << ir.as_ints([stmt.rank])[0]
                commit = tcgen05.commit(tcgen05.is_paired(self.kernel.body), mask)
                self.require(commit.definition)
                return [f"{commit.name}({self.barrier(channel, slot)});"]
            case ir.Barrier(None):
                return ["__syncthreads();"]
            case ir.Barrier(ir.Expr() as number, None):
                return [ptx.asm("bar.sync %0;", (), [self.register(number)])]
            case ir.Barrier(ir.Expr() as number, ir.Expr() as count):
                return [ptx.asm("bar.sync %0, %1;", (), [self.register(number), self.register(count)])]
            case ir.ClusterBarrier(arrives=False):
                return [ptx.asm("barrier.cluster.wait;")]
            case ir.ClusterBarrier(waits=False):
                return [ptx.asm("barrier.cluster.arrive;" if stmt.publishes else "barrier.cluster.arrive.relaxed;")]
            case ir.ClusterBarrier():
                self.require(library.CLUSTER_BARRIER)
                return ["meet_twin();"]
            case ir.Commit(queue):
                return [ptx.asm(_QUEUES[queue][0])]
            case ir.Wait("tma_store", pending, until_stored=True):
                return [ptx.asm(f"cp.async.bulk.wait_group {pending};")]
            case ir.Wait(queue, pending):
                before, after = accumulators.around_wait(stmt, self.kernel)
                return [*self.block(before), ptx.asm(_QUEUES[queue][1].format(pending)), *self.block(after)]
            case ir.Fence("async_proxy"):
                scope = "cluster" if explicit.STORE_IN_BLOCK.name in self.called() else "cta"
                return [ptx.asm(f"fence.proxy.async.shared::{scope};")]
            case ir.Open(channels):
                self.require(library.MBARRIERS)
                opened = (line for channel in channels for line in self.opening(channel))
                return [*opened, ptx.asm("fence.mbarrier_init.release.cluster;")]
            case ir.Await(channel, slot, phase) if self.hands_over_stores(channel):
                self.require(library.AWAIT_BLOCKS)
                return [f"tl_await_blocks({self.barrier(channel, slot)}, {self.expr(phase)});"]
            case explicit.Expect(channel, slot, announced, in_first_block=True):
                self.require(library.EXPECT_BYTES_IN_FIRST_BLOCK)
                return [f"tl_expect_in_first({self.barrier(channel, slot)}, {self.expr(announced)});"]
            case explicit.Expect(channel, slot, announced):
                self.require(library.EXPECT_BYTES)
                return [f"tl_expect({self.barrier(channel, slot)}, {self.expr(announced)});"]
            case ir.Signal(channel) if channel.counts or stmt.after:
                return [self.threads_arrival(stmt)]
            case ir.Await(channel, slot, phase):
                return [f"tl_await({self.barrier(channel, slot)}, {self.expr(phase)});"]
            case ir.Signal(channel, _, size, _, slot, ir.Expr()) if channel.sender == "tma_load":
                self.require(library.EXPECT_IN_FIRST_BLOCK)
                return [f"tl_arrive_expecting_in_first({self.barrier(channel, slot)}, {size});"]
            case ir.Signal(channel, _, size, _, slot) if channel.sender == "tma_load":
                return [f"tl_arrive_expecting({self.barrier(channel, slot)}, {size});"]
            case ir.Signal():
                return ["__syncwarp();", self.arrival(stmt)]
        raise CompilerBug(f"CUDA cannot print `{stmt}`", stmt.span)

    def register(self, value: ir.Expr) -> str:
        """An operand of inline assembly."""
        return f'"r"({self.expr(ir.cast(value, ir.INT32))})'

    def opening(self, channel: ir.Channel) -> list[str]:
        first = self.barrier(channel, ir.ZERO)
        if len(set(channel.counts)) > 1:
            return [f"tl_open({first} + {slot}, {count});" for slot, count in enumerate(channel.counts)]
        loop = f"for (int tl_slot = 0; tl_slot < {channel.ring.slots}; ++tl_slot)"
        return [f"{loop} tl_open({first} + tl_slot, {channel.arrivals});"]

    def hands_over_stores(self, channel: ir.Channel) -> bool:
        """Whether a thread of another block may signal it after storing something that this block then reads."""
        body = self.kernel.body
        signals = (stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Signal) and stmt.channel is channel)
        if self.kernel.cluster == 1 or all(signal.rank is None for signal in signals):
            return False
        exchanged = any(buffer.memory == ir.GLOBAL for buffer in ir.writes(body) & ir.reads(body))
        return exchanged or not self.called().isdisjoint((explicit.STORE_IN_BLOCK.name, ir.operations.EXTERN.name))

    def threads_arrival(self, signal: ir.Signal) -> str:
        """On an author's channel, and after its own copies, every thread arrives."""
        barrier = self.barrier(signal.channel, signal.slot)
        if signal.after:
            self.require(library.ARRIVE_AFTER_COPIES)
            return f"tl_arrive_after_copies({barrier});"
        if signal.rank is None:
            return f"tl_arrive({barrier});"
        publishes = self.hands_over_stores(signal.channel)
        self.require(library.PUBLISH_AT_BLOCK if publishes else library.ARRIVE_AT_BLOCK)
        return f"{'tl_publish_at' if publishes else 'tl_arrive_at'}({barrier}, {self.expr(signal.rank)});"

    def arrival(self, signal: ir.Signal) -> str:
        """One lane arrives for its warp. On a remote channel, lane n arrives in block n of the cluster."""
        also = "" if signal.when is ir.TRUE else f" && {self.operand(signal.when, Precedence.AND)}"
        barrier = self.barrier(signal.channel, signal.slot)
        if signal.rank is not None:
            self.require(library.ARRIVE_AT_BLOCK)
            return f"if (threadIdx.x % 32 == 0{also}) tl_arrive_at({barrier}, {self.expr(signal.rank)});"
        if not signal.channel.remote:
            return f"if (threadIdx.x % 32 == 0{also}) tl_arrive({barrier});"
        self.require(library.ARRIVE_AT_BLOCK)
        return f"if (threadIdx.x % 32 < {self.kernel.cluster}{also}) tl_arrive_at({barrier}, threadIdx.x % 32);"

    def barrier(self, channel: ir.Channel, slot: ir.Expr) -> str:
        """The address of a slot's mbarrier."""
        assert channel.state is not None
        return self.expr(ir.Address(channel.state, (slot,)))

    def atomic(self, stmt: ir.Atomic) -> str:
        access = self.relaxed_atomic(stmt)
        if stmt.order == "relaxed":
            return access
        self.require(library.ORDERED)
        releases = "false" if stmt.order == "acquire" else "true"
        acquires = "false" if stmt.order == "release" else "true"
        is_total = "true" if stmt.order == "seq_cst" else "false"
        return f"tl_ordered<{releases}, {acquires}, {is_total}>([&] {{ return {access}; }})"

    def relaxed_atomic(self, stmt: ir.Atomic) -> str:
        op = stmt.op
        dtype = stmt.buffer.dtype
        target = self.expr(ir.Address(stmt.buffer, stmt.indices))
        value = self.expr(stmt.value)
        if op in ("load", "store"):
            word = _WORDS[dtype.bits]
            self.require(portable.BITS_AS)
            cell = f"*(volatile {self.type(word)}*){target}"
            if op == "store":
                return f"({cell} = {self.bits_as(value, dtype, word)}, 0)"
            return f"tl_bits_as<{self.type(dtype)}, {self.type(word)}>({cell})"
        if op == "cas":
            return self.swapping_atomic(stmt, "atomicCAS")
        if op == "exchange":
            word = _WORDS[dtype.bits]
            return self.bits_as(
                f"atomicExch(({self.type(word)}*){target}, {self.bits_as(value, dtype, word)})", word, dtype
            )
        if dtype == ir.INT64 and op not in ("max", "min"):  # CUDA has these only for unsigned words.
            return f"(long long){_ATOMICS[op]}((unsigned long long*){target}, (unsigned long long)({value}))"
        if dtype.bits >= 32 and (dtype.is_integer or op == "add"):
            return f"{_ATOMICS[op]}({target}, {value})"
        if op == "add" and (dtype == ir.FLOAT16 or (dtype == ir.BFLOAT16 and self.capability >= 90)):
            self.type(dtype)
            self.require(library.half_add(dtype))
            return f"tl_atomic_add({target}, {value})"
        if dtype.bits <= 16:  # A whole word might pass the tensor's end.
            self.require(library.SWAP_HALF)
            return self.swapping_atomic(stmt, "tl_swap_half", ir.UINT16)
        return self.swapping_atomic(stmt, "atomicCAS")

    def thread_operation(self, call: ir.Call) -> str:
        operation = call.operation
        args = call.args
        if operation.name in _WARP_FUNCTIONS:
            *rest, mask = args
            assert isinstance(mask, ir.Expr)
            return f"{_WARP_FUNCTIONS[operation.name]}({self.arguments([ir.cast(mask, ir.UINT32), *rest])})"
        if operation == ir.operations.ACTIVE_MASK:
            return "__activemask()"
        if operation == ir.operations.SYNC_GRID:
            self.require(library.GRID_COUNTER, library.SYNC_GRID)
            return "tl_sync_grid(tl_grid_counter())"
        if operation == ir.operations.ASSERT and isinstance(args[0], ir.Expr):
            return f"if ({self.expr(ir.negate(args[0]))}) {self.print(['Assertion failed: ', *args[1:]])}, __trap()"
        if operation == ir.operations.EXTERN:
            return self.foreign_call(call)
        if operation in _INSTRUCTIONS:
            registers = [self.register(arg) for arg in args if isinstance(arg, ir.Expr)]
            return ptx.asm(_INSTRUCTIONS[operation], (), registers).removesuffix(";")
        if operation == explicit.PIN_REGISTERS and isinstance(args[0], ir.Address):
            array = args[0].buffer
            return self.call(wgmma.pin(ir.Address(array, args[0].indices, "rw", math.prod(array.dims))))
        if operation == explicit.SEND_TO_BLOCK and isinstance(args[2], ir.Expr):
            self.require(portable.BITS_AS, library.send_to_block(args[2].dtype.bits))
            bits = self.bits_as(self.expr(args[2]), args[2].dtype, _WORDS[args[2].dtype.bits])
            return f"tl_send({self.arguments(args[:2])}, {bits}, {self.arguments(args[3:])})"
        if operation == explicit.STORE_IN_BLOCK:
            self.require(library.IN_BLOCK)
            return f"*tl_in_block({self.arguments(args[:2])}) = {self.arguments(args[2:])}"
        return super().thread_operation(call)

    def foreign_call(self, call: ir.Call) -> str:
        """The author's CUDA knows narrow floats by their names in the toolkit's headers."""
        if "cutlass::" in self.kernel.prelude:
            self.require("#include <cutlass/cutlass.h>")
        self.require(library.FOREIGN_HEADERS, portable.BITS_AS)

        def argument(arg: ir.Expr | str) -> str:
            text = self.arguments([arg])
            if isinstance(arg, ir.Address):
                return f"({library.FOREIGN_TYPES.get(arg.buffer.dtype) or self.type(arg.buffer.dtype)}*){text}"
            foreign = isinstance(arg, ir.Expr) and library.FOREIGN_TYPES.get(arg.dtype)
            return f"tl_bits_as<{foreign}>({text})" if foreign else text

        text = f"{call.args[0]}({', '.join(map(argument, call.args[1:]))})"
        if call.result is not None and (foreign := library.FOREIGN_TYPES.get(call.result.dtype)):
            return f"tl_bits_as<{self.type(call.result.dtype)}, {foreign}>({text})"
        return text
