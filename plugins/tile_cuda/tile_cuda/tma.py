"""TMA, the tensor memory accelerator: one thread has it move a box between a tensor and shared memory.

A descriptor, which the launcher encodes, gives the tensor's shape and the box's. A copy becomes a call for each box:

    copy(A[row, col], a)     ->     tma_load_2d(&a[0, 0], A_map, &a_ready[slot], col, row)
                                    tma_load_2d(&a[0, 64], A_map, &a_ready[slot], col + 64, row)
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from tile_cuda import architectures, ptx, tiles
from tilelang_core import ir
from tilelang_core.layout import ADDRESS
from tilelang_core.lowering import Context
from tilelang_core.plugin import CopyInstruction

LOAD_ENGINE = "tma_load"
STORE_ENGINE = "tma_store"

# The limits of `cuTensorMapEncodeTiled`, and of the instruction.
_MOST_DIMENSIONS = 5
_LONGEST_SIDE = 256
_UNIT_BYTES = 16
"""A tensor's address and strides, and the start and length of a box's rows, are multiples of this."""
_ADDED = (ir.FLOAT32, ir.FLOAT16, ir.BFLOAT16)
_OUTSIDE = 2**31 - 2 * _LONGEST_SIDE
"""A coordinate past the end of any usual tensor, at which a box can start."""
BOX_ALIGNMENT = 128
"""Of a box in shared memory. A swizzled one must also start where its pattern does."""
_POLICIES = {"first": 0x12F0 << 48, "last": 0x14F0 << 48}
"""What `createpolicy.fractional` gives for all of the lines."""

_PREFETCH_DESCRIPTOR = ptx.operation(
    "prefetch_descriptor", "const tl_tensor_map& map", ptx.asm("prefetch.tensormap [%0];", (), ['"l"(&map)'])
)
_FENCE_TENSORS = ptx.operation("fence_tensors", "", ptx.asm("fence.proxy.async.global;"))


def prefetch_descriptors(ctx: Context, body: ir.Block) -> ir.Block:
    """Has the thread that opens the channels fetch the descriptors first, so that they arrive in the meantime."""
    written = ir.writes(ctx.written.body)
    inputs_first = sorted(ir.descriptors_in(body), key=lambda descriptor: descriptor.tensor in written)
    fetches = tuple(ir.Call(_PREFETCH_DESCRIPTOR, (descriptor.var,)) for descriptor in inputs_first)
    return ir.rewrite(body, stmt=lambda stmt: (*fetches, stmt) if isinstance(stmt, ir.Open) else None)


def _coordinates(rank: int) -> tuple[str, list[str]]:
    """The parameters for a box's corner, innermost first, and the operands that pass them to `asm`."""
    return ", ".join(f"int c{axis}" for axis in range(rank)), [f'"r"(c{axis})' for axis in range(rank)]


@functools.cache
def store_of_box(rank: int, adds: bool) -> ir.Operation:
    corner, corner_inputs = _coordinates(rank)
    opcode = f"cp.async.bulk.tensor.{rank}d.global.shared::cta"
    if adds:
        opcode = f"cp.reduce.async.bulk.tensor.{rank}d.global.shared::cta.add"
    text = f"{opcode}.bulk_group [%1, {ptx.operands(2, rank)}], [%0];"
    body = ptx.asm(text, (), ['"r"(tl_shared(tile))', '"l"(&map)', *corner_inputs])
    return ptx.operation(
        f"tma_{'add' if adds else 'store'}_{rank}d", f"const void* tile, const tl_tensor_map& map, {corner}", body
    )


@functools.cache
def _load(rank: int, mask: int, cluster: int, space: str = "cluster", eviction: str = "") -> ir.Operation:
    """With a `mask` and a `cluster`, it takes one more argument, `turn`, which picks the block that sends the box."""
    corner, corner_inputs = _coordinates(rank)
    name = f"tma_load_{rank}d"
    parameters = f"const void* tile, const tl_tensor_map& map, void* barrier, {corner}"
    opcode = f"cp.async.bulk.tensor.{rank}d.shared::{space}.global.mbarrier::complete_tx::bytes"
    operands = f"[%0], [%1, {ptx.operands(3, rank)}], [%2]"
    inputs = ['"r"(tl_shared(tile))', '"l"(&map)', '"r"(tl_shared(barrier))', *corner_inputs]
    if eviction and not mask:
        text = f"{opcode}.L2::cache_hint {operands}, %{len(inputs)};"
        hinted = ptx.asm(text, (), [*inputs, f'"l"({_POLICIES[eviction]:#x}ull)'])
        return ptx.operation(f"{name}_evict_{eviction}", parameters, hinted)
    if not mask:
        return ptx.operation(name, parameters, ptx.asm(f"{opcode} {operands};", (), inputs))
    text = f"{opcode}.multicast::cluster {operands}, %{len(inputs)};"
    multicast = ptx.asm(text, (), [*inputs, f'"h"((unsigned short){mask})'])
    if not cluster:
        return ptx.operation(f"{name}_to_{mask}", parameters, multicast)
    return ptx.operation(
        f"{name}_for_{'both' if mask == 0b11 else mask}",
        f"{parameters}, int turn",
        f"if ((turn + blockIdx.x) % {cluster}) return;",
        multicast,
    )


@functools.cache
def _load_for_pair(rank: int) -> ir.Operation:
    """It reports to the barrier of the pair's first block."""
    corner, corner_inputs = _coordinates(rank)
    opcode = f"cp.async.bulk.tensor.{rank}d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes"
    inputs = ['"r"(tl_shared(tile))', '"l"(&map)', f'"r"(tl_shared(barrier) & {ptx.IN_FIRST_BLOCK})', *corner_inputs]
    body = ptx.asm(f"{opcode} [%0], [%1, {ptx.operands(3, rank)}], [%2];", (), inputs)
    parameters = f"const void* tile, const tl_tensor_map& map, void* barrier, {corner}"
    return ptx.operation(f"tma_load_{rank}d_paired", parameters, body)


def _sides(copy: ir.Copy) -> tuple[ir.Region, ir.Region]:
    """The tensor's side and the tile's."""
    return (copy.src, copy.dst) if copy.src.buffer.memory == ir.GLOBAL else (copy.dst, copy.src)


def box_of(ctx: Context, tile: ir.Region) -> list[int] | None:
    """The largest piece of a tile that one instruction can move, over the tile's axes. It is dense in memory."""
    element_bytes = tile.buffer.dtype.bytes
    panel_bytes = tiles.panel_bytes(ctx, tile.buffer)
    box = list(ir.as_ints(tile.shape))
    if panel_bytes:
        box[-1] = panel_bytes // element_bytes
    is_authors = panel_bytes and tile.buffer.storage.layout != tiles.swizzled(tile.buffer.storage)
    if ctx.launch.by_hand or not tile.is_whole or is_authors:
        return _box_of_slice(ctx, tile, box)
    if max(box[1:], default=0) > _LONGEST_SIDE:
        return None

    # The outermost axis can be cut into equal parts, if each starts on a boundary.
    slice_bytes = math.prod(box[1:]) * element_bytes
    boundary = max(BOX_ALIGNMENT, tiles.SWIZZLED_ROWS * panel_bytes)
    whole = box[0]
    for height in range(min(whole, _LONGEST_SIDE), 0, -1):
        if whole % height == 0 and (height == whole or height * slice_bytes % boundary == 0):
            box[0] = height
            return box if box[-1] * element_bytes % _UNIT_BYTES == 0 else None
    return None


def _box_of_slice(ctx: Context, tile: ir.Region, box: list[int]) -> list[int] | None:
    """The same for any slice, given its extents with the last cut to a panel. An author's rings are such slices."""
    buffer = tile.buffer
    shape = ir.as_ints(tile.shape)
    is_swizzled = bool(tiles.panel_bytes(ctx, buffer))
    grain = max(BOX_ALIGNMENT, tiles.SWIZZLED_ROWS * tiles.panel_bytes(ctx, buffer)) // buffer.dtype.bytes
    if is_swizzled and (shape[-1] % box[-1] or not ctx.prover.divides(box[-1], tile.origin[-1])):
        return None
    if not ir.is_constant(buffer.shape) or buffer.strides is not None:
        return None

    # From the innermost axis outwards, a box stays dense for as long as it takes all that there is.
    outer = tile.axes[:-1]
    steps = [*(tiles.step(buffer, axis, 1) if is_swizzled else math.prod(buffer.dims[axis + 1 :]) for axis in outer), 1]
    size = 1
    for position in reversed(range(len(box))):
        whole = box[position]
        sides = [side for side in range(min(whole, _LONGEST_SIDE), 0, -1) if whole % side == 0]
        fitting = (side for side in sides if side == whole or side * size % grain == 0)
        box[position] = next(fitting, 1) if steps[position] == size else 1
        size *= box[position]
    if box[-1] * buffer.dtype.bytes % _UNIT_BYTES:
        return None

    layout = buffer.storage.layout
    start = layout.position(ADDRESS, tile.origin) if layout else ir.flatten(tile.origin, buffer.shape)
    for side, whole, step in zip(box, shape, steps, strict=True):
        is_panel = is_swizzled and step == 1
        if side != whole and side * step % grain and not is_panel:
            return None
    return box if ctx.prover.divides(grain, ctx.prover.simplify(start)) else None


def is_known_at_launch(tensor: ir.Buffer) -> bool:
    """Whether the tensor is an argument, or a view of one that needs no other sizes."""
    own = (tensor.shape, tensor.steps)
    given = (tensor.storage.shape, tensor.storage.steps)
    return tensor.storage.pointer is None and not ir.loads_in(own) and ir.vars_in(own) <= ir.vars_in(given)


def _is_short(ctx: Context, value: ir.Expr) -> bool:
    """An int32 wraps as in any other copy. A wider value would be cut, and might land inside the tensor."""
    if value.dtype.largest <= ir.INT32.largest:
        return True
    low, high = ctx.prover.bounds(value)
    return low >= ir.INT32.lowest and high <= ir.INT32.largest


def _has_short_coordinates(ctx: Context, region: ir.Region) -> bool:
    """Whether each fits, or can be replaced by one that is outside the tensor too."""
    sides = zip(region.origin, region.extents, region.buffer.shape, strict=True)
    return all(
        all(_is_short(ctx, value) for value in (start, start + extent, size)) or ctx.prover.bounds(size)[1] <= _OUTSIDE
        for start, extent, size in sides
    )


def _coordinate(ctx: Context, index: ir.Expr) -> ir.Expr:
    index = ctx.prover.simplify(index)
    if ctx.launch.by_hand or _is_short(ctx, index):
        return ir.cast(index, ir.INT32)
    lowest = max(index.dtype.lowest, ir.INT32.lowest)
    return ir.select(ir.all_of([index >= lowest, index <= ir.INT32.largest]), ir.cast(index, ir.INT32), _OUTSIDE)


def refusal(ctx: Context, copy: ir.Copy) -> str | None:
    region, tile = _sides(copy)
    tensor = region.buffer
    prover = ctx.prover

    def is_whole_units(elements: ir.Expr) -> bool:
        return prover.divides(8 * _UNIT_BYTES // tensor.dtype.bits, elements)

    if ctx.options.plugin.get("tl.disable_tma_lower"):
        return "TL_DISABLE_TMA_LOWER is set"
    if copy.multicast.bit_count() > 1 and architectures.is_geforce(ctx.chip.name):
        return f"on {ctx.chip.name} it writes only to its own block"
    # What a kernel that is ordered by hand cannot prove of its corners, it tests when it runs: see `_requirements`.
    by_hand = ctx.launch.by_hand
    is_part_stored = not tile.is_whole and region is copy.dst
    if not by_hand and (is_part_stored or (tile.buffer.base is not None and not tile.buffer.ring)):
        return "it moves whole buffers only"
    if not is_known_at_launch(tensor) or len(tensor.shape) > _MOST_DIMENSIONS or tensor.dtype.bits < 8:
        return "it describes at most five dimensions of an argument, in whole bytes"
    ends_in_last_axes = region.axes[-1] == len(tensor.shape) - 1 and tile.axes[-1] == len(tile.extents) - 1
    if not ends_in_last_axes or tensor.steps[-1] is not ir.ONE:
        return "the tile's rows are not contiguous in the tensor"
    if ctx.alignment(tensor) % _UNIT_BYTES or not all(map(is_whole_units, tensor.steps[:-1])):
        return f"{tensor.name} and its rows are not known to be aligned to 16 bytes"
    if not (by_hand or is_whole_units(region.origin[-1])):
        return "the tile is not known to start on 16 bytes; write its first column as a multiple"
    if not all(prover.proves(extent > 0) for extent in tensor.shape):
        return f"{tensor.name} may be empty"
    if not _has_short_coordinates(ctx, ir.Region.whole(tensor) if by_hand else region):
        return "its coordinates have 32 bits, and this tile's may need more"
    if not tiles.is_plain_or_in_panels(tile.buffer.storage):
        return "the tile is swizzled in another way, for the threads that cross its rows"
    if box_of(ctx, tile) is None:
        return "the tile cannot be cut into boxes of at most 256 a side, with rows of whole 16 bytes"
    if copy.adds and tensor.dtype not in _ADDED:
        return f"it cannot add {tensor.dtype}"
    if region is copy.dst:
        if not is_whole_units(tensor.shape[-1]):
            return "it stores whole 16 bytes, which may pass the end of a row"
        # A corner of which nothing is known, as one from a table, is negative so seldom that a slow path will do.
        if not by_hand and any(ir.INT16.lowest < prover.bounds(start)[0] < 0 for start in _straddling(ctx, region)):
            return "it cannot store at a corner that may be negative"
    return None


def _straddling(ctx: Context, region: ir.Region) -> list[ir.Expr]:
    """The coordinates of a corner with which a tile might start before its tensor, and end within it."""
    sides = zip(region.origin, ir.as_ints(region.extents), strict=True)
    return [start for start, size in sides if not (ctx.prover.proves(start >= 0) or ctx.prover.divides(size, start))]


def _requirements(ctx: Context, copy: ir.Copy) -> Iterator[ir.Expr]:
    """What must hold of the corner in the tensor."""
    region, _ = _sides(copy)
    unit = _UNIT_BYTES // region.buffer.dtype.bytes
    if not ctx.prover.divides(unit, region.origin[-1]):
        yield ir.equal(region.origin[-1] % unit, 0)
    for start, extent in zip(region.origin, region.extents, strict=True):
        is_wide = start.dtype.largest > ir.INT32.largest
        if region is copy.dst or is_wide:
            yield start >= 0
        if is_wide:
            yield start <= ir.as_expr(ir.INT32.largest) - extent


def _boxes(ctx: Context, copy: ir.Copy, mode: ir.Mode) -> Iterator[tuple[ir.Address, ir.Var, list[ir.Expr]]]:
    """For each box: its start in the tile, the tensor's descriptor, and its corner in the tensor, innermost first."""
    region, tile = _sides(copy)
    box = box_of(ctx, tile)
    assert box is not None
    side_of_axis = dict(zip(region.axes, box, strict=True))
    sides = [side_of_axis.get(axis, 1) for axis in range(len(region.extents))]
    recipe: dict[str, object] = {"box": sides, "swizzle": tiles.panel_bytes(ctx, tile.buffer)}
    if ctx.launch.cluster > ctx.written.cluster and tiles.has_lone_rows(
        box[-1] * tile.buffer.dtype.bytes, sides[-2::-1]
    ):
        recipe["with_neighbours"] = True
    descriptor = ir.describe(region.buffer, {**recipe, "adds": True} if copy.adds else recipe)
    starts = [range(0, extent, side) for extent, side in zip(ir.as_ints(tile.shape), box, strict=True)]
    for offsets in map(ir.as_exprs, itertools.product(*starts)):
        start = ir.Address(tile.buffer, tile.at(offsets), mode, math.prod(box))
        corner = [_coordinate(ctx, index) for index in reversed(region.at(offsets))]
        yield start, descriptor, corner


def after_threads(ctx: Context, tensor: ir.Buffer) -> ir.Block:
    """No barrier orders TMA after the threads' own stores to a tensor. Only authors' roles mix the two."""
    if not ctx.launch.by_hand:
        return ()
    by_threads = [stmt for stmt in ir.walk(ctx.launch.body) if not stmt.engine and not ir.blocks_of(stmt)]
    return (ir.Call(_FENCE_TENSORS),) if tensor.storage in ir.writes(by_threads) else ()


def _space(ctx: Context) -> str:
    # On those cards, `shared::cluster` becomes a call into the driver's own code, which reserves gigabytes of stack.
    return "cta" if architectures.is_geforce(ctx.chip.name) else "cluster"


def load_of_box(ctx: Context, rank: int, eviction: str) -> ir.Operation:
    return _load(rank, 0, 0, _space(ctx), eviction)


def _expand_load(ctx: Context, copy: ir.Copy, signal: ir.Signal | None) -> Iterator[ir.Stmt]:
    assert signal is not None and signal.channel.state is not None
    barrier = ir.Address(signal.channel.state, (signal.slot,), "rw", 1)
    space = _space(ctx)
    yield from after_threads(ctx, copy.src.buffer)
    for number, (start, descriptor, corner) in enumerate(_boxes(ctx, copy, "w")):
        args: tuple[ir.Expr, ...] = (start, descriptor, barrier, *corner)
        sharing = 0 if ctx.launch.by_hand else ctx.launch.cluster  # An author's load has one sender.
        if copy.multicast and sharing:
            # The blocks alternate from box to box and from slot to slot, so that each sends about half.
            args = (*args, signal.slot + number)
        alone = _load(len(corner), copy.multicast, sharing, space, copy.eviction)
        yield ir.Call(alone if signal.rank is None else _load_for_pair(len(corner)), args, engine=copy.engine)


def _expand_store(ctx: Context, copy: ir.Copy, signal: ir.Signal | None) -> Iterator[ir.Stmt]:
    yield from after_threads(ctx, copy.dst.buffer)
    stores = [
        ir.Call(store_of_box(len(corner), copy.adds), (start, descriptor, *corner), engine=copy.engine)
        for start, descriptor, corner in _boxes(ctx, copy, "r")
    ]
    if ctx.launch.by_hand:
        yield from stores
        return
    # The instruction faults at a negative corner.
    is_valid = ir.all_of(start >= 0 for start in copy.dst.origin if not ctx.prover.proves(start >= 0))
    yield from ir.when(is_valid, stores, _one_by_one(ctx, copy) if _straddling(ctx, copy.dst) else ())


def _one_by_one(ctx: Context, copy: ir.Copy) -> ir.Block:
    """The issuing thread makes the copy itself."""
    src, dst = copy.src, copy.dst
    number = ctx.index("element", ir.product(dst.shape))
    at = ir.unflatten(number, dst.shape)
    value = src.buffer[src.at(at)]
    update = ir.Atomic("add", dst.buffer, dst.at(at), value) if copy.adds else ir.Store(dst.buffer, dst.at(at), value)
    return (ir.For(number, ir.product(dst.shape), (update,), unroll=1),)


LOAD = CopyInstruction(
    name="tma.load",
    source=ir.GLOBAL,
    destination=ir.SHARED,
    engine=LOAD_ENGINE,
    refuses=refusal,
    requires=_requirements,
    expand=_expand_load,
)
STORE = CopyInstruction(
    name="tma.store",
    source=ir.SHARED,
    destination=ir.GLOBAL,
    engine=STORE_ENGINE,
    refuses=refusal,
    requires=_requirements,
    expand=_expand_store,
)
ADD = STORE.model_copy(update={"name": "tma.add", "adds": True})
