"""What the cost model expects of a traced configuration, and whether it can be believed."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from tilelang_core import ir
from tilelang_core.analysis import cost, dataflow
from tilelang_core.errors import TileLangError
from tilelang_core.passes import driver
from tilelang_core.plugin.chip import Chip
from tilelang_core.plugin.targets import REFERENCE, plugin_of
from tilelang_core.runtime.kernel import Request
from tilelang_core.runtime.tuning.settings import Config

_USUAL_SIZE = 4096
"""Stands for a size that nothing gives."""


class Estimate(NamedTuple):
    config: Config
    latency: float
    """In milliseconds. It is infinite if the configuration is invalid or cannot fit, and 0 where there is no model."""
    doubt: str = ""
    """Why the estimate may be far off, if there is a reason."""


class Forecast(NamedTuple):
    estimate: Estimate
    kernel: Hashable = None
    """If set, it is equal for configurations that the compiler recuts into one and the same kernel."""


def forecast(config: Config, request: Request, inputs: Sequence[Any] | None) -> Forecast:
    """`inputs` are the arguments of a call, which give the dynamic sizes."""
    program, target, options = request
    chip = None if target == REFERENCE else plugin_of(target).require("tilelang_chip", target=target, options=options)
    if chip is None or not _has_model(chip):
        return Forecast(Estimate(config, 0, f"there is no cost model for {target}"))
    try:
        final = driver.with_final_tiles(program, chip, options)
    except TileLangError as error:
        return Forecast(invalid(config, error))
    given = _sizes_in(program, inputs or ())
    integers = [
        each for each in (*program.sizes, *program.params) if isinstance(each, ir.Var) and each.dtype.is_integer
    ]
    sizes = {var: ir.Const(given.get(var, _USUAL_SIZE), var.dtype) for var in integers}
    seconds = sum(_seconds(final, launch, chip, sizes) for launch in final.launches)

    unknown = [var for var in integers if var not in given]
    doubt = next(filter(None, (_doubt(launch, unknown) for launch in program.launches)), "")
    if target.simulated or not chip.rates.are_measured:
        doubt = f"the rates of {target} have not been measured"
    return Forecast(Estimate(config, seconds * 1000, doubt), (ir.show(final), options.model_dump_json()))


def _seconds(program: ir.Program, launch: ir.Launch, chip: Chip, given: dict[ir.Var, ir.Const]) -> float:
    sizes = dict(given)
    for var, value in launch.derived:
        sizes[var] = ir.Const(ir.as_ints([ir.substitute(value, sizes)])[0])
    if ir.substitute(launch.runs, sizes) is ir.FALSE:
        return 0
    by_name = {var.name: int(size) for var, size in sizes.items()}
    return cost.seconds(dataclasses.replace(program, launches=(launch,)), chip, by_name)


def invalid(config: Config, error: Exception) -> Estimate:
    return Estimate(config, math.inf, f"{type(error).__name__}: {error}")


def _has_model(chip: Chip) -> bool:
    return chip.lanes is not None and not chip.lanes.sequential


def _sizes_in(program: ir.Program, inputs: Sequence[Any]) -> Mapping[ir.Var, int]:
    sizes: dict[ir.Var, int] = {}
    for param, given in zip((each for each in program.params if each not in program.outputs), inputs, strict=False):
        if isinstance(param, ir.Var) and isinstance(given, int):
            sizes[param] = given
        elif isinstance(param, ir.Buffer) and hasattr(given, "shape"):
            extents = zip(param.shape, given.shape, strict=False)
            sizes |= {extent: int(size) for extent, size in extents if isinstance(extent, ir.Var)}
    return sizes


def _doubt(launch: ir.Launch, unknown: Sequence[ir.Var]) -> str:
    """The model counts products and the bytes that feed them, so it must see how many there are."""
    body = launch.body
    if not dataflow.contains(body, ir.Gemm):
        return "it has no gemm"
    if launch.by_hand:
        return "it is ordered by hand"
    if dataflow.may_wait(body) or dataflow.calls_foreign_code(body) or dataflow.contains(body, ir.Jump):
        return "it waits, jumps or calls foreign code"
    control = [
        stmt for stmt in ir.walk(body) if isinstance(stmt, ir.For | ir.If) and dataflow.contains([stmt], ir.Gemm)
    ]
    for var in unknown:
        if var in ir.vars_in(launch.grid) or dataflow.depends_on(control, dataflow.tainted(body, [var])):
            return f"nothing gives the value of {var.name}"
    from_data = dataflow.tainted(
        body, [buffer for buffer in ir.reads(body) if buffer.memory == ir.GLOBAL], results=True
    )
    return "how much it multiplies depends on its data" if dataflow.depends_on(control, from_data) else ""
