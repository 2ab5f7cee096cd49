"""Lets the emitted text run on the host, under a stand-in for `metal_stdlib`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from tile_metal.printer import MetalPrinter
from tilelang_core import ir
from tilelang_core.simulate.host import Host

INCLUDE = Path(__file__).parent / "stand_in"


def _call(kernel: ir.Kernel, values: Sequence[str]) -> str:
    given = list(zip(kernel.arguments, values, strict=True))
    slots = [value for argument, value in given if isinstance(argument, ir.Buffer)]
    words = [f"tl_host::word<{MetalPrinter.types[var.dtype]}>({at})" for var, at in given if isinstance(var, ir.Var)]
    scalars = f"long tl_scalars[] = {{{', '.join(words)}}}; " if words else ""
    places = ["tl_host::block()", "tl_host::blocks()", "tl_host::here().warp", "tl_host::here().lane"]
    return f"{scalars}{kernel.name}({', '.join([*slots, *['tl_scalars'] * bool(words), *places])})"


HOST = Host(prelude="", flags=(f"-I{INCLUDE}", "-fsigned-char"), call=_call)
