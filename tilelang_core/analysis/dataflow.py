"""Questions about where values come from and how long they matter."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator

from tilelang_core import ir

Loop = ir.For | ir.While
Path = tuple[tuple[ir.Block, int], ...]
"""The way to a statement: each enclosing block from the outermost in, with a position in it."""


def paths(block: ir.Block, above: Path = ()) -> Iterator[tuple[ir.Stmt, Path]]:
    """Every statement, outer ones first, with the way to it."""
    for position, stmt in enumerate(block):
        path = (*above, (block, position))
        yield stmt, path
        for nested in ir.blocks_of(stmt):
            yield from paths(nested, path)


def enclosing(path: Path) -> list[ir.Stmt]:
    """The statements around the one at `path`, outermost first."""
    return [block[position] for block, position in path[:-1]]


def contains(block: Iterable[ir.Stmt], kind: type | tuple[type, ...] | object) -> bool:
    """Whether there is a statement of this class, or of a union of classes, at any depth."""
    return any(isinstance(stmt, kind) for stmt in ir.walk(block))  # type: ignore[arg-type]


def in_parallel_loops(block: Iterable[ir.Stmt]) -> set[ir.Stmt]:
    """The statements in the bodies of `Parallel` loops."""
    return {inner for stmt in ir.walk(block) if isinstance(stmt, ir.Parallel) for inner in ir.walk(stmt.body)}


def bound_in(block: Iterable[ir.Stmt]) -> set[ir.Var]:
    """The variables that these statements bind, at any depth."""
    return {var for stmt in ir.walk(block) for var in ir.bound_by(stmt)}


def use_counts(block: Iterable[ir.Stmt]) -> Counter[ir.Buffer]:
    """How many accesses each buffer's storage has, at any depth. An update counts as a read and a write."""
    return Counter(access.region.buffer.storage for access in ir.accesses(block))


def leaves_early(body: ir.Block) -> bool:
    """Whether an iteration of a loop with this body can end before its last statement."""
    for stmt, path in paths(body):
        if isinstance(stmt, ir.Jump) and (stmt.kind == "return" or _innermost_loop(path) is None):
            return True
    return False


def exits(body: ir.Block) -> list[int]:
    """The positions of the statements at which an iteration of a loop with this body can end."""
    return [position for position, stmt in enumerate(body) if leaves_early((stmt,))]


def _innermost_loop(path: Path) -> ir.Stmt | None:
    return next((outer for outer in reversed(enclosing(path)) if isinstance(outer, Loop)), None)


def _surely_runs(loop: ir.For) -> bool:
    return (ir.as_int(loop.extent) or 0) > 0


def overwrites(stmt: ir.Stmt, buffer: ir.Buffer) -> bool:
    """Whether `stmt` gives every element of `buffer` a value that owes nothing to the old ones."""
    if isinstance(stmt, ir.For) and _surely_runs(stmt):
        return _starts_by_clearing(stmt, buffer)
    if buffer in ir.reads([stmt]):
        return False
    if isinstance(stmt, ir.Copy) and stmt.part == 1 and stmt.dst.buffer.storage is buffer:
        return True  # The other parts follow before anything reads it.
    if isinstance(stmt, ir.Parallel):
        stores = [inner for inner in stmt.body if isinstance(inner, ir.Store) and inner.buffer.storage is buffer]
        sweeps = any(_covers_storage(store.buffer) and _sweeps(store, stmt) for store in stores)
        return sweeps and not leaves_early(stmt.body)
    written = (region for region, writes in stmt.operands() if writes and region.buffer.storage is buffer)
    return any(region.is_whole and _covers_storage(region.buffer) for region in written)


def _starts_by_clearing(loop: ir.For, buffer: ir.Buffer) -> bool:
    """Whether the loop's first use of `buffer` is a gemm that overwrites it in the first iteration."""
    first = next((stmt for stmt in loop.body if buffer in ir.touches([stmt])), None)
    if not isinstance(first, ir.Gemm) or first.clear is not ir.equal(loop.var, 0) or leaves_early(loop.body):
        return False
    return overwrites(ir.substitute(first, {loop.var: ir.ZERO}), buffer)


def _covers_storage(view: ir.Buffer) -> bool:
    base = view.storage
    return view.strides == base.strides and view.size * view.dtype.bits is base.size * base.dtype.bits


def _sweeps(store: ir.Store, loop: ir.Parallel) -> bool:
    """Whether each dimension of the store's buffer has a variable of the loop to itself, which runs all through it."""
    unused: dict[ir.Expr, ir.Expr] = dict(zip(loop.vars, loop.extents, strict=True))
    for index, extent in zip(store.indices, store.buffer.shape, strict=True):
        if extent is not ir.ONE and unused.pop(index, None) is not extent:
            return False
    return True


def needs_old_value(block: Iterable[ir.Stmt], buffer: ir.Buffer) -> bool | None:
    """True if `block` may read what `buffer` held before it, False if it surely overwrites that, else `None`."""
    passed: list[ir.Stmt] = []
    for stmt in block:
        verdict = _needs_old_value(stmt, buffer)
        if verdict is False and contains(passed, ir.Jump):
            return None  # The jump may skip the statement.
        if verdict is not None:
            return verdict
        passed.append(stmt)
    return None


def _needs_old_value(stmt: ir.Stmt, buffer: ir.Buffer) -> bool | None:
    if buffer not in ir.touches([stmt]):
        return None
    if overwrites(stmt, buffer):
        return False
    if any(not writes and region.buffer.storage is buffer for region, writes in ir.own_accesses(stmt)):
        return True
    verdicts = [needs_old_value(nested, buffer) for nested in ir.blocks_of(stmt)]
    if True in verdicts:
        return True
    runs_a_block = isinstance(stmt, ir.If) or (isinstance(stmt, ir.For) and _surely_runs(stmt))
    return False if runs_a_block and None not in verdicts else None


def is_live_after(path: Path, buffer: ir.Buffer) -> bool:
    """Whether what `buffer` holds after the statement at `path` may be read."""
    may_jump = False
    owners: list[ir.Stmt | None] = [None, *enclosing(path)]
    # From the innermost block outwards, each with the statement that it belongs to.
    for (block, position), owner in zip(reversed(path), reversed(owners), strict=True):
        rest = block[position + 1 :]
        verdict = needs_old_value(rest, buffer)
        if verdict:
            return True
        if verdict is False and not may_jump:
            return False
        if isinstance(owner, Loop):
            if needs_old_value([owner], buffer):
                return True  # The next iteration may read it.
            may_jump = False
        else:
            may_jump = may_jump or contains(rest, ir.Jump)
    return False


def tainted(body: ir.Block, seeds: Iterable[ir.Var | ir.Buffer], results: bool = False) -> set[ir.Var | ir.Buffer]:
    """`seeds`, and the variables and local buffers whose values depend on them.

    With `results`, so does whatever a call or an atomic gives back, and what a thread keeps from its share of a loop.
    """
    found = set(seeds)
    left_by_tainted_jump: set[ir.Stmt] = set()
    in_loops = in_parallel_loops(body)

    def visit(block: ir.Block, under_tainted_control: bool, loop: ir.Stmt | None) -> None:
        for stmt in block:
            if loop and under_tainted_control and isinstance(stmt, ir.Jump) and stmt.kind != "return":
                left_by_tainted_jump.add(loop)
            is_tainted = depends_on(stmt, found) or (results and isinstance(stmt, ir.Call | ir.Atomic))
            if is_tainted:
                found.update(ir.bound_by(stmt))
                # Outside `Parallel` loops, each thread stores into its own replica of a fragment.
                if isinstance(stmt, ir.Store) and stmt.buffer.memory == ir.FRAGMENT and stmt not in in_loops:
                    found.add(stmt.buffer.storage)
            if is_tainted or under_tainted_control:
                written = (region.buffer.storage for region, writes in ir.own_accesses(stmt) if writes)
                found.update(buffer for buffer in written if buffer.memory == ir.LOCAL)
            for nested in ir.blocks_of(stmt):
                steers = is_tainted or stmt in left_by_tainted_jump or (results and isinstance(stmt, ir.Parallel))
                visit(nested, under_tainted_control or steers, stmt if isinstance(stmt, Loop | ir.Parallel) else loop)

    # Each visit carries the taint once more round every loop.
    count = None
    while count != len(found) + len(left_by_tainted_jump):
        count = len(found) + len(left_by_tainted_jump)
        visit(body, False, None)
    return found


def locals_behind(body: ir.Block, nodes: Iterable[object]) -> set[ir.Buffer]:
    """The local buffers on which the operands of `nodes` depend, by way of values, conditions and jumps."""
    return {each for each in values_behind(body, nodes) if isinstance(each, ir.Buffer)}


def values_behind(body: ir.Block, nodes: Iterable[object]) -> set[ir.Var | ir.Buffer]:
    """The same, with the variables too."""
    # For each variable and local buffer, the statements whose operands decide its value.
    deciders: dict[object, list[ir.Stmt]] = defaultdict(list)
    for stmt, path in paths(body):
        if isinstance(stmt, ir.Jump) and (loop := _innermost_loop(path)):
            written = ir.writes([loop])  # The jump decides how often all this happens.
        else:
            written = set() if ir.blocks_of(stmt) else ir.writes([stmt])
        for decided in (*ir.bound_by(stmt), *(buffer for buffer in written if buffer.memory == ir.LOCAL)):
            deciders[decided] += [stmt, *enclosing(path)]

    found: set[ir.Var | ir.Buffer] = set()
    pending = list(nodes)
    while pending:
        for part in ir.parts(pending.pop()):
            source = part.storage if isinstance(part, ir.Buffer) else part
            pending += deciders.pop(source, ())
            if isinstance(source, ir.Var) or (isinstance(source, ir.Buffer) and source.memory == ir.LOCAL):
                found.add(source)
    return found


def depends_on(node: object, sources: Container[object]) -> bool:
    """Whether an expression, or a statement apart from those nested in it, mentions any of `sources`."""
    return any((part.storage if isinstance(part, ir.Buffer) else part) in sources for part in ir.parts(node))


def may_change(block: ir.Block) -> set[ir.Buffer]:
    """What it writes. No call can tell whether tensors at computed addresses overlap, so one of them counts for all."""
    written = ir.writes(block)
    at_addresses = {buffer for buffer in ir.touches(block) if buffer.pointer is not None}
    return written | at_addresses if written & at_addresses else written


def may_wait(body: ir.Block) -> bool:
    """Whether a block may wait for others."""
    orders_memory = any(isinstance(stmt, ir.Atomic) and stmt.order != "relaxed" for stmt in ir.walk(body))
    loops = (stmt for stmt in ir.walk(body) if isinstance(stmt, ir.While))
    return orders_memory or not all(_is_a_search(loop, may_change(body)) for loop in loops)


def _is_a_search(loop: ir.While, written: set[ir.Buffer]) -> bool:
    """Whether the loop only moves its own variables through tables that the kernel leaves alone, as bisection does."""
    variables, statements = ir.writes(loop.body), list(ir.walk([loop]))
    if not variables or any(variable.memory != ir.LOCAL for variable in variables):
        return False
    if not all(isinstance(stmt, ir.While | ir.If | ir.Let | ir.Store | ir.Jump) for stmt in statements):
        return False
    moving = tainted(loop.body, variables)
    tables = (load for load in ir.loads_in(*statements) if load.buffer.memory != ir.LOCAL)
    return all(load.buffer.storage not in written and depends_on(load.indices, moving) for load in tables)


def calls_foreign_code(body: ir.Block) -> bool:
    return any(isinstance(stmt, ir.Call) and stmt.operation == ir.operations.EXTERN for stmt in ir.walk(body))


def conjuncts(condition: ir.Expr) -> list[ir.Expr]:
    """The terms that must all hold."""
    if isinstance(condition, ir.Op) and condition.op == "and":
        return [term for arg in condition.args for term in conjuncts(arg)]
    return [condition]


def plain_buffers(body: ir.Block) -> set[ir.Buffer]:
    """The storage that must stay row-major, because the program views it or takes its address."""
    parts = list(ir.parts(*ir.walk(body)))
    viewed = {part.base for part in parts if isinstance(part, ir.Buffer) and part.base}
    return viewed | {part.buffer.storage for part in parts if isinstance(part, ir.Address)}
