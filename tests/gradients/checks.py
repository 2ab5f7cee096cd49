"""Compares a kernel's gradients with torch's."""

import contextlib
import dataclasses
from unittest import mock

import torch

import tilelang
from tilelang_core import ir
from tilelang_core.transforms import block_scales
from tilelang_core.transforms.gradient import saving
from tilelang_core.transforms.gradient.arrange import exchange, sizes, walk


@contextlib.contextmanager
def as_if_large(smallest_side=2):
    """Tiny programs get all that is otherwise worth doing only to large ones."""
    with (
        mock.patch.multiple(saving, WORK_PER_BYTE=0),
        mock.patch.multiple(exchange, FEWEST_MEETING=2),
        mock.patch.multiple(sizes, ENOUGH_BLOCKS=1, SMALLEST_SIDE=smallest_side, MOST_REGISTERS=0, STREAMING_SHARE=0),
        mock.patch.multiple(walk, STREAMING_BLOCKS=1, BLOCKS_TO_MULTIPLY=8, MOST_TURNS=2, FEWEST_TURNS=2),
    ):
        yield


def gradients(function, inputs, seed=0):
    """Those of a random weighting of all results. The inputs are copies, which the function may change."""
    leaves = [each.clone().requires_grad_() for each in inputs if torch.is_tensor(each) and each.is_floating_point()]
    fresh = (leaf.clone() for leaf in leaves)
    given = [next(fresh) if torch.is_tensor(each) and each.is_floating_point() else each for each in inputs]
    results = function(*given)
    results = [results] if torch.is_tensor(results) else list(results)
    generator = torch.Generator().manual_seed(seed)
    loss = sum(
        (each.double() * torch.randn(each.shape, generator=generator).to(each.device).double()).sum()
        for each in results
    )
    found = torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad else [None] * len(leaves)
    found = [torch.zeros_like(leaf) if each is None else each for leaf, each in zip(leaves, found, strict=True)]
    return [each.detach() for each in results], found


def assert_matches(function, reference, inputs, tolerance=1e-10):
    """The reference gets float64. Errors count against the largest element."""
    wide = [each.double() if torch.is_tensor(each) and each.is_floating_point() else each for each in inputs]
    for kind, actual, expected in zip(
        ("result", "gradient"), gradients(function, inputs), gradients(reference, wide), strict=True
    ):
        for number, (one, other) in enumerate(zip(actual, expected, strict=True)):
            scale = max(other.abs().max().item(), 1e-3) if other.numel() else 1
            torch.testing.assert_close(
                one.double(),
                other.double(),
                rtol=0,
                atol=tolerance * scale,
                msg=lambda text, at=f"{kind} {number}": f"{at}: {text}",
            )


def in_float64(kernel, target):
    """The same program, with float64 for every float."""
    program = kernel.prim_func
    expanded = (dataclasses.replace(each, body=block_scales.expand_all(each.body)) for each in program.launches)
    program = dataclasses.replace(program, launches=tuple(expanded))
    names = {
        var: ir.Var(var.name, ir.FLOAT64) for var in program.params if isinstance(var, ir.Var) and var.dtype.is_float
    }
    statements = list(ir.walk(stmt for launch in program.launches for stmt in launch.body))
    for buffer in (*program.buffer_map, *ir.buffers_in(statements)):
        for each in (buffer.storage, buffer):
            if each.dtype.is_float and each not in names:
                names[each] = dataclasses.replace(each, dtype=ir.FLOAT64, base=names.get(each.base))
    lets = (stmt.var for stmt in statements if isinstance(stmt, ir.Let) and stmt.var.dtype.is_float)
    names |= {var: ir.Var(var.name, ir.FLOAT64) for var in lets}

    def widen(expr):
        if isinstance(expr, ir.Const) and expr.dtype.is_float:
            return ir.Const(expr.value, ir.FLOAT64)
        if isinstance(expr, ir.Op) and expr.op == "reinterpret" and expr.dtype.is_float:
            return ir.cast(expr, ir.FLOAT64)
        if isinstance(expr, ir.Op) and expr.dtype.is_float:
            return ir.apply(expr.op, *expr.args, dtype=ir.FLOAT64)
        return (
            ir.Load(names.get(expr.buffer, expr.buffer), expr.indices) if isinstance(expr, ir.Load) else names.get(expr)
        )

    def rebind(stmt):
        stmt = ir.substitute(stmt, {old: new for old, new in names.items() if isinstance(old, ir.Buffer)})
        return dataclasses.replace(stmt, var=names.get(stmt.var, stmt.var)) if isinstance(stmt, ir.Let) else stmt

    launches = tuple(
        dataclasses.replace(each, body=ir.rewrite(each.body, expr=widen, stmt=rebind)) for each in program.launches
    )
    lists = {
        name: tuple(names.get(each, each) for each in getattr(program, name))
        for name in ("params", "outputs", "workspaces")
    }
    return tilelang.compile(dataclasses.replace(program, launches=launches, **lists), target=target)


def saved_elements(kernel):
    """How many elements of loops' states were kept by the derived kernels that have run."""
    derived = list(kernel._derivatives._made.values())
    assert derived
    workspaces = (each for one in derived for each in one.prim_func.workspaces)
    return sum(ir.as_int(each.size) for each in workspaces if each.name.endswith("_saved"))
