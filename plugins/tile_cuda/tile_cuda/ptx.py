"""Wraps PTX instructions as C++ functions."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

from tilelang_core import ir

WARP = 32
WARPGROUP = 4 * WARP
"""The threads that issue Hopper's instructions together."""

_WIDTH = 116
"""Of the lines that are printed, which are then indented a little."""

SHARED_ADDRESS = "TL_FUNCTION unsigned tl_shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }"
IN_FIRST_BLOCK = "0xFEFFFFFF"
"""A mask that takes a shared address to the same place in the first block of a pair."""
TENSOR_MAP = "struct alignas(64) tl_tensor_map { unsigned long long bits[16]; };"


def operands(first: int, count: int) -> str:
    """A vector of numbered operands, such as `{%0, %1}`."""
    return "{" + ", ".join(f"%{number}" for number in range(first, first + count)) + "}"


def registers(constraint: str, array: str, count: int) -> list[str]:
    """An operand of `asm` for each of an array's first elements, such as `"r"(a[0])`."""
    return [f'"{constraint}"({array}[{index}])' for index in range(count)]


def asm(text: str, outputs: Iterable[str] = (), inputs: Iterable[str] = (), memory: bool = True) -> str:
    """An `asm volatile` statement. With `memory`, other accesses stay on their side of it."""
    pieces = [f'"{piece}"' for piece in textwrap.wrap(text, _WIDTH - 6, drop_whitespace=False) or [""]]
    sections = [", ".join(outputs), ", ".join(inputs)]
    if memory:
        sections.append('"memory"')

    lists = "".join(f": {section} " if section else ":" for section in sections).strip()
    line = f"asm volatile({pieces[0]} {lists});"
    if len(pieces) == 1 and len(line) < _WIDTH:
        return line
    wrapped = [textwrap.fill(f": {section}", _WIDTH - 4, subsequent_indent="  ") for section in sections]
    return "asm volatile(\n" + textwrap.indent("\n".join([*pieces, *wrapped]), "    ") + ");"


def function(name: str, parameters: str, body: Sequence[str], result: str = "void") -> str:
    """The definition of an inlined device function."""
    return f"TL_FUNCTION {result} {name}({parameters}) {{\n" + textwrap.indent("\n".join(body), "  ") + "\n}"


def operation(name: str, parameters: str, *body: str, result: str = "void", pure: bool = False) -> ir.Operation:
    """An operation whose calls are printed as calls of such a function."""
    return ir.Operation(name, pure, function(name, parameters, body, result))
