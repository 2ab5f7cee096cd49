"""What the compiler decided, by the user's lines."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tilelang_core.errors import Span

Topic = Literal["instruction", "conversion", "schedule", "fit", "warning"]


@dataclass(frozen=True, slots=True)
class Remark:
    topic: Topic
    text: str
    span: Span | None = None
    instruction: str | None = None
    """The table row that was taken."""
    passed_over: tuple[str, ...] = ()
    """Each better row, with the reason why it was not."""

    def __str__(self) -> str:
        where = f"line {self.span.line}: " if self.span else ""
        return where + "\n    not ".join((self.text, *self.passed_over))
