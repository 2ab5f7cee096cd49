"""The derived program: its parameters, and the order of its launches."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from tilelang_core import ir
from tilelang_core.transforms.gradient import flow, replay, saving, subset, whole_tensors
from tilelang_core.transforms.gradient.flow import Underivable, Value, is_tensor
from tilelang_core.transforms.gradient.launches import Backward

AND = "_and_"
"""It joins the names of gradients that are one tensor."""


def is_differentiable(param: Value) -> bool:
    """A gradient has its parameter's type, which must have a sign."""
    return param.dtype.is_float and param.dtype.bits >= 8 and param.dtype.lowest < 0


def values_read(program: ir.Program) -> set[ir.Buffer]:
    """The tensors whose old values the derived program may need."""
    return set().union(*(subset.values_read(launch.body) for launch in program.launches))


def worth_saving(program: ir.Program) -> list[saving.Saved]:
    """What the forward call should keep, if all its results and inputs get gradients."""
    result: list[saving.Saved] = []
    for number, launch in enumerate(program.launches):
        if saving.has_long_loop(launch):
            floats = [each for each in _used_by(launch) if isinstance(each, ir.Buffer) and is_differentiable(each)]
            gradients = {each: whole_tensors.dense(each.name, each, each.dtype) for each in floats if is_tensor(each)}
            active = gradients.keys() & subset.values_read(launch.body)
            backward = Backward(program, launch, active, gradients, {}, (), False)
            with contextlib.suppress(Underivable, RecursionError):
                nodes = backward.sweep()
                result += saving.worth_saving(program, backward.space, nodes, number)
    return result


def derive(
    program: ir.Program,
    of: Sequence[ir.Buffer],
    wrt: Sequence[Value],
    deterministic: bool,
    saved: Sequence[saving.Saved] = (),
    rearranges: bool = True,
) -> ir.Program:
    """A program from the inputs of `program`, and the gradients of the results `of`, to those of the inputs `wrt`.

    An input that `program` writes is given as it was before. A scalar's gradient is a tensor of one element.
    What was `saved` comes after the gradients. Unless it `rearranges`, each launch keeps its grid and its tiles.
    """
    try:
        return _derive(program, of, wrt, deterministic, saved, rearranges)
    except RecursionError:
        raise Underivable("a chain of its values is too long to follow", program.span, "keep some in tiles") from None


def _derive(
    program: ir.Program,
    of: Sequence[ir.Buffer],
    wrt: Sequence[Value],
    deterministic: bool,
    saved: Sequence[saving.Saved],
    rearranges: bool,
) -> ir.Program:
    _refuse_addresses(program)
    scalars: dict[ir.Expr, ir.Buffer] = {
        var: ir.Buffer(var.name, (ir.ONE,), flow.wide(var.dtype), ir.GLOBAL) for var in wrt if isinstance(var, ir.Var)
    }
    arriving = {tensor: whole_tensors.dense(f"d{tensor.name}", tensor, tensor.dtype) for tensor in of}
    gradients, again, actives = dict(arriving), replay.Replay(program), _activity(program, wrt)
    launches: list[ir.Launch] = []
    for number, launch in reversed(list(enumerate(program.launches))):
        seeded = ir.writes(launch.body) & gradients.keys()
        if seeded and not actives[number].isdisjoint(_used_by(launch)):
            earlier = set().union(*map(_used_by, program.launches[:number]))
            final = {each for each in wrt if isinstance(each, ir.Buffer) and each not in earlier}
            own = [each for each in saved if each.launch == number]
            backward = Backward(
                program, launch, actives[number], gradients, scalars, final, deterministic, own, rearranges
            )
            launches += (replay.on(each, again.before[number]) for each in backward.launches())
        else:
            gradients = {tensor: each for tensor, each in gradients.items() if tensor not in seeded}

    outputs, names = [], {}
    for param in wrt:
        tensor = scalars[param] if isinstance(param, ir.Var) else param
        name = f"d{tensor.name}_before" if tensor in arriving else f"d{tensor.name}"
        outputs.append(out := whole_tensors.dense(name, tensor, tensor.dtype))
        found = gradients.get(tensor)
        if found is None:
            launches += whole_tensors.clear(out, program.span)
        elif found.dtype == out.dtype and found is not arriving.get(tensor):
            names[found] = out
        else:
            launches += whole_tensors.copy(found, out, program.span)
    launches = [replay.on(each, names) for each in (*again.needed_by(launches), *launches)]

    name = f"{program.name}_gradient"
    inputs = (param for param in program.params if param not in program.outputs)
    params = (*inputs, *arriving.values(), *(each.place.buffer for each in saved), *outputs)
    used = dict.fromkeys(each.storage for launch in launches for each in ir.buffers_in(launch.body))
    return dataclasses.replace(
        program,
        name=name,
        params=params,
        launches=tuple(dataclasses.replace(each, name=f"{name}_{number}") for number, each in enumerate(launches)),
        outputs=tuple(outputs),
        workspaces=tuple(each for each in used if is_tensor(each) and each not in params),
        mentioned=tuple(outputs),
    )


def without_repeats(program: ir.Program) -> tuple[ir.Program, list[int]]:
    """Outputs that get the same copy, as the terms of a sum do, become one. Gives where each of them is then."""
    statements = [stmt for launch in program.launches for stmt in ir.walk(launch.body)]
    blocks = [*(launch.body for launch in program.launches), *(b for stmt in statements for b in ir.blocks_of(stmt))]
    uses = Counter(each.storage for stmt in statements for each in ir.parts(stmt) if isinstance(each, ir.Buffer))
    once = {output for output in program.outputs if uses[output] == 1}
    firsts: dict[ir.Buffer, ir.Buffer] = {}
    dropped: dict[ir.Stmt, ir.Block] = {}
    for one, other in (pair for block in blocks for pair in itertools.pairwise(block)):
        if isinstance(one, ir.Copy) and isinstance(other, ir.Copy) and {one.dst.buffer, other.dst.buffer} <= once:
            a, b = ((each.src, each.dst.origin, each.dst.buffer.shape, each.dst.buffer.dtype) for each in (one, other))
            if a == b:
                firsts[other.dst.buffer], dropped[other] = firsts.get(one.dst.buffer, one.dst.buffer), ()
    kept = [each for each in program.outputs if each not in firsts]
    names: dict[Any, ir.Buffer] = {}
    for first in firsts.values():
        alike = (each.name for each in program.outputs if firsts.get(each, each) is first)
        names[first] = dataclasses.replace(first, name=AND.join(alike))
    launches = (dataclasses.replace(each, body=ir.replace_statements(each.body, dropped)) for each in program.launches)
    outputs = tuple(names.get(each, each) for each in kept)
    result = dataclasses.replace(
        program,
        params=tuple(names.get(each, each) for each in program.params if each not in firsts),
        launches=tuple(replay.on(each, names) for each in launches),
        outputs=outputs,
        mentioned=outputs,
    )
    return result, [kept.index(firsts.get(each, each)) for each in program.outputs]


def _used_by(launch: ir.Launch) -> set[Value]:
    return flow.values_in(*ir.walk(launch.body), [value for _, value in launch.safe_values])


def _refuse_addresses(program: ir.Program) -> None:
    """What an address points to may be any argument."""
    pointers = {param for param in program.params if param.dtype == ir.HANDLE}
    for stmt in ir.walk(stmt for launch in program.launches for stmt in launch.body):
        for part in ir.parts(stmt):
            if part in pointers or (isinstance(part, ir.Buffer) and part.storage.pointer is not None):
                raise Underivable("it reaches a tensor through an address", stmt.span, "pass the tensor itself")


def _activity(program: ir.Program, wrt: Collection[Value]) -> list[set[Value]]:
    """What may depend on `wrt` before each launch."""
    result, active, hidden = [], set(wrt), set[Value]()
    for launch in program.launches:
        result.append(set(active))
        used, written = _used_by(launch), {each for each in ir.writes(launch.body) if is_tensor(each)}
        handling = next(filter(_handles_bits, ir.walk(launch.body)), None)
        if handling and not hidden.isdisjoint(used):
            raise Underivable("floats pass between its launches as bits", handling.span, "keep them in a float tensor")
        if not active.isdisjoint(used):
            active |= {each for each in written if each.dtype.is_float}
        if not hidden.isdisjoint(used) or (handling and not active.isdisjoint(used)):
            hidden |= {each for each in written if not each.dtype.is_float}
    return result


def _handles_bits(stmt: ir.Stmt) -> bool:
    if isinstance(stmt, ir.Call) and stmt.operation == ir.operations.EXTERN:
        return True
    return any(
        (isinstance(part, ir.Op) and part.op == "reinterpret")
        or (isinstance(part, ir.Buffer) and part.dtype != part.storage.dtype)
        for part in ir.parts(stmt)
    )
