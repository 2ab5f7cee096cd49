"""`T.Kernel(..., is_npu=True)`, and what applies to a stretch of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from tile_ascend.chip import CUBE, VECTOR
from tile_ascend.language import flags
from tilelang_core import dialect, ir

_SCOPES = {"C": CUBE, "V": VECTOR}
_open: ContextVar[NpuLauncher | None] = ContextVar("npu_kernel", default=None)


class NpuLauncher(dialect.Launcher):
    """Its two threads stand for the Vector cores. With one, the compiler shares the rows between them."""

    def __init__(self, blocks: dialect.Scalar, binds_vid: bool, name: str | None) -> None:
        super().__init__([blocks], threads=2 if binds_vid else 1, name=name, target="ascend")
        self.aliases: dict[ir.Buffer, ir.Buffer] = {}
        self.flags: dict[ir.Buffer, ir.Buffer] = {}
        """For each bit mask, a tile of ones and zeros that says the same."""
        self.twins: list[tuple[ir.Buffer, ir.Stmt, ir.Stmt]] = []
        """Each statement on a mask, with the one on its flags. The bits are kept only if something else uses them."""

    def __enter__(self) -> Any:
        block = super().__enter__()
        _open.set(self)
        return (block, dialect.Value(self.launch.thread)) if self.launch.thread_shape[0] > 1 else block

    def __exit__(self, error: object, *details: object) -> None:
        _open.set(None)
        if error is None:
            body = self.trace.close()
            others = ir.touches(ir.replace_statements(body, {bits: () for _, bits, _ in self.twins}))
            body = ir.replace_statements(body, {bits: own for mask, bits, own in self.twins if mask not in others})
            self.trace.open()
            self.trace.splice(flags.give_cores(ir.substitute(body, self.aliases)))
        super().__exit__(error, *details)


def launcher() -> NpuLauncher:
    found = _open.get()
    if found is None or dialect.current().launch is not found.launch:
        raise dialect.invalid("This can only be done in an NPU kernel.", "Write T.Kernel(blocks, is_npu=True).")
    return found


def Kernel(*blocks: dialect.Scalar, is_npu: bool, threads: int | None = None, name: str | None = None) -> Any:
    """`with T.Kernel(n, is_npu=True) as (cid, vid)`. With `threads`, only `cid` is bound."""
    if not is_npu:
        return dialect.Launcher(blocks, threads, name=name)
    if len(blocks) != 1 or threads not in (None, 1, 2):
        raise dialect.invalid("An NPU kernel has one grid extent, and one or two threads.", "Fold axes with // and %.")
    return NpuLauncher(blocks[0], threads is None, name)


@contextlib.contextmanager
def Scope(name: str) -> Iterator[None]:
    """The block's flags, barriers and variables belong to the Cube core ("C") or to the Vector cores ("V")."""
    if name not in _SCOPES:
        raise dialect.invalid(f"There is no scope {name!r}.", 'Write T.Scope("C") or T.Scope("V").')
    trace, core = launcher().trace, _SCOPES[name]

    def claim(stmt: ir.Stmt) -> ir.Stmt | None:
        if isinstance(stmt, ir.Store) and stmt.buffer.memory == ir.LOCAL and not stmt.engine:
            return replace(stmt, engine=f"{core}.S")
        return flags.on_core(stmt, core) if flags.is_loose(stmt) else None

    trace.open()
    yield
    trace.splice(ir.rewrite(trace.close(), stmt=claim))


def annotate_address(addresses: Mapping[dialect.Buffer, int]) -> None:
    """Has no effect: the compiler places every buffer, and lets those whose lives do not overlap share bytes."""


def reinterpretcast(dst: dialect.Buffer, src: dialect.Buffer, ctype: str = "") -> None:
    """Makes `dst` a view of the bytes of `src`, throughout the kernel."""
    view, base = dst.node, src.node.storage
    sizes = [ir.as_int(buffer.size * buffer.dtype.bits) or 0 for buffer in (view, base)]
    if view.memory != base.memory or sizes[0] > sizes[1]:
        raise dialect.invalid(f"{dst} does not fit in {src}.", "Allocate it in the same memory, and no larger.")
    launcher().aliases[view] = replace(view, base=base)


def use_swizzle(block: Any = None, *sizes: Any, **options: Any) -> Any:
    """Returns the block's number as it is. Any order of blocks gives the same result."""
    return block


def Pipelined(*args: Any, cross_interval: int, **options: Any) -> Any:
    """`cross_interval` has no effect: the cores hand over in every iteration."""
    return dialect.Pipelined(*args, **options)
