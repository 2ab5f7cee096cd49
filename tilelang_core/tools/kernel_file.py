"""Finds a kernel in a Python file, and traces it for the arguments on a command line."""

from __future__ import annotations

import ast
import contextlib
import inspect
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from tilelang_core import ir
from tilelang_core.errors import ArgumentError, CompilerBug, KernelError, Span, TileLangError
from tilelang_core.language import builder
from tilelang_core.language.diagnostics import closest
from tilelang_core.language.dtypes import DataType
from tilelang_core.plugin.targets import resolve
from tilelang_core.runtime.autotune import Tuned
from tilelang_core.runtime.jit import JITImpl
from tilelang_core.runtime.kernel import JITKernel, Request, request_of

_MODULE = "tilelang_kernel_file"
_FINISHED = (ir.Program, builder.Program, JITKernel)
_Made = TypeVar("_Made")


def assignments(words: Iterable[str], option: str) -> dict[str, Any]:
    """Reads the `NAME=VALUE` of each use of an option."""
    found: dict[str, Any] = {}
    for word in words:
        name, equals, text = (part.strip() for part in word.partition("="))
        if not (name and equals and text):
            raise ArgumentError(f"{option} takes NAME=VALUE, but is given {word!r}")
        if name in found:
            raise ArgumentError(f"{option} gives {name} twice")
        found[name] = _value(text, f"{option} {word}")
    return found


def _value(text: str, where: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text in ("inf", "-inf", "nan"):
        return float(text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text)
    typed = re.fullmatch(r"(?:T\.|torch\.)?(\w+)(?:\[((?:\d+(?:, ?\d+)*)?)\])?", text)
    if typed and typed[1] in ir.DTYPES:
        return DataType(typed[1]) if typed[2] is None else _tensor(DataType(typed[1]), re.findall(r"\d+", typed[2]))
    if not re.fullmatch(r"[^\W\d][\w./-]*", text):
        fix = "write a Python literal, a word, a dtype, or a tensor's type such as float16[128,64]"
        raise ArgumentError(f"the value in {where} cannot be read", fix=fix)
    return text


def _tensor(dtype: DataType, extents: Iterable[str]) -> Any:
    import torch

    return torch.empty([int(extent) for extent in extents], dtype=dtype.as_torch(), device="meta")


def load(file: Path, name: str | None, arguments: Mapping[str, Any]) -> tuple[str, Request]:
    """The kernel's name in the file, and what the file asks to compile."""
    names = _run(file)
    name = name or _only_kernel(file, names, bool(arguments))
    if name not in names:
        guess = closest(name, names)
        fix = f"did you mean {guess}?" if guess else f"its kernels are: {', '.join(_kernels(names)) or 'none'}"
        raise ArgumentError(f"{file} defines no {name}", fix=fix)
    with _blaming(f"{name} failed", "check the values of --arg"):
        return name, _request(name, names[name], arguments)


def _run(file: Path) -> dict[str, Any]:
    """As `python FILE` would, but under another name than `__main__`."""
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = str(file.resolve())
    try:
        code = compile(file.read_bytes(), module.__file__, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None)
        cause = f"{file} is not valid Python: {getattr(error, 'msg', error)}"
        span = Span(module.__file__, line) if line else None
        raise KernelError(cause, span, "check its text, and save it as UTF-8") from None
    sys.path.insert(0, str(file.resolve().parent))
    sys.argv = [str(file)]
    with _blaming(f"importing {file} failed", 'put code that runs kernels under `if __name__ == "__main__":`', True):
        exec(code, vars(module))
    return vars(module)


@contextlib.contextmanager
def _blaming(what: str, fix: str, ours_too: bool = False) -> Iterator[None]:
    """Reports what the file's code raises at the file's line. Faults that never passed through it stay as they are."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.walk_tb(error.__traceback__)
        own = [Span(f.f_code.co_filename, line) for f, line in frames if f.f_globals.get("__name__") == _MODULE]
        speaks_for_itself = isinstance(error, TileLangError) and (error.span or not ours_too)
        if not own or speaks_for_itself or isinstance(error, CompilerBug):
            raise
        cause = error.cause if isinstance(error, TileLangError) else error
        advice = None if isinstance(error, ImportError | NameError) else fix
        raise KernelError(f"{what} with {type(error).__name__}: {cause}", own[-1], advice) from None


def _kernels(names: Mapping[str, Any]) -> list[str]:
    def is_kernel(value: object) -> bool:
        if isinstance(value, _FINISHED):
            return True
        if not isinstance(value, JITImpl | Tuned | types.FunctionType) or value.__module__ != _MODULE:
            return False
        return not isinstance(value, types.FunctionType) or "prim_func" in value.__code__.co_names

    return [name for name, value in names.items() if is_kernel(value)]


def _only_kernel(file: Path, names: Mapping[str, Any], has_arguments: bool) -> str:
    """A script often holds a factory and a kernel made by it. Arguments are for the one; their absence, the other."""
    kernels = _kernels(names)
    if not kernels:
        fix = (
            "define a @tilelang.jit function or a @T.prim_func at its top level, or name an imported one with --kernel"
        )
        raise ArgumentError(f"{file} defines no kernel", fix=fix)
    fitting = [name for name in kernels if bool(_missing(names[name], {})) == has_arguments]
    if len(kernels) > 1 and len(fitting) != 1:
        raise ArgumentError(f"{file} has several kernels: {', '.join(kernels)}", fix="pick one with --kernel NAME")
    return (fitting or kernels)[0]


def _missing(value: Any, arguments: Mapping[str, Any]) -> list[str]:
    parameters = () if isinstance(value, _FINISHED) else inspect.signature(value).parameters.values()
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return [each.name for each in named if each.default is each.empty and each.name not in arguments]


def _request(name: str, value: Any, arguments: Mapping[str, Any]) -> Request:
    if isinstance(value, _FINISHED) and arguments:
        raise ArgumentError(
            f"{name} is a finished program, so it takes no --arg", fix="name the function that makes it"
        )
    if isinstance(value, JITKernel):
        return Request(value.prim_func, resolve(value.target), value._options)
    if isinstance(value, _FINISHED):
        return request_of(value, None, None, None, None)
    if isinstance(value, Tuned):
        _require_configuration(name, value, arguments)
        value = value._impl
    if isinstance(value, JITImpl):
        return _call(name, value, lambda **given: value._request((), given, value._settings["target"]), arguments)
    made = _call(name, value, value, arguments) if isinstance(value, types.FunctionType) else None
    if not isinstance(made, _FINISHED):
        raise ArgumentError(f"{name} is not a kernel, nor a function that returns one")
    return _request(name, made, {})


def _require_configuration(name: str, tuned: Tuned, arguments: Mapping[str, Any]) -> None:
    """Tuning would need the device, so the command compiles one configuration."""
    first = {} if callable(tuned._configs) else next(iter(tuned._checked(tuned._configs)), {})
    unset = {key for key, each in tuned.signature.parameters.items() if each.default in (None, each.empty)}
    if wanted := [f"--arg {key}={value}" for key, value in first.items() if key in unset and key not in arguments]:
        raise ArgumentError(f"{name} is autotuned, and needs one configuration", fix=f"add, say, {' '.join(wanted)}")


def _call(name: str, function: Any, run: Callable[..., _Made], arguments: Mapping[str, Any]) -> _Made:
    try:
        return run(**arguments)
    except TileLangError as error:
        error.fix = error.fix and re.sub(r"the keyword `(\w+)=`", r"`--arg \1=...`", error.fix)
        raise
    except TypeError:
        signature = inspect.signature(function)
        takes_any = any(each.kind == each.VAR_KEYWORD for each in signature.parameters.values())
        for key in () if takes_any else arguments.keys() - signature.parameters.keys():
            raise ArgumentError(f"{name} has no parameter {key}", fix=f"it is {name}{signature}") from None
        if missing := _missing(function, arguments):
            fix = "add " + " ".join(f"--arg {key}=..." for key in missing)
            raise ArgumentError(f"{name} needs {', '.join(missing)}", fix=fix) from None
        raise
