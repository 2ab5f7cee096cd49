"""Joins roles that are written one after another into the arms of one branch, since they run side by side.

    if thread < 128: produce()              if thread < 128: produce(); drain()
    if thread >= 128: consume()     ->      else:
    if thread < 128: drain()                    if thread >= 128: consume()

A loop that roles share becomes a loop in each. Only roles that order themselves are joined.
Between others, the compiler may need a barrier.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from tilelang_core import ir
from tilelang_core.ir import explicit
from tilelang_core.ir.facts import Facts
from tilelang_core.layout import tables


class _Role(NamedTuple):
    branch: ir.If
    members: frozenset[int]


def joined(launch: ir.Launch, facts: Facts) -> ir.Launch:
    def role_of(stmt: ir.Stmt) -> _Role | None:
        if not isinstance(stmt, ir.If) or stmt.otherwise or not explicit.shakes_hands([stmt]):
            return None
        holds = tables.evaluate(facts.inlined(stmt.condition), {launch.thread: np.arange(launch.threads)})
        return None if holds is None else _Role(stmt, frozenset(np.flatnonzero(holds).tolist()))

    def role_outside(loop: ir.Stmt) -> ir.Stmt:
        """Of a loop that has nothing but roles, each gets its own, and may run ahead of the others."""
        match loop:
            case ir.For(body=(*names, ir.If() as last)) if all(map(_may_come_first, names)):
                is_role = role_of(dataclasses.replace(last, otherwise=()))
                if is_role and (not last.otherwise or explicit.shakes_hands(last.otherwise)):
                    own = dataclasses.replace(loop, body=(*names, *last.then))
                    others = ir.clone((dataclasses.replace(loop, body=(*names, *last.otherwise)),))
                    otherwise = tuple(map(role_outside, others)) if last.otherwise else ()
                    condition = facts.inlined(last.condition)
                    return dataclasses.replace(last, condition=condition, then=(own,), otherwise=otherwise)
        return loop

    def join(block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        roles: list[_Role] = []
        for stmt in block:
            stmt = role_outside(ir.map_blocks(stmt, join))
            if _may_come_first(stmt):
                result.append(stmt)
                continue
            role = role_of(stmt)
            if role is None or not _add(role, roles):
                result += _chain(roles)
                roles = [role] if role else []
                result += [] if role else [stmt]
        return (*result, *_chain(roles))

    return dataclasses.replace(launch, body=join(_without_shuffles(launch, facts)))


def _without_shuffles(launch: ir.Launch, facts: Facts) -> ir.Block:
    """Authors pass a warp's number through a shuffle, to show that its lanes agree. As a condition, it is a role."""
    threads = {launch.thread: np.arange(launch.threads)}
    known: dict[ir.Var, ir.Expr] = {}
    for stmt in ir.walk(launch.body):
        match stmt:
            case ir.Call(ir.operations.SHUFFLE, (ir.Expr() as value, _, ir.Const(width), _), ir.Var() as result):
                given = ir.substitute(facts.inlined(value), known)
                table = tables.evaluate(given, threads) if ir.vars_in(given) == {launch.thread} else None
                if table is not None and (table == table[threads[launch.thread] // int(width) * int(width)]).all():
                    known[result] = given

    def by_thread(stmt: ir.Stmt) -> ir.Stmt | None:
        if isinstance(stmt, ir.If) and ir.vars_in(condition := facts.inlined(stmt.condition)) & known.keys():
            return dataclasses.replace(stmt, condition=ir.substitute(condition, known))
        return None

    return ir.rewrite(launch.body, stmt=by_thread) if known else launch.body


def _may_come_first(stmt: ir.Stmt) -> bool:
    """Whether it makes no difference which roles have run before it."""
    return isinstance(stmt, ir.Open) or (isinstance(stmt, ir.Let) and not ir.loads_in(stmt))


def _add(role: _Role, roles: list[_Role]) -> bool:
    """Returns whether its threads are those of one of `roles`, or of none."""
    for position, (branch, members) in enumerate(roles):
        if members == role.members:
            roles[position] = _Role(dataclasses.replace(branch, then=branch.then + role.branch.then), members)
            return True
        if members & role.members:
            return False
    roles.append(role)
    return True


def _chain(roles: list[_Role]) -> ir.Block:
    chain: ir.Block = ()
    for branch, _ in reversed(roles):
        chain = (dataclasses.replace(branch, otherwise=chain),)
    return chain
