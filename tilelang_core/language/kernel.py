"""`T.Kernel`, and the annotations that apply to a whole launch or program."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from tilelang_core import ir
from tilelang_core.ir import explicit
from tilelang_core.language import block_flags, cluster_grid
from tilelang_core.language.buffers import Buffer, whole_buffer
from tilelang_core.language.diagnostics import here, invalid, require_one_of, unsupported
from tilelang_core.language.extensions import extensible
from tilelang_core.language.implied_reductions import made_explicit
from tilelang_core.language.layouts import Fragment, Layout, SharedLayout
from tilelang_core.language.moments import read_before_launch
from tilelang_core.language.private_fragments import made_local, refuse_shares
from tilelang_core.language.rearrange import rearranged
from tilelang_core.language.trace import OpenLaunch, current
from tilelang_core.language.values import Scalar, Value, constant, converted, index


def block_indices() -> tuple[ir.Var, ...]:
    return tuple(current().result(ir.INT32, name) for name in ("bx", "by", "bz"))


class Launcher:
    """The `with` block of one launch. A plugin's dialect of `T.Kernel` can derive from it.

    `target` is what the program is compiled for when its caller names none.
    """

    def __init__(
        self,
        grid: Sequence[Scalar],
        threads: Sequence[int] | int | None = None,
        prelude: str | None = None,
        name: str | None = None,
        target: str | None = None,
    ) -> None:
        self.trace, self.rank = current(), len(grid)
        self.trace.target = target or self.trace.target
        counts = threads if isinstance(threads, Sequence) else [128 if threads is None else threads]
        if not 1 <= len(grid) <= 3 or not 1 <= len(counts) <= 3:
            raise invalid("T.Kernel takes one to three grid extents and thread counts.", "Fold axes with // and %.")
        x, y, z = (constant(count, "`threads`") for count in (*counts, 1, 1)[:3])
        sizes = tuple(index(extent) for extent in (*grid, 1, 1)[:3])
        if min(x, y, z) < 1 or any((ir.as_int(size) or 0) < 0 for size in sizes):
            raise invalid(f"A launch cannot have {list(grid)} blocks of {threads} threads.", "Use positive counts.")
        condition = ir.all_of(self.trace.host_conditions)
        sizes = (ir.select(condition, sizes[0], 0), *sizes[1:])
        if loads := ir.loads_in(sizes):
            cause = f"The grid depends on `{loads[0]}`, but tensors are not read before a launch."
            raise unsupported(cause, "Pass the value as a scalar parameter, or test it inside the kernel.")
        thread = self.trace.result(ir.INT32, "thread")
        self.launch = OpenLaunch(sizes, block_indices(), (x, y, z), thread, name, here(), [prelude] if prelude else [])
        self.launch.dialect = target or ""

    def __enter__(self) -> Any:
        trace, launch = self.trace, self.launch
        if trace.eager:
            trace.eager.launching()
        if trace.launch is not None:
            raise invalid("One T.Kernel cannot be inside another.", "Put them one after the other.")
        trace.launch, trace.implicit_launch = launch, None
        trace.open()
        x, y, z = launch.thread_shape
        trace.facts.count(launch.thread, ir.as_expr(x * y * z))
        for block, size in zip(launch.blocks, launch.grid, strict=True):
            trace.facts.count(block, size)
        digits = (launch.thread, ir.ZERO, ir.ZERO) if y * z == 1 else ir.unflatten(launch.thread, (z, y, x))[::-1]
        launch.thread_indices = tuple(
            trace.let(ir.ZERO if axis and size == 1 else digit, f"t{'xyz'[axis]}")
            for axis, (digit, size) in enumerate(zip(digits, launch.thread_shape, strict=True))
        )
        trace.splice(trace.host_checks)
        trace.host_checks = []
        indices = [Value(block) for block in launch.blocks[: self.rank]]
        return indices[0] if self.rank == 1 else indices

    def __exit__(self, error: object, *_: object) -> None:
        if error is not None:
            return
        trace, launch = self.trace, self.launch
        if trace.depth > 1:
            cause = "Plain Python left a run-time loop of this kernel before the end of its body."
            raise invalid(cause, "Decorate the helper that has the `break` or `return` with @T.macro.")
        body, trace.launch = rearranged(trace.close(), launch.layouts), None
        for tensor in trace.history.read_on_host & ir.writes(body) if trace.history.read_on_host else ():
            raise read_before_launch(tensor)
        trace.history.read_on_host.clear()
        body = made_local(body, launch.thread, trace.facts, launch.thread_maps)
        body = made_explicit(body, launch.thread_maps)
        if not launch.by_hand:  # Its products fix the order of their registers.
            refuse_shares(body)
            body = _without_launch_waits(body)
            if not launch.thread_maps:
                body = block_flags.for_whole_block(body, math.prod(launch.thread_shape))
        number = f"_{len(trace.launches)}" if trace.launches else ""
        finished = ir.Launch(
            launch.name or f"{trace.name}_kernel{number}",
            launch.grid,
            launch.blocks,
            launch.thread_shape,
            launch.thread,
            body,
            order=launch.order,
            thread_maps=tuple(launch.thread_maps.items()),
            safe_values=tuple(launch.safe_values.items()),
            prelude="\n".join(dict.fromkeys(launch.prelude)),
            min_blocks_per_core=launch.min_blocks_per_core,
            dialect=launch.dialect,
            span=launch.span,
            by_hand=launch.by_hand,
            dependent=launch.dependent,
        )
        if launch.by_hand:
            # These load NumPy, which the tracing of other kernels does without.
            from tilelang_core.language import role_chains, role_fragments

            finished = role_fragments.separated(role_chains.joined(finished, trace.facts))
        if launch.tile_updates:
            from tilelang_core.language import common_updates

            finished = common_updates.done_once(finished, launch.tile_updates)
        trace.launches.append(cluster_grid.along_x(finished, launch.cluster_shape))


def _without_launch_waits(body: ir.Block) -> ir.Block:
    """Passes move the loads of a plain kernel and add threads to it, so only its very start is a safe place to wait."""
    waits = [stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Call) and stmt.operation == explicit.AWAIT_LAUNCH]
    return ir.replace_statements(body, dict.fromkeys(waits, ())) if waits else body


@extensible
def Kernel(
    *blocks: Scalar,
    threads: Sequence[int] | int | None = None,
    prelude: str | None = None,
    cluster_dims: Sequence[int] | int | None = None,
    name: str | None = None,
) -> Launcher:
    """One launch: `with T.Kernel(x, y, threads=128) as (bx, by):`.

    The body runs once for each block of the grid, in no order. With one extent, `as` gives the index itself. An empty
    grid launches nothing. A program may have several launches, which run one after another.

    Args:
        *blocks: Up to three extents; none means one block. They may depend on sizes and scalar parameters, but not on a
            tensor's elements.
        threads: The threads in a block, or up to three extents. The default is 128.
        prelude: Source in the target's language, to put ahead of the kernel.
        cluster_dims: The extents of a box of blocks that run at once. They must divide the grid's.
        name: The name of the generated function.

    Examples:
        ```python
        @tilelang.jit
        def block_numbers(Y: T.Tensor((2, 3), "float32")):
            with T.Kernel(3, 2, threads=32) as (bx, by):
                Y[by, bx] = 10 * by + bx

        block_numbers(y := torch.empty(2, 3))
        assert y.tolist() == [[0, 1, 2], [10, 11, 12]]
        ```
    """
    launcher = Launcher(blocks or (1,), threads, prelude, name)
    if cluster_dims is not None:
        launcher.launch.cluster_shape = cluster_grid.shape_of(cluster_dims, launcher.launch.grid)
    return launcher


@extensible
def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Runs the blocks in panels of `panel_size` grid rows (or columns), so that neighbours share cached data."""
    require_one_of(order, ("row", "column", "col"), "order")
    panel = constant(panel_size, "panel_size")
    along: Literal["row", "column"] = "row" if order == "row" else "column"
    current().kernel().order = ir.BlockOrder(panel, along) if enable and panel > 0 else None


def annotate_layout(layout_map: Mapping[Buffer, Any]) -> None:
    """Fixes layouts for this kernel: a `T.Fragment` for a fragment, and a `T.Layout` or function for memory."""
    launch = current().kernel()
    for tile, given in layout_map.items():
        buffer = whole_buffer(tile)
        if buffer.memory == ir.LOCAL and isinstance(given, Fragment):
            continue  # Each thread has all of its own.
        layout = Layout(tile.shape, given) if callable(given) else given
        if isinstance(layout, Fragment) and buffer.memory == ir.FRAGMENT:
            launch.thread_maps[buffer] = layout.thread_map(buffer.shape)
        elif isinstance(layout, Layout | SharedLayout) and buffer.memory != ir.FRAGMENT:
            launch.layouts[buffer] = layout
            if isinstance(layout, Layout) and buffer.memory != ir.GLOBAL and not launch.dialect:
                text = (
                    f"unless its address is taken, the layout of {buffer.name} has no effect: the compiler arranges it"
                )
                current().ignored[here(), text] = None
        else:
            fix = "Give a fragment a T.Fragment, and a tensor or shared tile a T.Layout."
            raise invalid(f"The {buffer.memory} buffer {buffer.name} cannot take a {type(layout).__name__}.", fix)


def annotate_safe_value(safe_value_map: Mapping[Buffer, Scalar]) -> None:
    """Sets what reading outside each tensor gives, in place of 0: a constant, or a function of scalar arguments."""
    trace = current()
    for tile, value in safe_value_map.items():
        buffer = whole_buffer(tile)
        safe = trace.kernel().safe_values[buffer] = converted(value, buffer.dtype)
        if ir.loads_in(safe) or not ir.vars_in(safe) <= {*trace.params.values()}:
            raise invalid(
                f"The safe value of {buffer.name} is `{value}`, which the kernel computes.",
                "Give a constant or a scalar argument, or test the index with T.if_then_else.",
            )


def annotate_min_blocks_per_sm(n: int) -> None:
    """Asks for few enough registers that `n` blocks fit on one core."""
    current().kernel().min_blocks_per_core = max(constant(n, "The number of blocks"), 1)


def import_source(source: str | None = None) -> None:
    """Puts target source ahead of the kernel, for `T.call_extern` to call."""
    if source:
        current().kernel().prelude.append(source)


def annotate_pass_configs(configs: Mapping[Any, object]) -> None:
    """Sets options from within the program. Those given to the decorator win."""
    current().pass_configs.update({getattr(key, "value", key): value for key, value in configs.items()})


def annotate_compile_flags(flags: str | Sequence[str]) -> None:
    """Adds flags for the vendor's compiler."""
    current().compile_flags += [flags] if isinstance(flags, str) else flags


def func_attr(attrs: Mapping[str, object]) -> None:
    """Accepted and ignored: these attributes are for TVM's passes."""


def register_hint(reg_count: int = 0) -> None:
    """Accepted and ignored: the compiler shares out the registers itself."""
