"""Wraps PTX instructions as C++ functions."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

from tilelang_core import ir

SHARED_ADDRESS = "TL_FUNCTION unsigned tl_shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }"
TENSOR_MAP = "struct alignas(64) tl_tensor_map { unsigned long long bits[16]; };"


def operands(first: int, count: int) -> str:
    """A vector of numbered operands, such as `{%0, %1}`."""
    return "{" + ", ".join(f"%{number}" for number in range(first, first + count)) + "}"


def registers(constraint: str, array: str, count: int) -> list[str]:
    return [f'"{constraint}"({array}[{index}])' for index in range(count)]


def asm(text: str, outputs: Iterable[str] = (), inputs: Iterable[str] = (), memory: bool = True) -> str:
    """An `asm volatile` statement. With `memory`, other accesses stay on their side of it."""
    pieces = [f'"{piece}"' for piece in textwrap.wrap(text, 110, drop_whitespace=False) or [""]]
    sections = [", ".join(outputs), ", ".join(inputs), *['"memory"'] * memory]
    line = f"asm volatile({pieces[0]} {''.join(f': {section} ' if section else ':' for section in sections).strip()});"
    if len(pieces) == 1 and len(line) < 116:
        return line
    lists = (textwrap.fill(f": {section}", 112, subsequent_indent="  ") for section in sections)
    return "asm volatile(\n" + textwrap.indent("\n".join([*pieces, *lists]), "    ") + ");"


def function(name: str, parameters: str, body: Sequence[str], result: str = "void") -> str:
    return f"TL_FUNCTION {result} {name}({parameters}) {{\n" + textwrap.indent("\n".join(body), "  ") + "\n}"


def operation(name: str, parameters: str, *body: str, result: str = "void", pure: bool = False) -> ir.Operation:
    return ir.Operation(name, pure, function(name, parameters, body, result))
