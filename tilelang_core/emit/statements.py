"""The half of `Printer` that spells statements and kernels.

It needs kernels that meet the contract of the last stage: flat code for one thread. It leaves one source text:

    <heading>
    #define TL_FUNCTION <function_prefix>
    <what was given to require()>
    <the authors' preludes>
    <signature()> {
      <declarations()>
      <statement(), for each in the body>
    }
"""

from __future__ import annotations

import abc
import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Literal

from tilelang_core import ir
from tilelang_core.emit import library, philox
from tilelang_core.emit.code import Precedence
from tilelang_core.emit.expressions import ExpressionPrinter
from tilelang_core.emit.lines import comment
from tilelang_core.emit.names import Names, unmarked
from tilelang_core.errors import CompilerBug, TileLangError, UnsupportedError

_ARRAY_ALIGNMENT = 16
"""A thread's arrays are the ends of `Move` statements, of which the widest has so many bytes."""
_SPILLED_BITS = 512 * 32
"""No chip gives a thread 512 registers, so a larger array is in memory whatever we do."""
_SHORT_LOOP = 16
"""Unrolling so few iterations is cheap, even over such an array."""
_MEETINGS = (ir.operations.SYNC_WARP, ir.operations.SYNC_GRID, ir.operations.EXTERN)
"""The calls in which threads may wait for one another."""


class Printer(ExpressionPrinter, abc.ABC):
    """Prints lowered kernels in a dialect of C or C++.

    A plugin subclasses it, and returns `MyPrinter().source(kernels)` from `tilelang_emit`. It sets the class
    attributes where its language differs, and writes `signature`, `builtins` and `synchronisation`. A chip with lanes
    also needs `memory`, `atomic` and `thread_operation`. Any other method can be overridden too.
    """

    heading: ClassVar[str] = ""
    """What the source starts with, such as includes and pragmas."""

    function_prefix: ClassVar[str] = "static inline"
    """What declares a helper function. The macro `TL_FUNCTION` stands for it."""

    reserved: ClassVar[frozenset[str]] = frozenset()
    """Words that no variable may be named, besides the keywords of C++ and the words that the kernel's text uses."""

    kernel: ir.Kernel
    """The one being printed."""

    _written: set[ir.Buffer]
    _used: set[ir.Var]
    _last_comment = ""

    # What a plugin writes

    @abc.abstractmethod
    def signature(self) -> str:
        """The heading of `self.kernel`, up to the brace. It takes `kernel.arguments` in order: see `parameter`."""

    @abc.abstractmethod
    def builtins(self) -> dict[ir.Var, str]:
        """An expression for each of the kernel's `blocks`, and for its `grid_size`, `thread` and `warp`."""

    @abc.abstractmethod
    def synchronisation(self, stmt: ir.Stmt) -> Iterable[str]:
        """The lines of a `Barrier`, and of the statements that the chip's engines bring.

        Those are `Commit`, `Wait`, `Fence`, `Open`, `Signal`, `Await` and `ClusterBarrier`. A barrier also orders the
        block's accesses to global memory, unless it is among `before_global_writes()`.
        """

    def memory(self, name: str) -> tuple[str, str]:
        """The declaration of an on-chip memory, and an expression that points to its first byte.

        `kernel.memory_use[name]` is its size, and the chip's `Memory.alignment` its alignment.
        """
        raise UnsupportedError(f"this target's printer cannot declare {name} memory")

    def atomic(self, stmt: ir.Atomic) -> str:
        """An expression that does it and gives the old value. `swapping_atomic` serves where there is no instruction.

        It must honour `stmt.order`, unless `atomic_fence` does.
        """
        raise UnsupportedError("this target's printer has no atomics")

    def atomic_fence(self, stmt: ir.Atomic, side: Literal["release", "acquire"]) -> Iterable[str]:
        """The lines before an atomic that releases, or after one that acquires. By default there are none."""
        return ()

    def thread_operation(self, call: ir.Call) -> str:
        """An expression for one of `Chip.operations`: a shuffle, a vote or an assertion, for example.

        The default prints `EXTERN` as a plain call, and makes `MATCH_ANY` and `ACTIVE_MASK` of ballots.
        """
        if call.operation == ir.operations.EXTERN:
            name, *args = call.args
            return f"{name}({self.arguments(args)})"
        if call.operation == ir.operations.ACTIVE_MASK:
            return self._ballot(ir.TRUE, ir.Const(ir.UINT32.largest, ir.UINT32))
        if call.operation == ir.operations.MATCH_ANY:
            return self._match(*(arg for arg in call.args if isinstance(arg, ir.Expr)))
        raise UnsupportedError(f"this target's printer has no {call.operation.name}", call.span)

    def _ballot(self, holds: ir.Expr, mask: ir.Expr) -> str:
        return self.thread_operation(ir.Call(ir.operations.BALLOT, (holds, mask), ir.Var("lanes", mask.dtype)))

    def _match(self, word: ir.Expr, mask: ir.Expr) -> str:
        kernel_names, self._names = self._names, Names(())
        ballot = self._ballot(ir.Var("is_set", ir.BOOL), ir.Var("mask", mask.dtype))
        self._names = kernel_names
        name = f"tl_match_{word.dtype}_{mask.dtype}"
        self.require(library.match_by_ballots(name, self.type(word.dtype), self.type(mask.dtype), ballot))
        return f"{name}({self.arguments([word, mask])})"

    # Kernels

    def source(self, kernels: Sequence[ir.Kernel]) -> str:
        """The whole text: the heading, the helpers that were required, and a function for each kernel."""
        preludes = dict.fromkeys(kernel.prelude for kernel in kernels if kernel.prelude)
        functions = [unmarked("\n".join(self.function(kernel)), "\n".join(preludes)) for kernel in kernels]
        parts = [f"#define TL_FUNCTION {self.function_prefix}", *self._definitions, *preludes, *functions]
        text = "\n\n".join(parts) + "\n"
        return f"{self.heading}\n{text}" if self.heading else text

    def function(self, kernel: ir.Kernel) -> Iterator[str]:
        """The lines of one kernel. Extend it to add a host function that launches it."""
        statements = list(ir.walk(kernel.body))
        self.kernel = kernel
        self._written = {*ir.writes(kernel.body), *kernel.stored_by_engines}
        self._used = set(ir.vars_in(*statements))
        self._names = Names(self._taken_words(statements), marked=True)
        self._last_comment = ""
        yield from self._comment_for(next((stmt for stmt in statements if stmt.span), None))
        yield f"{self.signature()} {{"
        yield from _indent([*self.declarations(statements), *self.block(kernel.body)])
        yield "}"

    def _taken_words(self, statements: list[ir.Stmt]) -> list[str]:
        words = [*self.reserved, *self.functions.values(), self.kernel.name, "printf"]
        for stmt in statements:
            if isinstance(stmt, ir.Call):
                words.append(stmt.operation.name)
                if stmt.operation == ir.operations.EXTERN:
                    words += re.findall(r"\w+", str(stmt.args[0]))
        return words

    def parameter(self, argument: ir.Buffer | ir.Var, qualifier: str = "") -> str:
        """Declares a kernel's argument. A tensor is a pointer with `qualifier`, and `const` unless it is written."""
        if isinstance(argument, ir.Var):
            return f"{self.type(argument.dtype)} {self.name(argument)}"
        words = [] if argument in self._written else ["const"]
        words.append(self.pointer_to(self.stored_type(argument), argument.memory))
        if qualifier:
            words.append(qualifier)
        return " ".join([*words, self.name(argument)])

    def declarations(self, statements: list[ir.Stmt]) -> Iterator[str]:
        """The lines that open a kernel with these statements: indices, on-chip buffers and a thread's variables."""
        used = ir.vars_in(*statements)
        for var, text in self.builtins().items():
            if var in used:
                yield f"const {self.type(var.dtype)} {self.name(var)} = {text};"
        yield from self._on_chip_buffers()
        buffers = (part.storage for part in ir.parts(*statements) if isinstance(part, ir.Buffer))
        for buffer in dict.fromkeys(buffers):
            if buffer.memory == ir.LOCAL:
                yield self.local(buffer)
        if any(isinstance(stmt, ir.Call) and stmt.operation in philox.OPERATIONS for stmt in statements):
            yield philox.declaration(self)

    def _on_chip_buffers(self) -> Iterator[str]:
        starts = {}
        addresses = {buffer: at for buffer, at in self.kernel.addresses.items() if self.has_pointers(buffer.memory)}
        for memory in dict.fromkeys(buffer.memory for buffer in addresses):
            declaration, starts[memory] = self.memory(memory)
            yield declaration
        for buffer, address in addresses.items():
            pointer = self.pointer_type(buffer)
            start = f"{starts[buffer.memory]} + {self.operand(address, Precedence.SUM)}"
            yield f"{pointer} const {self.name(buffer)} = ({pointer})({start});"

    def has_pointers(self, memory: str) -> bool:
        """Whether `memory` serves it. If not, declare its buffers in `declarations`, and spell addresses in `code`."""
        return True

    def local(self, buffer: ir.Buffer) -> str:
        """Declares a thread's own array or variable, which starts as zeros."""
        declared = f"{self.type(buffer.dtype)} {self.name(buffer)}"
        if buffer.shape:
            declared = f"{self.aligned(_ARRAY_ALIGNMENT)} {declared}[{max(1, buffer.dims[0])}]"
        return f"{declared} = {{0}};" if self.language == "C" else f"{declared} = {{}};"

    def aligned(self, size: int) -> str:
        """What goes before a declaration to align it to `size` bytes: `alignas`, or in C the attribute `aligned`."""
        return f"__attribute__((aligned({size})))" if self.language == "C" else f"alignas({size})"

    # Statements

    def block(self, block: ir.Block) -> list[str]:
        """The lines of some statements, with comments that name their Python lines."""
        lines: list[str] = []
        for stmt in block:
            lines += self._comment_for(stmt)
            try:
                lines += self.statement(stmt)
            except TileLangError as error:
                error.span = error.span or stmt.span
                raise
        for stmt in block:
            for var in ir.bound_by(stmt):
                self._names.release(var)
        return lines

    def _comment_for(self, stmt: ir.Stmt | None) -> list[str]:
        """Names the statement's Python line, unless the text is there already."""
        if stmt is None or stmt.span is None or comment(stmt.span) == self._last_comment:
            return []
        self._last_comment = comment(stmt.span)
        return [self._last_comment]

    def braced(self, heading: str, block: ir.Block) -> list[str]:
        """The lines of `heading { block }`."""
        return [f"{heading} {{", *_indent(self.block(block)), "}"]

    def bind(self, var: ir.Var | None, text: str) -> list[str]:
        """The line that evaluates the expression `text`, and declares `var` with its value if there is one."""
        if var is None:
            return [f"{text};"]
        return [f"{self.type(var.dtype)} const {self.name(var)} = {text};"]

    def statement(self, stmt: ir.Stmt) -> Iterable[str]:
        """The lines of any statement, by way of `loop`, `move`, `atomic`, `call` and `synchronisation`."""
        match stmt:
            case ir.Let(var, value):
                return self.bind(var, self.expr(value))
            case ir.Store(buffer, indices, value):
                return [f"{self.element(buffer, indices)} = {self.expr(value)};"]
            case ir.Move():
                return [f"{self.move(stmt)};"]
            case ir.If(condition, then, otherwise):
                lines = self.braced(f"if ({self.expr(condition)})", then)
                return [*lines[:-1], *self.braced("} else", otherwise)] if otherwise else lines
            case ir.For():
                return self.loop(stmt)
            case ir.While(condition, body):
                return self.braced(f"while ({self.expr(condition)})", body)
            case ir.Jump(kind):
                return [f"{kind};"]
            case ir.Team(_, _, body, role):
                return [f"// {role}", *self.block(body)] if role else self.block(body)
            case ir.Atomic():
                before = [] if stmt.order in ("relaxed", "acquire") else list(self.atomic_fence(stmt, "release"))
                after = [] if stmt.order in ("relaxed", "release") else list(self.atomic_fence(stmt, "acquire"))
                return [*before, *self.bind(stmt.result, self.atomic(stmt)), *after]
            case ir.Call(operation) if operation == ir.operations.ASSUME:
                return []
            case ir.Call(operation, args, result) if operation == ir.operations.EXTERN and result not in self._used:
                # Authors give a type to functions that return nothing, too.
                return self.bind(None, self.call(ir.Call(operation, args, span=stmt.span)))
            case ir.Call():
                return self.bind(stmt.result, self.call(stmt))
        return self.synchronisation(stmt)

    def loop(self, loop: ir.For) -> list[str]:
        """The lines of a counted loop. Its extent is evaluated once."""
        var = self.name(loop.var)
        start = f"{self.type(loop.var.dtype)} {var} = 0"
        limit = self.operand(loop.extent, Precedence.COMPARISON)
        if ir.loads_in(loop.extent):
            end = self._names.of(loop, f"{var}_end")
            start = f"{start}, {end} = {limit}"
            limit = end
        lines = [*self.unrolling(loop), *self.braced(f"for ({start}; {var} < {limit}; ++{var})", loop.body)]
        self._names.release(loop.var)
        return lines

    def unrolling(self, loop: ir.For) -> list[str]:
        """The lines that go before a loop: `#pragma unroll`, where that is wanted."""
        if loop.kind == "unrolled":
            return ["#pragma unroll 1" if _sweeps_spilled_array(loop) else "#pragma unroll"]
        if loop.unroll:
            return [f"#pragma unroll {loop.unroll}"]
        # A loop that waits for other engines gains nothing from unrolling, and its registers are scarce.
        if any(isinstance(stmt, ir.Await | ir.Wait) for stmt in ir.walk(loop.body)):
            return ["#pragma unroll 1"]
        # Unrolled whole, a nest takes the registers of the further blocks that its author wants on the core.
        if self.kernel.min_blocks_per_core > 1 and _is_nest_over_shared_memory(loop):
            return ["#pragma unroll 2"]
        return []

    def move(self, stmt: ir.Move) -> str:
        """An expression that copies `stmt.dst.count` adjacent elements at once, as a struct.

        Override it to use vector types, and for `stmt.adds` if the chip has `Lanes.wide_additions`.
        """
        if stmt.adds:
            raise CompilerBug("the chip has wide additions, but its printer's `move` does not spell them", stmt.span)
        size = (stmt.dst.count or 1) * stmt.dst.buffer.dtype.bytes
        if self._takes_templates(stmt.dst.buffer, stmt.src.buffer):
            self.require(library.MOVE)
            return f"tl_move<{size}>({self.arguments([stmt.dst, stmt.src])})"
        self.require(library.move_in_c(size, self.aligned(size)))
        return f"{self._bytes_at(stmt.dst, size)} = {self._bytes_at(stmt.src, size)}"

    def _bytes_at(self, address: ir.Address, size: int) -> str:
        memory = address.buffer.memory
        if memory == ir.LOCAL:  # Only there may the address be unaligned.
            return f"*({self.pointer_to(f'tl_bytes{size}', memory)}){self.expr(address)}"
        return f"(({self.pointer_to(f'tl_aligned{size}', memory)}){self.expr(address)})->bytes"

    def _takes_templates(self, *buffers: ir.Buffer) -> bool:
        """Whether pointers to these can go to our templates, which know no address spaces."""
        return self.language == "C++" and not any(self.address_space(buffer.memory) for buffer in buffers)

    def call(self, call: ir.Call) -> str:
        """An expression for a call. An operation with a `definition` is called by its name, after that text."""
        operation = call.operation
        if operation.definition:
            arguments = self.arguments(call.args)  # The definition may use the types that these bring.
            self.require(operation.definition)
            return f"{operation.name}({arguments})"
        if operation == ir.operations.PRINT:
            return self.print(call.args)
        if operation in philox.OPERATIONS:
            return philox.call(self, call)
        return self.thread_operation(call)

    def print(self, pieces: Iterable[ir.Expr | str]) -> str:
        """One call of `printf` for a line of text and values."""
        long = self.integer_suffixes[ir.INT64]
        pattern = ""
        values = []
        for piece in pieces:
            if isinstance(piece, str):
                pattern += piece.replace("%", "%%")
            elif piece.dtype.is_float:
                pattern += "%f"
                values.append(ir.cast(piece, ir.FLOAT32) if piece.dtype.bits < 32 else piece)
            elif piece.dtype.kind == "int":
                pattern += f"%{long}d"
                values.append(ir.cast(piece, ir.INT64))
            else:
                pattern += f"%{long}u"
                values.append(ir.cast(piece, ir.UINT64))
        pattern += "\n"
        return f"printf({self.arguments([pattern, *values])})"

    # Help with atomics and barriers

    def swapping_atomic(self, stmt: ir.Atomic, compare_and_swap: str, narrowest: ir.DType = ir.UINT32) -> str:
        """An expression for any relaxed atomic, as a loop on the word that holds the element.

        `compare_and_swap` names a function `(word*, expected, wanted)` that returns the word it found. The word is
        unsigned: `narrowest`, or of 64 bits for elements of that width.
        """
        dtype = stmt.buffer.dtype
        word = self.type(ir.UINT64 if dtype.bits > 32 else narrowest)
        target = ir.Address(stmt.buffer, stmt.indices)
        if stmt.expected is not None:
            bits = ir.as_dtype(f"uint{dtype.bits}")
            operands = (ir.apply("reinterpret", each, dtype=bits) for each in (stmt.expected, stmt.value))
            pointer = f"{self.address_space(stmt.buffer.memory)} {word}*".strip()
            return self.bits_as(f"{compare_and_swap}(({pointer}){self.arguments([target, *operands])})", bits, dtype)
        if self._takes_templates(stmt.buffer):
            old, given, new = _update(stmt)
            change = self.expr(new)
            self.require(library.UPDATE.replace("TL_COMPARE_AND_SWAP", compare_and_swap))
            heading = f"[{self.name(given)} = {self.expr(stmt.value)}]({self.type(dtype)} {self.name(old)})"
            return f"tl_update<{word}>({self.expr(target)}, {heading} {{ return {change}; }})"
        name = f"tl_atomic_{stmt.op}_{stmt.buffer.memory}_{dtype}"
        definition = library.update_in_c(
            name=name,
            element=self.type(dtype),
            word=word,
            space=self.address_space(stmt.buffer.memory),
            address=self.type(ir.UINT64),
            change=self.updated(stmt),
            compare_and_swap=compare_and_swap,
        )
        self.require(definition)
        return f"{name}(({self.pointer_type(stmt.buffer)}){self.arguments([target, stmt.value])})"

    def updated(self, stmt: ir.Atomic) -> str:
        """The value that an atomic leaves, for a helper of your own whose variables are named `old` and `given`.

        For a `cas`, it is what is left where the comparison holds.
        """
        _, _, new = _update(stmt)
        kernel_names = self._names
        self._names = Names(())
        text = self.expr(new)
        self._names = kernel_names
        return text

    def tensors_in_common(self) -> set[ir.Buffer]:
        """The tensors through which threads may talk to one another, and which must not be declared `restrict`.

        A C compiler moves the accesses to a `restrict` tensor across barriers, since those are not given its pointer.
        """
        for stmt in ir.walk(self.kernel.body):
            listens = isinstance(stmt, ir.Atomic) and (stmt.result is not None or stmt.order != "relaxed")
            meets = isinstance(stmt, ir.Call) and stmt.operation in _MEETINGS
            if listens or meets or isinstance(stmt, ir.Barrier | ir.ClusterBarrier | ir.Await):
                return {buffer for buffer in self._written if buffer.memory == ir.GLOBAL}
        return set()

    def before_global_writes(self) -> set[ir.Stmt]:
        """The kernel's statements at which no access to global memory can need ordering."""
        body = self.kernel.body
        written = {buffer for buffer in self._written if buffer.memory == ir.GLOBAL}
        opaque = any(isinstance(stmt, ir.Call) and stmt.operation == ir.operations.EXTERN for stmt in ir.walk(body))
        if opaque or written & ir.reads(body):
            return set()
        return set(ir.walk(itertools.takewhile(lambda stmt: not written & ir.writes([stmt]), body)))


def _indent(lines: Iterable[str]) -> Iterator[str]:
    return (textwrap.indent(line, "  ") for line in lines)


def _update(stmt: ir.Atomic) -> tuple[ir.Var, ir.Var, ir.Expr]:
    """Variables for the old and the given value, and the new value in their terms."""
    dtype = stmt.buffer.dtype
    old = ir.Var("old", dtype)
    given = ir.Var("given", dtype)
    if stmt.op in ("load", "store", "exchange", "cas"):
        return old, given, old if stmt.op == "load" else given
    wide = ir.FLOAT32 if dtype.is_float and dtype.bits < 32 else dtype
    return old, given, ir.cast(ir.apply(stmt.op, ir.cast(old, wide), ir.cast(given, wide)), dtype)


def _is_nest_over_shared_memory(loop: ir.For) -> bool:
    """One whose counter picks registers must be unrolled whole, and does not count."""
    memories = {region.buffer.memory for region, _ in ir.accesses(loop.body)}
    elements = (part for part in ir.parts(*ir.walk(loop.body)) if isinstance(part, ir.Address))
    places = [(each.buffer, each.indices) for each in elements]
    places += [(region.buffer, region.origin) for region, _ in ir.accesses(loop.body)]
    counters = {loop.var, *(stmt.var for stmt in ir.walk(loop.body) if isinstance(stmt, ir.Let))}
    picks_registers = any(buffer.memory == ir.LOCAL and ir.vars_in(at) & counters for buffer, at in places)
    is_nest = any(isinstance(stmt, ir.For) for stmt in loop.body) and (ir.as_int(loop.extent) or 0) > 4
    return is_nest and ir.SHARED in memories and ir.GLOBAL not in memories and not picks_registers


def _sweeps_spilled_array(loop: ir.For) -> bool:
    """Unrolling such a loop gains nothing, and takes minutes to compile."""
    arrays = (buffer for buffer in ir.touches(loop.body) if buffer.memory == ir.LOCAL)
    is_spilled = any((ir.as_int(array.size) or 0) * array.dtype.bits > _SPILLED_BITS for array in arrays)
    return is_spilled and (ir.as_int(loop.extent) or 0) > _SHORT_LOOP
