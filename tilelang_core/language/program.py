"""Turns a finished trace into a program."""

from __future__ import annotations

from collections.abc import Sequence

from tilelang_core import ir
from tilelang_core.errors import KernelError, Span
from tilelang_core.language.buffers import Buffer
from tilelang_core.language.source import Source
from tilelang_core.language.trace import Trace


def finished(trace: Trace, order: Sequence[str], returned: object, source: Source | None = None) -> ir.Program:
    """`order` names the run-time parameters, and `returned` is what the body gave back."""
    outputs = _outputs(trace, returned)
    params = (*(trace.params[name] for name in order), *outputs)
    scalars = [param for param in params if isinstance(param, ir.Var)]
    sizes = tuple(part for part in ir.parts(*params) if isinstance(part, ir.Var) and part not in scalars)
    known = {*scalars, *ir.vars_in(*params[: len(order)])}
    for buffer in (*outputs, *trace.workspaces):
        _require_known(ir.vars_in(buffer), known, buffer.span)
    for launch in trace.launches:
        _require_known(ir.vars_in(launch.grid), known, launch.span)
        _check_scopes(launch.body, {*known, *launch.blocks, launch.thread})
    return ir.Program(
        trace.name,
        params,
        tuple(trace.launches),
        sizes,
        outputs,
        tuple(trace.workspaces),
        mentioned=tuple(
            each for each in params if isinstance(each, ir.Buffer) and source and source.mentions(each.name)
        ),
        pass_configs=tuple(trace.pass_configs.items()),
        compile_flags=tuple(trace.compile_flags),
        span=trace.span,
        target=trace.target,
        pointers=tuple(trace.pointers.values()),
        ignored=tuple(trace.ignored),
    )


def _outputs(trace: Trace, returned: object) -> tuple[ir.Buffer, ...]:
    values = returned if isinstance(returned, tuple | list) else () if returned is None else (returned,)
    outputs = tuple(value.node for value in values if isinstance(value, Buffer) and value.node in trace.outputs)
    if len(set(outputs)) != len(values):
        cause = f"{trace.name} returns `{returned!r}`, but a kernel can only return tensors made by T.empty, once each."
        raise KernelError(cause, trace.span, "Declare each output with T.empty, or write into a parameter.")
    for buffer in trace.outputs:
        if buffer not in outputs:
            fix = "Return it, or use T.alloc_global for a workspace."
            raise KernelError(f"{buffer.name} is made by T.empty, but is not returned.", buffer.span, fix)
    return outputs


def _require_known(used: set[ir.Var], known: set[ir.Var], span: Span | None) -> None:
    if missing := sorted(var.name for var in used if var not in known):
        raise KernelError(
            f"`{missing[0]}` has no value here.",
            span,
            "A T.dynamic size must be in the shape or strides of an input tensor. "
            "Any other value ends with its loop or branch, unless it is kept in a T.alloc_var.",
        )


def _check_scopes(block: ir.Block, known: set[ir.Var]) -> None:
    """Catches a value that left its scope in a Python container, where no name could be watched."""
    introduced: list[ir.Var] = []
    for stmt in block:
        _require_known(ir.vars_in(stmt), known, stmt.span)
        bound, nested = ir.bound_by(stmt), ir.blocks_of(stmt)
        known.update(bound)
        for inner in nested:
            _check_scopes(inner, known)
        if nested:
            known.difference_update(bound)
        else:
            introduced += bound
    known.difference_update(introduced)
