"""Checks that a kernel which may start early loads nothing before it has waited for the launch ahead of it.

ptxas takes a `__restrict__` tensor that is only read to be constant, and so may move its loads above that wait.
"""

from __future__ import annotations

import struct

from tile_cuda import clamps

WAIT = "griddepcontrol.wait;"

# Opcodes, as nvdisasm decodes them.
_OPCODE_MASK = 0x1FF
_ACQBULK, _LDG, _BRA = 0x02E, 0x181, 0x147


def may_load_early(cubin: bytes) -> bool:
    """A branch ahead of the wait counts too, since it could lead to a load."""
    for code in clamps.code_sections(cubin):
        opcodes = [low & _OPCODE_MASK for low, _ in struct.iter_unpack("<QQ", code)]
        if _ACQBULK in opcodes and {_LDG, _BRA} & set(opcodes[: opcodes.index(_ACQBULK)]):
            return True
    return False
