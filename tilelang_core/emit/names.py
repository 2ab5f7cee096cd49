"""Turns the user's names into distinct, legal identifiers."""

from __future__ import annotations

import re
from collections.abc import Iterable

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class compl
const const_cast consteval constexpr constinit continue co_await co_return co_yield decltype default delete do double
concept dynamic_cast else enum explicit export extern false float for friend goto if inline int long main mutable
namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
requires restrict return
short signed sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef
typeid typename typeof union unsigned using virtual void volatile wchar_t while xor xor_eq
assert linux unix errno stdin stdout stderr size_t ptrdiff_t NULL NAN INFINITY EOF
"""
_LOOKS_LIKE_A_MACRO = re.compile(r"(INT|UINT|LONG|CHAR|SHRT|FLT|DBL|HUGE|M|FP|MATH)_[A-Z0-9_]+")


class Names:
    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = {*_KEYWORDS.split(), *reserved}
        self._given: dict[object, str] = {}
        self._next_suffix: dict[str, int] = {}

    def of(self, thing: object, wanted: str) -> str:
        if thing not in self._given:
            # Leading and doubled underscores belong to the compiler, and `tl_` to our own helpers.
            stem = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")
            if not stem or stem[0].isdigit() or stem.startswith("tl_") or _LOOKS_LIKE_A_MACRO.fullmatch(stem):
                stem = f"v{stem}"
            name = stem
            while name in self._taken:
                self._next_suffix[stem] = self._next_suffix.get(stem, 0) + 1
                name = f"{stem}_{self._next_suffix[stem]}"
            self._taken.add(name)
            self._given[thing] = name
        return self._given[thing]

    def release(self, thing: object) -> None:
        """Lets the name of something that has gone out of scope be used again."""
        if name := self._given.pop(thing, None):
            self._taken.discard(name)
            self._next_suffix.pop(name.rpartition("_")[0], None)
