"""Lets kernels that say `from tvm import tirx` trace.

They were written for a TVM whose expressions were the language's own, and ours are not. So once the real TVM is
imported, by anyone, it gains the old names that it lacks, and its few scalar builders make our values when a kernel
that is being traced calls them. Every other call is TVM's own. Nothing here imports it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from tilelang_core import ir
from tilelang_core.language import scalars
from tilelang_core.language.diagnostics import unsupported
from tilelang_core.language.trace import tracing
from tilelang_core.language.values import Value

_SPELT_ALIKE = (
    *("reinterpret", "if_then_else", "floordiv", "floormod", "truncdiv", "truncmod", "shift_left", "shift_right"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "exp", "exp2", "log", "log2", "sqrt", "floor", "ceil"),
)
FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(scalars, name) for name in _SPELT_ALIKE},
    **{"min": scalars.minimum, "max": scalars.maximum, "abs": scalars.absolute},
    "const": lambda value, dtype=None: scalars.cast(value, dtype or type(value)),
    "all": lambda *conditions: functools.reduce(scalars.And, conditions, Value(ir.TRUE)),
    "any": lambda *conditions: functools.reduce(scalars.Or, conditions, Value(ir.FALSE)),
}
_CLASSES: dict[str, Callable[..., Value]] = {
    "Cast": scalars.Cast,
    "Select": scalars.Select,
    "Min": scalars.minimum,
    "Max": scalars.maximum,
}


def _called_by_a_kernel() -> bool:
    """TVM and our passes get TVM's own builders even during a trace, since a kernel's body can compile another."""
    package = sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]
    return tracing() is not None and package not in ("tvm", "tvm_ffi", "tilelang_core")


def _either(ours: Callable[..., Value], theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (ours if _called_by_a_kernel() else theirs)(*args, **kwargs)

    return dispatch


def _constructor(ours: Callable[..., Value], theirs: Callable[..., Any]) -> Callable[..., Any]:
    return lambda cls, *args, **kwargs: ours(*args, **kwargs) if args and _called_by_a_kernel() else theirs(cls)


def _no_visitors(*_: object, **__: object) -> None:
    raise unsupported("Programs are not TVM IR, so TVM's visitors cannot walk them.", "Change the kernel's source.")


def _adapt(tvm: Any) -> None:
    tirx: Any = getattr(tvm, "tirx", None)
    if not all(hasattr(tirx, name) for name in _CLASSES):
        return
    for name, function in FUNCTIONS.items():
        if hasattr(tirx, name):
            setattr(tirx, name, _either(function, getattr(tirx, name)))
    for name, function in _CLASSES.items():
        node = getattr(tirx, name)
        node.__new__ = staticmethod(_constructor(function, node.__new__))
    for module in (tirx, tvm.ir):
        vars(module).setdefault("PrimExpr", Value)
    sys.modules.setdefault("tvm.tir", vars(tvm).setdefault("tir", tirx))
    if PathFinder.find_spec("stmt_functor", tirx.__path__) is None:
        visitors: Any = ModuleType("tvm.tirx.stmt_functor")
        visitors.ir_transform = visitors.post_order_visit = _no_visitors
        tirx.stmt_functor = sys.modules[visitors.__name__] = visitors


class _AfterImport:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "tvm" else None
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                _adapt(module)

            loader.exec_module = execute_and_adapt
        return spec


def install() -> None:
    if "tvm" in sys.modules:
        _adapt(sys.modules["tvm"])
    else:
        sys.meta_path.insert(0, _AfterImport)
