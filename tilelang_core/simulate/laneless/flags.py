"""What barriers, events and counters tell a pipe."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from tilelang_core import ir
from tilelang_core.ir import pipes
from tilelang_core.simulate.laneless.core import Core
from tilelang_core.simulate.laneless.order import Counter, Event, Pipe, join
from tilelang_core.simulate.lanes import Lanes


def _fence(core: Core, stmt: ir.Fence, lanes: Lanes) -> None:
    pipe = core.pipe(stmt.engine)
    pipe.knows = pipe.done()


def _drain(core: Core, stmt: pipes.Drain, lanes: Lanes) -> None:
    core.record_elements()
    for pipe in core.pipes.values():
        join(core.scalar.knows, pipe.done())


def _event(core: Core, sender: Pipe, receiver: Pipe, value: ir.Expr) -> tuple[Event, str]:
    number = core.number(value)
    if sender is receiver or not 0 <= number < core.launch.cores.event_count:
        core.fail(f"there is no event {number} from {sender.name} to {receiver.name}")
    return core.events[sender, receiver, number], f"event {number} from {sender.name} to {receiver.name}"


def _set(core: Core, stmt: pipes.SetEvent, lanes: Lanes) -> None:
    sender, receiver = core.pipe(stmt.engine), core.pipe(stmt.receiver)
    event, name = _event(core, sender, receiver, stmt.id)
    if event.setter:
        core.fail(f"{name} holds one bit, and is set again with no wait since {event.setter.span or 'no line'}")
    if receiver is not core.scalar and sender.knows.get(receiver, 0) < event.cleared:
        core.launch.findings.early_sets.add(stmt.span)
    event.setter, event.clock = stmt, sender.done()


def _wait(core: Core, stmt: pipes.WaitEvent, lanes: Lanes) -> None:
    receiver = core.pipe(stmt.engine)
    event, name = _event(core, core.pipe(stmt.sender), receiver, stmt.id)
    if not event.setter:
        core.fail(f"deadlock: {name} is waited for, but has not been set")
    join(receiver.knows, event.clock)
    receiver.time += 1
    event.setter, event.cleared = None, receiver.time


def _post(core: Core, stmt: pipes.Post, lanes: Lanes) -> None:
    pipe, number, launch = core.pipe(stmt.engine), core.number(stmt.id), core.launch
    if pipe is core.scalar or not 0 <= number < launch.cores.counter_count:
        core.fail(f"{pipe.name} cannot set flag {number} of other cores")
    core.grid.progress += 1
    everywhere, kin = stmt.to == "grid", [peer for peer in core.cores if peer.team is core.team]
    counters, senders = (launch.counters, math.prod(core.grid.extents)) if everywhere else (kin[0].counters, 1)
    launch.posts[number] = stmt
    counter = counters.setdefault((number, (core.team.role, stmt.to)), Counter(senders * len(kin)))
    if (known := counter.post(core, pipe.done())) is None:
        return
    if everywhere:
        launch.rises[core.team.role, number].append(known)
        return
    for peer in kin if stmt.to == "kin" else (peer for peer in core.cores if peer not in kin):
        peer.counts[number].append(known)
        if len(peer.counts[number]) > launch.cores.counter_limit:
            core.fail(f"flag {number} of {peer.label} overflows: it is set too often before it is waited for")


def _take(core: Core, stmt: pipes.Take, lanes: Lanes) -> Iterator[Any]:
    number = core.number(stmt.id)
    own, rises = core.counts[number], core.launch.rises[core.team.role, number]
    while not own and len(rises) == core.taken[number]:
        yield core.stall(stmt, lanes, f"the {core.label} waits for flag {number}, which too few cores set")
    core.taken[number] += not own
    join(core.scalar.knows, own.popleft() if own else rises[core.taken[number] - 1])
    core.grid.progress += 1


HANDLERS: dict[type, Callable[..., Any]] = {
    ir.Fence: _fence,
    pipes.Drain: _drain,
    pipes.SetEvent: _set,
    pipes.WaitEvent: _wait,
    pipes.Post: _post,
    pipes.Take: _take,
}
