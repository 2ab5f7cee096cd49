"""The plugin API. `hooks.py` is the manual: start there.

Besides the names here, a plugin may import `tilelang_core.ir`, `layout`, `errors`, `emit`, `simulate.semantics`, and
`lowering`, which has the types that a `Chip` hands to its functions. It never imports another plugin.
"""

from tilelang_core.plugin.backend import Argument, Backend, Binary, EntryPoint, Function, Target
from tilelang_core.plugin.chip import (
    Banks,
    Chip,
    CopyInstruction,
    Engine,
    Lanes,
    MatrixInstruction,
    MatrixOperand,
    Memory,
    Producer,
    RowMove,
    Signals,
    SyncRule,
)
from tilelang_core.plugin.discovery import backends, register, unregister
from tilelang_core.plugin.hooks import CONTRACT_VERSION, hookimpl
from tilelang_core.plugin.options import Options
from tilelang_core.plugin.packing import ArgumentBlock

__all__ = [
    "CONTRACT_VERSION",
    "Argument",
    "ArgumentBlock",
    "Backend",
    "Banks",
    "Binary",
    "Chip",
    "CopyInstruction",
    "Engine",
    "EntryPoint",
    "Function",
    "Lanes",
    "MatrixInstruction",
    "MatrixOperand",
    "Memory",
    "Options",
    "Producer",
    "RowMove",
    "Signals",
    "SyncRule",
    "Target",
    "backends",
    "hookimpl",
    "register",
    "unregister",
]
