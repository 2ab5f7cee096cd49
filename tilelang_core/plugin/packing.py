"""Kernel arguments in C's layout, for runtimes that launch through a C interface."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from tilelang_core import ir
from tilelang_core.plugin.backend import Argument

_CODES = {
    **{"bool": "?", "handle": "P", "float16": "e", "float32": "f", "float64": "d"},
    **{"int4": "b", "int8": "b", "int16": "h", "int32": "i", "int64": "q"},
    **{"uint4": "B", "uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q"},
}
_ALIGNMENT = 128
"""The most that any argument needs: descriptors have this size."""


class ArgumentBlock(threading.local):
    """Storage for one launch's arguments. Each thread that touches it gets its own, allocated once.

    Make one from `EntryPoint.arguments`. `descriptor_bytes` is the size of what `Function.describe` returns.
    """

    def __init__(self, arguments: Sequence[Argument], descriptor_bytes: int = 0) -> None:
        layout = "@"  # Native formats are the quickest to pack.
        offsets = []
        encoders: dict[int, ir.DType] = {}
        for position, argument in enumerate(arguments):
            code = _code(argument, descriptor_bytes)
            if code is None:
                encoders[position] = ir.as_dtype(argument.dtype)
                code = f"{encoders[position].bytes}s"
            layout += "x" * (-struct.calcsize(layout) % min(struct.calcsize(code), _ALIGNMENT))
            offsets.append(struct.calcsize(layout))
            layout += code
        self.size = struct.calcsize(layout)
        """The bytes that hold all arguments, each aligned to its size."""
        self._memory = ctypes.create_string_buffer(self.size + _ALIGNMENT)
        start = -ctypes.addressof(self._memory) % _ALIGNMENT
        self.address = ctypes.addressof(self._memory) + start
        """Where those bytes start."""
        self._table = (ctypes.c_void_p * len(offsets))(*(self.address + offset for offset in offsets))
        self.pointers = ctypes.addressof(self._table)
        """The address of a `void*` array with an entry for each argument."""
        pack = functools.partial(struct.Struct(layout).pack_into, self._memory, start)
        """`pack(*values)` stores the arguments that `Function.launch` was given."""
        self.pack: Callable[..., None] = functools.partial(_encoding, pack, encoders) if encoders else pack


def _code(argument: Argument, descriptor_bytes: int) -> str | None:
    """Its format for `struct`, if there is one."""
    if argument.kind == "tensor":
        return "P"
    if argument.kind == "descriptor":
        return f"{descriptor_bytes}s"
    return _CODES.get(argument.dtype)


def _encoding(pack: Callable[..., None], encoders: dict[int, ir.DType], *values: Any) -> None:
    """Packs floats that `struct` does not know, by way of their bytes."""
    pack(*(encoders[at].numpy.type(value).tobytes() if at in encoders else value for at, value in enumerate(values)))
