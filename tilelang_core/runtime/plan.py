"""A compiled variant's launches, as data that can be stored and needs no compiler to run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import JsonValue, PositiveInt

from tilelang_core import ir
from tilelang_core.errors import Span
from tilelang_core.passes.result import Lowered
from tilelang_core.plugin.backend import Argument, EntryPoint
from tilelang_core.plugin.chip import Chip, Model
from tilelang_core.runtime.formula import Formula, formula_of
from tilelang_core.runtime.signature import Name, Signature, Tensor, name_all, tensor_of

RESIDENT_BLOCKS = "resident_blocks"


class Descriptor(Model):
    tensor: Tensor
    """A view, with strides, of the parameter or workspace of that name."""
    recipe: dict[str, JsonValue]


class Launch(Model):
    entry_point: EntryPoint
    arguments: tuple[Name | Descriptor, ...]
    grid: tuple[Formula, Formula, Formula]
    max_grid: tuple[int, int, int]
    shared_bytes: Formula
    max_shared_bytes: int


class Plan(Model):
    signature: Signature
    derived: tuple[tuple[Name, Formula], ...] = ()
    """Further sizes, which are worked out in this order."""
    workspaces: tuple[Tensor, ...] = ()
    aligned: dict[Name, PositiveInt] = {}  # noqa: RUF012 (pydantic copies defaults)
    """With `conditions`, the guards: a call that fails one goes to the general variant."""
    conditions: tuple[Formula, ...] = ()
    launches: tuple[Launch, ...] = ()


def interpreted_plan(program: ir.Program, signature: Signature) -> Plan:
    names = name_all([*program.params, *program.sizes, *program.workspaces])
    return Plan(signature=signature, workspaces=tuple(tensor_of(buffer, names) for buffer in program.workspaces))


def plan_of(program: ir.Program, signature: Signature, lowered: Lowered, chip: Chip, general: bool) -> Plan:
    names = name_all([*program.params, *program.sizes, *lowered.workspaces, *lowered.derived])
    conditions = dict.fromkeys([*lowered.guards.conditions, *(() if general else _described_tensors_exist(lowered))])
    return Plan(
        signature=signature,
        derived=tuple((names[size], formula_of(value, names, program.span)) for size, value in lowered.derived.items()),
        workspaces=tuple(_workspace_of(buffer, program, names) for buffer in lowered.workspaces),
        aligned={
            names[buffer.storage]: alignment
            for buffer, alignment in sorted(lowered.guards.aligned, key=lambda guard: guard[1])
            if alignment > 1
        },
        conditions=tuple(formula_of(test, names, program.span) for test in conditions if test is not ir.TRUE),
        launches=tuple(_launch_of(kernel, names, chip, program.span) for kernel in lowered.kernels),
    )


def _workspace_of(buffer: ir.Buffer, program: ir.Program, names: Mapping[Any, str]) -> Tensor:
    """One that a pass has added takes its shape from a grid, where a negative extent just means no blocks."""
    tensor = tensor_of(buffer, names)
    if not buffer.workspace:
        return tensor
    shape = (extent if extent in program.sizes else ir.binary("max", extent, 0) for extent in buffer.shape)
    return tensor.model_copy(update={"shape": tuple(formula_of(extent, names, buffer.span) for extent in shape)})


def _described_tensors_exist(lowered: Lowered) -> Iterator[ir.Expr]:
    """Hardware has no descriptor for an empty tensor."""
    for kernel in lowered.kernels:
        for argument in kernel.arguments:
            if isinstance(argument, ir.Descriptor):
                yield from (extent > 0 for extent in argument.tensor.shape)


def _with_float_atomics(kernel: ir.Kernel) -> Iterator[ir.Buffer]:
    for stmt in ir.walk(kernel.body):
        if isinstance(stmt, ir.Move) and stmt.adds:
            yield stmt.dst.buffer.storage
        elif isinstance(stmt, ir.Atomic) and stmt.buffer.dtype.is_float and stmt.op in ("add", "max", "min"):
            yield stmt.buffer.storage


def _launch_of(kernel: ir.Kernel, names: Mapping[Any, str], chip: Chip, span: Span | None) -> Launch:
    kinds: list[Argument] = []
    arguments: list[str | Descriptor] = []
    updated = set(_with_float_atomics(kernel))
    for argument in kernel.arguments:
        if isinstance(argument, ir.Descriptor):
            strides = tuple(formula_of(step, names, span) for step in argument.tensor.steps)
            tensor = tensor_of(argument.tensor, names).model_copy(update={"strides": strides})
            kinds.append(Argument(kind="descriptor", dtype=tensor.dtype))
            arguments.append(Descriptor(tensor=tensor, recipe=_as_json(argument.recipe)))
        elif isinstance(argument, ir.Buffer):
            kinds.append(Argument(kind="tensor", dtype=argument.dtype, float_atomics=argument.storage in updated))
            arguments.append(names[argument.storage])
        else:
            kinds.append(Argument(kind="scalar", dtype=argument.dtype))
            arguments.append(names[argument])
    grid_names = {**names, ir.RESIDENT_BLOCKS: RESIDENT_BLOCKS}
    x, y, z = (formula_of(extent, grid_names, span) for extent in (*kernel.grid, ir.ONE, ir.ONE)[:3])
    shared = chip.memory(ir.SHARED)
    return Launch(
        entry_point=EntryPoint(
            name=kernel.name,
            threads=kernel.thread_shape,
            arguments=tuple(kinds),
            cooperative=kernel.cooperative,
            dependent=kernel.dependent,
            cluster=kernel.cluster,
        ),
        arguments=tuple(arguments),
        grid=(x, y, z),
        max_grid=chip.lanes.max_grid if chip.lanes else (int(ir.INT32.largest),) * 3,
        shared_bytes=formula_of(kernel.memory_use.get(ir.SHARED, ir.ZERO), names, span),
        max_shared_bytes=shared.capacity if shared else 0,
    )


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    return [_as_json(item) for item in value] if isinstance(value, tuple | list) else value
