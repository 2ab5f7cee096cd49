"""What an author can do about the losses of speed that ptxas reports."""

from __future__ import annotations

_FIXES = {
    "insufficient register": "use a smaller accumulator, or more threads for it, so that it fits with its operands",
    "accumulator registers": "leave the accumulator alone between a product and the wait for it",
    "input registers": "leave a left operand in registers alone between a product and the wait for it",
    "call": "take T.print, assertions and calls of functions that are not inlined out of the kernel",
    "divergent path": "let whole warpgroups take each branch that holds a product",
    "ill formed pipeline": "start each product and wait for it under the same conditions",
}
"""By words of ptxas's reason for making each `wgmma` wait for the one before."""


def explained(line: str) -> str:
    """A line of ptxas's log as a warning."""
    text = line.partition(":")[2].strip()
    reason = text.partition("function '")[0]  # The kernel's name may be anything.
    fix = next((fix for words, fix in _FIXES.items() if words in reason), None)
    return f"{text}. To mend that, {fix}" if fix else text
