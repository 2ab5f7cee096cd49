"""Gives every access one index into a flat buffer, and the bounds tests that cannot be proven away.

Needs per-thread code, and addresses. Applies each tile's layout and each ring's slot. Outside a buffer, a load gives
the padding and a store does nothing. Elements of 4 bits become halves of bytes.

    Y[i, j] = X[i, j + 1]      ->      if i < m: Y[i * 64 + j] = X[i * 64 + j + 1] if j + 1 < 64 else 0

`facts` are the conditions that hold where a statement or expression stands, which the prover may use.
"""

from __future__ import annotations

import dataclasses
import math

from tilelang_core import ir
from tilelang_core.analysis import addressing, buffer_sizes, dataflow
from tilelang_core.ir import pipes
from tilelang_core.passes.common import on_chip
from tilelang_core.passes.common.on_chip import Facts
from tilelang_core.passes.context import Context
from tilelang_core.passes.lower import roles


def flatten(ctx: Context, body: ir.Block) -> ir.Launch:
    flattener = _Flattener(ctx)
    body = flattener.block(body, ())
    addresses = dict(ctx.launch.allocation.addresses)
    addresses |= {flat: addresses[old] for old, flat in flattener.flats.items() if old in addresses}
    allocation = dataclasses.replace(ctx.launch.allocation, addresses=addresses)
    return dataclasses.replace(ctx.launch, body=body, allocation=allocation)


class _Flattener:
    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.flats: dict[ir.Buffer, ir.Buffer] = {}
        """The flat form of each storage."""
        self.views: dict[tuple[ir.Buffer, ir.DType], ir.Buffer] = {}
        """Those as other types."""
        self.done: dict[tuple[ir.Expr, Facts], ir.Expr] = {}
        self.indices = {ctx.launch.thread, *ctx.launch.blocks, *dataflow.bound_in(ctx.launch.body)}

    def flat(self, buffer: ir.Buffer, dtype: ir.DType) -> ir.Buffer:
        """The flat form of a buffer's storage, with elements of `dtype`."""
        storage = buffer.storage
        if storage not in self.flats:
            self.flats[storage] = self.flat_storage(storage)
        whole = self.flats[storage]
        if dtype == whole.dtype and len(whole.shape) == 1:
            return whole
        if (storage, dtype) not in self.views:
            size = ir.ceildiv(whole.size * whole.dtype.bits, dtype.bits)
            self.views[storage, dtype] = dataclasses.replace(whole, shape=(size,), dtype=dtype, base=whole.storage)
        return self.views[storage, dtype]

    def flat_storage(self, storage: ir.Buffer) -> ir.Buffer:
        ctx = self.ctx
        dtype = ir.UINT8 if storage.dtype.bits < 8 else storage.dtype
        if storage.memory == ir.GLOBAL:
            argument = storage if storage.pointer is None else None
            return dataclasses.replace(storage, shape=(ir.ZERO,), dtype=dtype, strides=None, base=argument)
        if storage in ctx.launch.allocation.addresses:
            if len(storage.shape) == 1 and dtype == storage.dtype and not storage.ring:
                return storage
            size = buffer_sizes.total_bytes(ctx, storage) // dtype.bytes
            return dataclasses.replace(storage, shape=(size,), dtype=dtype, strides=None, layout=None, ring=None)
        own = storage.registers if storage.memory == ir.FRAGMENT else storage
        if not own.shape and dtype == storage.dtype:
            return own
        size = ir.ceildiv(own.size * storage.dtype.bits, dtype.bits)
        return ir.Buffer(storage.name, (size,), dtype, ir.LOCAL, span=storage.span, scratch=storage.scratch)

    def position(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], facts: Facts) -> ir.Expr:
        """How many elements from the start of its storage an element is."""
        ctx = self.ctx
        position = self.expr(addressing.swizzled(ctx, buffer, addressing.offset(ctx, buffer, indices)), facts)
        if buffer.ring:
            slot_elements = buffer_sizes.slot_bytes(ctx, buffer.storage) * 8 // buffer.dtype.bits
            position = roles.slot_of(buffer) * slot_elements + position
        return position

    def element(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], facts: Facts) -> ir.Load:
        """The flat element, or the byte that holds it."""
        if not buffer.shape and buffer.memory == ir.LOCAL and buffer.base is None and buffer.dtype.bits >= 8:
            return buffer[()]
        position = self.position(buffer, indices, facts)
        if buffer.dtype.bits < 8:
            return self.flat(buffer, ir.UINT8)[position // 2]
        return self.flat(buffer, buffer.dtype)[position]

    def guard(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], facts: Facts) -> ir.Expr:
        """Whether the element exists."""
        return self.expr(addressing.in_bounds(self.ctx, buffer, indices, facts), facts)

    def padding(self, buffer: ir.Buffer) -> ir.Expr:
        value = self.ctx.launch.safe_value(buffer)
        return ir.Const(0, buffer.dtype) if value is None else ir.cast(self.expr(value, ()), buffer.dtype)

    def expr(self, value: ir.Expr, facts: Facts) -> ir.Expr:
        if isinstance(value, ir.Const | ir.Var):
            return value
        if (value, facts) not in self.done:
            self.done[value, facts] = self.translate(value, facts)
        return self.done[value, facts]

    def translate(self, value: ir.Expr, facts: Facts) -> ir.Expr:
        match value:
            case ir.Load(buffer, indices):
                loaded: ir.Expr = self.element(buffer, indices, facts)
                if buffer.dtype.bits < 8:
                    nibble = ir.binary("shr", loaded, self.nibble_shift(buffer, indices, facts))
                    loaded = ir.apply("reinterpret", ir.cast(nibble, ir.UINT4), dtype=buffer.dtype)
                guard = self.guard(buffer, indices, facts)
                return loaded if guard is ir.TRUE else ir.select(guard, loaded, self.padding(buffer))
            case ir.Address(buffer, indices):
                element = self.element(buffer, indices, facts)
                count = value.count and value.count * buffer.dtype.bits // element.dtype.bits
                return ir.Address(element.buffer, element.indices, value.mode, count)
            case ir.Op("select", (test, chosen, otherwise)):
                test = self.possible(test, facts)
                arms = (
                    self.expr(chosen, on_chip.assuming(facts, test)),
                    self.expr(otherwise, on_chip.assuming(facts, test, holds=False)),
                )
                return ir.select(self.expr(test, facts), *arms)
            case ir.Op(op, args):
                return ir.apply(op, *(self.expr(arg, facts) for arg in args), dtype=value.dtype)
        return value

    def nibble_shift(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], facts: Facts) -> ir.Expr:
        return ir.cast(self.position(buffer, indices, facts) % 2 * 4, ir.UINT8)

    def unproven(self, condition: ir.Expr, facts: Facts) -> ir.Expr:
        """`condition` without the terms that are known to hold."""
        return ir.all_of([term for term in dataflow.conjuncts(condition) if not self.ctx.prover.proves(term, facts)])

    def possible(self, condition: ir.Expr, facts: Facts) -> ir.Expr:
        """`condition` without the alternatives that are known to fail, such as the far edge of a band."""
        if not isinstance(condition, ir.Op) or condition.op != "or" or ir.loads_in(condition):
            return condition
        terms = (self.possible(term, facts) for term in condition.args)
        return ir.apply("or", *(ir.FALSE if self.ctx.prover.proves(ir.negate(t), facts) else t for t in terms))

    def block(self, block: ir.Block, facts: Facts) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            result += ir.located(self.statement(stmt, facts), stmt)
            if (promise := self.promise(stmt)) is not None:
                facts = on_chip.assuming(facts, promise)
        return tuple(result)

    def promise(self, stmt: ir.Stmt) -> ir.Expr | None:
        """What the author says of an index. A promise about sizes alone is left to the guards, which test it."""
        if not isinstance(stmt, ir.Call) or stmt.operation != ir.operations.ASSUME:
            return None
        (condition,) = stmt.args
        assert isinstance(condition, ir.Expr)
        return ir.all_of(term for term in dataflow.conjuncts(condition) if ir.vars_in(term) & self.indices)

    def statement(self, stmt: ir.Stmt, facts: Facts) -> ir.Block:
        match stmt:
            case ir.Step(body):
                return self.block(body, facts)
            case ir.Team(first, count) if self.ctx.launch.by_hand:
                # A role's condition may name its warps by now, and its indices still name threads.
                thread = self.ctx.launch.thread
                facts = on_chip.assuming(facts, ir.all_of([thread >= first, thread < first + count]))
            case ir.If(condition, then, otherwise):
                test = self.unproven(condition, facts)
                return ir.when(
                    self.expr(test, facts),
                    self.block(then, on_chip.assuming(facts, test)),
                    self.block(otherwise, on_chip.assuming(facts, test, holds=False)),
                )
            case ir.Store(buffer, indices, value):
                exists = self.guard(buffer, indices, facts)
                return ir.when(exists, self.store(buffer, indices, self.expr(value, facts), facts))
            case ir.Atomic():
                return self.atomic(stmt, facts)
            case ir.Move():
                return self.move(stmt, facts)
            case ir.Call(_, args):
                tests = [arg for arg in args if isinstance(arg, ir.Op) and arg.dtype == ir.BOOL]
                stmt = ir.substitute(stmt, {test: self.unproven(test, facts) for test in tests})
            case ir.Signal() | ir.Await():
                stmt = dataclasses.replace(stmt, buffers=())
        stmt = pipes.map_operands(stmt, lambda operand: self.expr(operand, facts))
        return (ir.map_blocks(stmt, lambda nested: self.block(nested, facts)),)

    def store(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], value: ir.Expr, facts: Facts) -> ir.Block:
        element = self.element(buffer, indices, facts)
        if buffer.dtype.bits >= 8:
            return (ir.Store(element.buffer, element.indices, value),)
        shift = self.nibble_shift(buffer, indices, facts)
        nibble = ir.Var("nibble", ir.UINT8)
        bits = ir.cast(ir.apply("reinterpret", value, dtype=ir.UINT4), ir.UINT8)
        let = ir.Let(nibble, ir.binary("shl", bits, shift))
        other_half = ir.apply("bitnot", ir.binary("shl", 0xF, shift))
        if buffer.memory == ir.LOCAL:
            byte = ir.binary("bitor", ir.binary("bitand", element, other_half), nibble)
            return let, ir.Store(element.buffer, element.indices, byte)
        # Another thread may be storing the other half of the byte.
        clear = ir.Atomic("bitand", element.buffer, element.indices, other_half)
        return let, clear, ir.Atomic("bitor", element.buffer, element.indices, nibble)

    def atomic(self, stmt: ir.Atomic, facts: Facts) -> ir.Block:
        """Outside its buffer, it does nothing and returns zero."""
        element = self.element(stmt.buffer, stmt.indices, facts)
        exists = self.guard(stmt.buffer, stmt.indices, facts)
        value = self.expr(stmt.value, facts)
        expected = None if stmt.expected is None else self.expr(stmt.expected, facts)
        flat = dataclasses.replace(stmt, buffer=element.buffer, indices=element.indices, value=value, expected=expected)
        if stmt.result is None or exists is ir.TRUE:
            return ir.when(exists, [flat])
        old = ir.Var("old", element.dtype)
        result = ir.Buffer(stmt.result.name, (), element.dtype, ir.LOCAL)
        update = (dataclasses.replace(flat, result=old), ir.Store(result, (), old))
        otherwise = (ir.Store(result, (), ir.Const(0, result.dtype)),)
        return ir.If(exists, update, otherwise), ir.Let(stmt.result, result[()])

    def move(self, move: ir.Move, facts: Facts) -> ir.Block:
        """A vector is moved whole where both ends exist whole, and otherwise one element at a time."""
        ctx = self.ctx
        dst = move.dst
        src = move.src
        count = dst.count or 1

        def shifted(address: ir.Address, by: ir.Expr | int) -> tuple[ir.Expr, ...]:
            axis = _vector_axis(ctx, address.buffer)
            return (*address.indices[:axis], address.indices[axis] + by, *address.indices[axis + 1 :])

        def is_whole_or_absent(address: ir.Address) -> bool:
            axis = _vector_axis(ctx, address.buffer)
            return addressing.is_whole_or_absent(ctx, address.buffer, address.indices, axis, count, facts)

        def exists(address: ir.Address) -> ir.Expr:
            ends = [address.indices]
            if not is_whole_or_absent(address):
                ends.append(shifted(address, count - 1))
            tests: list[ir.Expr] = []
            for end in ends:
                tests += dataflow.conjuncts(self.guard(address.buffer, end, facts))
            return ir.all_of(tests)

        def move_element(e: ir.Expr) -> ir.Block:
            # If neither is ever cut, then wherever the destination exists it is the source that does not.
            is_padding = is_whole_or_absent(src) and is_whole_or_absent(dst)
            value = self.padding(src.buffer) if is_padding else src.buffer[shifted(src, e)]
            if move.adds:
                return self.statement(ir.Atomic("add", dst.buffer, shifted(dst, e), value), facts)
            return self.statement(ir.Store(dst.buffer, shifted(dst, e), value), facts)

        wide = dataclasses.replace(move, dst=self.address(dst, facts), src=self.address(src, facts))
        both_exist = ir.all_of([exists(dst), exists(src)])
        if both_exist is ir.TRUE or (exists(src) is ir.TRUE and is_whole_or_absent(dst)):
            return ir.when(both_exist, [wide])
        return ir.when(both_exist, [wide], ctx.repeat("e", count, move_element))

    def address(self, address: ir.Address, facts: Facts) -> ir.Address:
        flat = self.expr(address, facts)
        assert isinstance(flat, ir.Address)
        return flat


def _vector_axis(ctx: Context, buffer: ir.Buffer) -> int:
    """The dimension along which neighbours are adjacent."""
    if layout := addressing.arrangement(ctx, buffer):
        return max(range(len(buffer.shape)), key=lambda axis: layout.run("address", axis))
    adjacent = (axis for axis, step in enumerate(buffer.steps) if step is ir.ONE)
    return max(adjacent, key=lambda axis: ir.as_int(buffer.shape[axis]) or math.inf, default=len(buffer.shape) - 1)
