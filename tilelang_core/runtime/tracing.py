"""The little that a call must know of torch's tracers. It imports no torch; `torch_ops` does the rest."""

from __future__ import annotations

import itertools
import sys
import weakref
from typing import Any

_numbers = itertools.count()
_enrolled: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def is_tracing() -> bool:
    """Whether torch is recording calls, so that tensors may be fake. Ask only once `torch._dynamo` is imported."""
    torch = sys.modules["torch"]
    return torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack() > 0  # type: ignore[no-any-return]


def enrol(callee: object) -> str:
    """A token for a kernel or a `jit` function. A graph can hold a string, and unlike a number it stays constant."""
    token = f"callee{next(_numbers)}"
    _enrolled[token] = callee
    return token


def enrolled(token: str) -> Any:
    return _enrolled[token]
