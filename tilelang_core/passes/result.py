"""What the pipeline hands to the printer, the simulator and the runtime."""

from __future__ import annotations

from dataclasses import dataclass

from tilelang_core import ir
from tilelang_core.report import Remark


@dataclass(frozen=True, slots=True)
class Guards:
    """What a specialised variant assumes about a call. The general variant assumes nothing."""

    aligned: tuple[tuple[ir.Buffer, int], ...] = ()
    """Tensors, each with the number of bytes that divides its address."""
    conditions: tuple[ir.Expr, ...] = ()
    """Tests on the dynamic sizes, to be evaluated on unbounded integers."""


@dataclass(frozen=True, slots=True)
class Lowered:
    kernels: tuple[ir.Kernel, ...]
    workspaces: tuple[ir.Buffer, ...]
    """The program's own, then any that the passes added."""
    guards: Guards
    remarks: tuple[Remark, ...]

    @property
    def derived(self) -> dict[ir.Var, ir.Expr]:
        """The sizes that the passes added, each after those that it follows from."""
        return dict(pair for kernel in self.kernels for pair in kernel.derived)
