"""Fits the synchronisation that an author wrote to a chip.

Needs a traced program. Each queue of asynchronous work becomes the chip's own engine. Where that work cannot or need
not run ahead, its groups go, and it is finished when it returns. Hints that the chip lacks go too.

    defer(async_copies)                 defer(copier)
    copy(X, x)                 ->       copy(X, x)              or       copy(X, x)
    commit(async_copies)                commit(copier)
    wait(async_copies, 0)               wait(copier, 0)
"""

from __future__ import annotations

import dataclasses

from tilelang_core import ir
from tilelang_core.analysis import dataflow
from tilelang_core.errors import UnsupportedError
from tilelang_core.ir import explicit
from tilelang_core.plugin.chip import Chip
from tilelang_core.plugin.options import Options
from tilelang_core.transforms import held_tiles, plain_ordering

_BARRIERS = 16
"""How many the language has. A chip with fewer refuses the rest, which would else share a barrier."""
_NAMES = {explicit.ARRIVE: "T.named_barrier_arrive", explicit.STORE_IN_BLOCK: "T.copy_cluster"}


def bind(program: ir.Program, chip: Chip, options: Options) -> ir.Program:
    launches = tuple(_bound(launch, chip, options) for launch in program.launches)
    return program if launches == program.launches else dataclasses.replace(program, launches=launches)


def _bound(launch: ir.Launch, chip: Chip, options: Options) -> ir.Launch:
    has_raw_work = any(explicit.is_raw(stmt) and stmt.engine for stmt in ir.walk(launch.body))
    has_foreign_work = has_raw_work or _waits_for_foreign_work(launch.body)
    if has_foreign_work:
        launch = dataclasses.replace(launch, by_hand=True)
    _require_support(launch, chip)
    launch = held_tiles.bind(launch, chip)
    queues = _queues(launch, chip, options)

    def bind_statement(stmt: ir.Stmt) -> ir.Stmt | ir.Block | None:
        match stmt:
            case ir.Defer(queue) if not _may_defer_moves(launch, options):
                return ()
            case ir.Defer(queue) | ir.Commit(queue) | ir.Wait(queue) if queue in queues:
                return dataclasses.replace(stmt, queue=engine) if (engine := queues[queue]) else ()
            case ir.Signal(after=ir.ASYNC_COPIES):
                return dataclasses.replace(stmt, after=queues[ir.ASYNC_COPIES] or "")
            case ir.Gemm() if stmt.c.buffer.held_by_engine:
                return None
            case ir.Gemm(deferred=True) if not queues[explicit.ASYNC_PRODUCTS]:
                return dataclasses.replace(stmt, deferred=False)
            case ir.Fence(name) if not _needs_fence(chip, name):
                return ()
            case ir.Call(operation) if operation in explicit.HINTS and operation.name not in chip.operations:
                return ()
            case ir.Call(explicit.REGISTER_BUDGET) if not launch.by_hand:
                return ()  # The compiler shares out the registers, perhaps with threads of its own.
            case ir.Call(explicit.PIN_REGISTERS) if not has_foreign_work:
                return ()  # Waits pin what the compiler's own products use.
            case ir.Barrier(ir.Expr() as number, count) if (known := _barrier_number(number)) is not number:
                return ir.Barrier(known, count)
            case ir.Call(explicit.ARRIVE, (ir.Expr() as number, count)):
                return ir.Call(explicit.ARRIVE, (_barrier_number(number), count))
            case ir.ClusterBarrier() if launch.cluster == 1:
                return ir.Barrier() if stmt.waits else ()
        return None

    body = ir.rewrite(launch.body, stmt=bind_statement)
    if launch.by_hand and chip.signals.memory is None:
        body = plain_ordering.without_channels(body)
    if launch.by_hand and not queues[ir.ASYNC_COPIES]:
        body = plain_ordering.without_fetches(body)
    return launch if body == launch.body else dataclasses.replace(launch, body=body)


def _waits_for_foreign_work(body: ir.Block) -> bool:
    """The author's own source may start work on any engine, and no pass can see that."""
    return any(map(_may_start_work, ir.walk(body))) and dataflow.contains(body, ir.Wait)


def _may_start_work(stmt: ir.Stmt) -> bool:
    """Whether it calls foreign code, other than to compute a float from numbers too narrow to be addresses."""
    if not isinstance(stmt, ir.Call) or stmt.operation != ir.operations.EXTERN:
        return False
    if stmt.result is None or not stmt.result.dtype.is_float:
        return True
    return any(isinstance(arg, str) or arg.dtype == ir.HANDLE or arg.dtype.bits > 32 for arg in stmt.args[1:])


def _require_support(launch: ir.Launch, chip: Chip) -> None:
    most = chip.lanes.max_cluster if chip.lanes else 1
    if launch.cluster > most:
        has = f"clusters of at most {most} blocks" if most > 1 else "no clusters"
        fix = "Leave cluster_dims out, and share data through a tensor and a second launch."
        raise UnsupportedError(f"{chip.name} has {has}, and this kernel's have {launch.cluster}.", launch.span, fix)
    _require_rows(launch, chip)
    if not launch.by_hand:
        return
    fix = "Write one T.Pipelined loop with T.copy and T.gemm: the compiler orders those itself."
    if chip.lanes is None:
        raise UnsupportedError(f"{chip.name} has no threads to give roles and barriers to.", launch.span, fix)
    for stmt in ir.walk(launch.body):
        if isinstance(stmt, ir.Call) and stmt.operation in _NAMES and stmt.operation.name not in chip.operations:
            raise UnsupportedError(f"{chip.name} does not have {_NAMES[stmt.operation]}.", stmt.span, fix)


def _require_rows(launch: ir.Launch, chip: Chip) -> None:
    rows = {row.name for row in chip.matrix_instructions} | {row.name for row in chip.copy_instructions}
    rows |= {move.operation.name for move in chip.row_moves}
    for stmt in ir.walk(launch.body):
        if isinstance(stmt, ir.Call) and stmt.operation.row and stmt.operation.row not in rows:
            cause = f"{chip.name} does not have the instruction {stmt.operation.row}."
            raise UnsupportedError(cause, stmt.span, "Use T.copy and T.gemm: the compiler picks the instructions.")


def _barrier_number(number: ir.Expr) -> ir.Expr:
    """The hardware keeps only the low bits, and published kernels rely on that."""
    known = ir.as_int(number)
    return number % _BARRIERS if known is not None and known >= _BARRIERS else number


def _needs_fence(chip: Chip, name: str) -> bool:
    in_use = {copy.engine for copy in chip.copy_instructions} | {each.engine for each in chip.matrix_instructions}
    return any(rule.fence == name and rule.then in in_use for rule in chip.sync_rules)


def _may_defer_moves(launch: ir.Launch, options: Options) -> bool:
    """Whether the copies of `T.async_copy` are the author's to wait for."""
    # A matrix engine may need a fence after the data has landed, and `T.async_copy` places none.
    return options.async_copy and not options.barriers and not dataflow.contains(launch.body, ir.Gemm)


def _queues(launch: ir.Launch, chip: Chip, options: Options) -> dict[str, str | None]:
    """The engine on which each of the author's queues runs ahead, if it does."""
    queues: dict[str, str | None] = dict.fromkeys((ir.ASYNC_COPIES, explicit.ASYNC_STORES, explicit.ASYNC_PRODUCTS))
    fetches = dataflow.contains(launch.body, explicit.Fetch) or _waits_for_foreign_work(launch.body)
    if chip.async_copy and (fetches or _may_defer_moves(launch, options)):
        queues[ir.ASYNC_COPIES] = chip.async_copy.engine
    if not launch.by_hand:
        return queues
    # Instructions come best first.
    for copy in reversed(chip.copy_instructions):
        if copy.destination == ir.GLOBAL and chip.engine(copy.engine).completion == "counted":
            queues[explicit.ASYNC_STORES] = copy.engine
    for matrix in reversed(chip.matrix_instructions):
        if chip.engine(matrix.engine).completion == "counted":
            queues[explicit.ASYNC_PRODUCTS] = matrix.engine
    return queues
