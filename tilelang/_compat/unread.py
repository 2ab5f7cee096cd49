"""Notes the hints that a program gives and the compiler never reads, so that `kernel.explain()` can name them."""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from tilelang_core.language.diagnostics import here
from tilelang_core.language.trace import tracing

_WIDTHS = "the compiler takes the widest access that it can prove safe"
_COPIES = "the compiler chooses each copy's instruction"
_SCHEDULE = "the schedule follows from `num_stages` and the loop's dependences"
_REGISTERS = "the compiler shares out registers, except in a kernel ordered by hand, with T.set_max_nreg"
_ROLES = "the compiler makes its own roles, unless the kernel is ordered by hand, with T.ws"
_ARGUMENTS = {
    "coalesced_width": _WIDTHS,
    "disable_tma": "to keep TMA from the whole kernel, set TL_DISABLE_TMA_LOWER",
    "unroll_factor": "the vendor's compiler chooses how far to unroll",
    "wg_wait": "the compiler places the wait, unless the kernel is ordered by hand, with T.wgmma_gemm",
    **dict.fromkeys(("prefer_async", "prefer_instruction", "use_tma"), _COPIES),
    **dict.fromkeys(("order", "stage", "sync", "group"), _SCHEDULE),
    **dict.fromkeys(("annotations", "batch", "eviction_policy", "explicit", "k_pack"), ""),
}
"""The parameters that are hints, with what counts instead. A function that reads one is taken to obey it."""
_ONLY_GLANCED_AT = {("Pipelined", "stage"), ("unroll", "unroll_factor")}
_FUNCTIONS = {
    **dict.fromkeys(("annotate_consumer_reg_alloc", "annotate_producer_reg_dealloc"), _REGISTERS),
    **dict.fromkeys(("disable_warp_group_reg_alloc", "no_set_max_nreg"), _REGISTERS),
    **dict.fromkeys(("annotate_ws_schedule", "annotate_ws_pipeline_depth"), _ROLES),
    "assume": "show the fact in the index itself, as in `start // 8 * 8` or `T.min(i, n - 1)`",
    "annotate_restrict_buffers": "each call is tested for tensors that overlap",
    **dict.fromkeys(("annotate_l2_hit_ratio", "func_attr"), ""),
}


def note_hints_of(language: dict[str, Any]) -> None:
    """Replaces each function of `T` that takes hints by one that also notes them."""
    noting = functools.cache(_noting_arguments)  # Two names of one function stay one.
    for name, function in list(language.items()):
        if not isinstance(function, types.FunctionType) or name.startswith("_"):
            continue
        code = inspect.unwrap(function).__code__
        if name in _FUNCTIONS:
            language[name] = _noting_calls(name, function)
        elif not _ARGUMENTS.keys().isdisjoint(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]):
            language[name] = noting(function)


def _note(what: str, instead: str) -> None:
    trace = tracing()
    if trace and not (trace.launch and trace.launch.dialect):  # A dialect's own functions may read it.
        trace.ignored[here(), f"{what} has no effect" + (instead and f": {instead}")] = None


def _noting_calls(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def noting(*args: Any, **kwargs: Any) -> Any:
        _note(f"T.{name}", _FUNCTIONS[name])
        return function(*args, **kwargs)

    return noting


def _noting_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def noting(*args: Any, **kwargs: Any) -> Any:
        for position, parameter in _unread(function):
            given = args[position] if position < len(args) else kwargs.get(parameter.name, parameter.default)
            if given is not None and not (type(given) is type(parameter.default) and given == parameter.default):
                _note(f"`{parameter.name}`", _ARGUMENTS[parameter.name])
        return function(*args, **kwargs)

    return noting


@functools.cache
def _unread(function: Callable[..., Any]) -> list[tuple[Any, inspect.Parameter]]:
    """The hints that its code never loads, each with its position. A keyword's is infinite."""
    code = inspect.unwrap(function).__code__
    read = set(code.co_cellvars)
    for instruction in dis.get_instructions(code):
        if "LOAD_FAST" in instruction.opname:
            read.update(instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval])
    return [
        (position if position < code.co_argcount else float("inf"), parameter)
        for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items())
        if name in _ARGUMENTS and (name not in read or (function.__name__, name) in _ONLY_GLANCED_AT)
    ]
