"""What a plugin fills in: its names, the description of its chip, and what it builds and launches."""

from tilelang_core.plugin.backend import Argument, Backend, Binary, CommandOption, Device, EntryPoint, Function, Target
from tilelang_core.plugin.chip import (
    BankRule,
    Banks,
    Chip,
    Clock,
    CopyInstruction,
    Cores,
    Engine,
    Lanes,
    MatrixInstruction,
    MatrixOperand,
    Memory,
    Pass,
    Producer,
    RowMove,
    Signals,
    SyncRule,
    VectorInstruction,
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
    "BankRule",
    "Banks",
    "Binary",
    "Chip",
    "Clock",
    "CommandOption",
    "CopyInstruction",
    "Cores",
    "Device",
    "Engine",
    "EntryPoint",
    "Function",
    "Lanes",
    "MatrixInstruction",
    "MatrixOperand",
    "Memory",
    "Options",
    "Pass",
    "Producer",
    "RowMove",
    "Signals",
    "SyncRule",
    "Target",
    "VectorInstruction",
    "backends",
    "hookimpl",
    "register",
    "unregister",
]
