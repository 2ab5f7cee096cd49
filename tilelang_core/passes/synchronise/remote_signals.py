"""Has every block of a cluster free a slot before any of them fills it again.

Needs the channels of `signals.py`. A multicast load overwrites a tile in all of the cluster's blocks, so the channels
on which its engine waits are made remote. For a pair of blocks with four warps each:

    Channel(b_free, arrivals=4)     ->     Channel(b_free, arrivals=8, remote=True)

The channels that announce loaded data stay as they are: each block counts the bytes that land in it, whoever sent them.

Where blocks multiply in pairs, both signal to the first one's engine, and that signals to both.
"""

from __future__ import annotations

import dataclasses
import functools

from tilelang_core import ir
from tilelang_core.passes.context import Context


def signal_across_cluster(ctx: Context, body: ir.Block) -> ir.Block:
    if pairing := {stmt.engine for stmt in ir.walk(body) if isinstance(stmt, ir.Gemm) and stmt.paired}:
        return _with_one_engine(ctx, body, pairing.pop())
    loaders = {stmt.engine for stmt in ir.walk(body) if isinstance(stmt, ir.Copy) and stmt.multicast}
    if not loaders:
        return body
    remote: dict[ir.Channel, ir.Channel] = {}

    def make_remote(stmt: ir.Stmt) -> ir.Stmt | None:
        if not isinstance(stmt, ir.Signal | ir.Await) or stmt.channel.receiver not in loaders:
            return None
        local = stmt.channel
        if local not in remote:
            remote[local] = dataclasses.replace(local, arrivals=local.arrivals * ctx.launch.cluster, remote=True)
        return dataclasses.replace(stmt, channel=remote[local])

    return ir.rewrite(body, stmt=make_remote)


def _with_one_engine(ctx: Context, body: ir.Block, engine: str) -> ir.Block:
    @functools.cache
    def joined(channel: ir.Channel) -> ir.Channel:
        if channel.sender == engine:
            return dataclasses.replace(channel, remote=True)
        return dataclasses.replace(channel, arrivals=channel.arrivals * ctx.launch.cluster)

    def join(stmt: ir.Stmt) -> ir.Stmt | None:
        if not isinstance(stmt, ir.Signal | ir.Await) or engine not in (stmt.channel.sender, stmt.channel.receiver):
            return None
        if isinstance(stmt, ir.Signal) and stmt.channel.receiver == engine:
            stmt = dataclasses.replace(stmt, rank=ir.ZERO)
        return dataclasses.replace(stmt, channel=joined(stmt.channel))

    return ir.rewrite(body, stmt=join)
