"""`kernel.explain()`: lowers a program again under observation, and says what became of it."""

from __future__ import annotations

from collections.abc import Iterable

from tilelang_core import ir
from tilelang_core.plugin import Options, Target
from tilelang_core.report import Remark
from tilelang_core.tools.explain import text
from tilelang_core.tools.explain.notes import Account, account_of
from tilelang_core.tools.explain.recording import Resources, record

__all__ = ["Explanation", "explain", "summary"]


class Explanation(str):
    """The text of the report, which can also give itself as a web page."""

    _account: Account

    def html(self) -> str:
        """One self-contained page, which adds pictures of layouts and memory, and the IR after each pass."""
        from tilelang_core.tools.explain.page import render

        return render(self._account)

    def __repr__(self) -> str:
        return str(self)


def explain(
    program: ir.Program, target: Target, options: Options, resources: Resources, report: Iterable[Remark]
) -> Explanation:
    """`resources` and `report` come from the kernel's build, and hold what only the toolchain could tell."""
    of_toolchain = [remark for remark in report if remark.code == "warning.toolchain"]
    account = account_of(record(program, target, options, resources), of_toolchain)
    explanation = Explanation(text.report(account))
    explanation._account = account
    return explanation


def summary(program: ir.Program, target: Target, options: Options, resources: Resources) -> str:
    """Just what each launch takes of the chip, which needs no simulation."""
    return "\n\n".join(map(text.launch, record(program, target, options, resources).launches))
