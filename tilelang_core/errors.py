"""The one family of exceptions that users see, and the source positions they point at."""

from __future__ import annotations

import linecache
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Span:
    """A line of the user's source. `caller` is the line that called the macro or helper which holds it."""

    file: str
    line: int
    caller: Span | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def quote(self) -> str:
        here = f"  {self}\n    {self.text or '(source unavailable)'}"
        return f"{self.caller.quote()}\n{here}" if self.caller else here


def describe(cause: str, span: Span | None = None, fix: str | None = None) -> str:
    return "\n".join(part for part in (cause, span and span.quote(), fix and f"Fix: {fix}") if part)


class TileLangError(Exception):
    """Something the user can act on: what is wrong, where, and what to do about it."""

    def __init__(self, cause: str, span: Span | None = None, fix: str | None = None) -> None:
        super().__init__(cause, span, fix)
        self.cause, self.span, self.fix = cause, span, fix

    def __str__(self) -> str:
        return describe(self.cause, self.span, self.fix)


class KernelError(TileLangError):
    """The kernel is not a valid program."""


class UnsupportedError(TileLangError):
    """The kernel is valid, but this compiler or target cannot build it."""


class ResourceError(TileLangError):
    """The kernel needs more memory or threads than the chip has."""


class TargetError(TileLangError):
    """A target, plugin, toolchain or device is missing, misnamed or failing."""


class ArgumentError(TileLangError, TypeError, ValueError):
    """A call's arguments do not match the kernel's signature."""


class SimulationError(TileLangError):
    """Running the kernel on `reference` or a simulator found a fault in it."""


class CompilerBug(TileLangError):
    """The compiler broke one of its own rules."""

    def __str__(self) -> str:
        return f"{super().__str__()}\nThis is a bug in the compiler, not in your kernel. Please report it."


class TileLangWarning(UserWarning):
    """The kernel compiles, but may not do what its author meant."""
