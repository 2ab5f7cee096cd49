"""What a simulation measures, beyond the kernel's results."""

from __future__ import annotations

from dataclasses import dataclass, field

from tilelang_core.errors import Span


@dataclass
class Findings:
    bank_conflicts: dict[Span | None, int] = field(default_factory=dict)
    """For each line that has any: the extra turns that its accesses took, over all warps and blocks."""

    def count_conflicts(self, span: Span | None, extra_turns: int) -> None:
        if extra_turns:
            self.bank_conflicts[span] = self.bank_conflicts.get(span, 0) + extra_turns

    def __str__(self) -> str:
        worst_first = sorted(self.bank_conflicts.items(), key=lambda item: -item[1])
        lines = (f"{span or 'no line'}: {count} bank conflicts" for span, count in worst_first)
        return "\n".join(lines) or "no bank conflicts"
