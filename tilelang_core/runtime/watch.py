"""Notices when something that a function reads from outside itself has changed."""

from __future__ import annotations

import ast
import copy
import dis
import functools
import inspect
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tilelang_core.errors import KernelError
from tilelang_core.language.source import Source

_MISSING = object()
_BY_VALUE = (int, float, str, bytes)
_OURS = ("tilelang", "tilelang_core")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


class Watch:
    """The globals, closure variables and attributes of them that a function names, and the same for its helpers.

    Lists, dicts and sets are compared by content, and other objects by identity or equality. Helpers in installed
    packages other than the function's own are taken never to change.
    """

    def __init__(self, function: Callable[..., Any] | None, variables: Iterable[str] = ()) -> None:
        self._home = str(getattr(function, "__module__", ""))
        self._seen: set[Any] = set()
        self._functions: list[types.FunctionType] = []
        self._attributes: set[str] = set()
        self._values: list[tuple[Callable[[], Any], Any]] = []
        self._contents: list[tuple[Any, Any]] = []
        self._reached: list[Any] = []
        # os.environ.get takes a microsecond to miss, and this is on the path of every launch.
        environment: Any = os.environ
        reads = [functools.partial(environment._data.get, environment.encodekey(name)) for name in variables]
        self._values += [(read, read()) for read in reads]
        self._explore(function)

    def widen(self, arguments: Iterable[Any]) -> Watch:
        """Also follows arguments and defaults, and objects that the code reads under another name, such as `self`.

        Which object a local name holds is unknown, so each is watched for every attribute that the code names.
        """
        for argument in arguments:
            self._explore(argument)
        tried: set[tuple[int, str]] = set()
        size = -1
        while size < len(self._reached):
            size = len(self._reached)
            names = list(self._attributes)
            for owner in self._reached[:size]:
                for part in _carried_by(owner, self._functions):
                    self._explore(part)
                for name in names if self._has_attributes(owner) else ():
                    if (id(owner), name) not in tried:
                        tried.add((id(owner), name))
                        self._follow(owner, name)
        return self

    def _has_attributes(self, value: Any) -> bool:
        if isinstance(value, types.ModuleType):
            return self._is_users(value.__name__)
        if isinstance(value, type):
            return self._is_users(value.__module__)
        return type(value).__module__.partition(".")[0] not in ("builtins", *_OURS)

    def _follow(self, owner: object, name: str) -> None:
        found = inspect.getattr_static(owner, name, _MISSING)
        if isinstance(found, property):
            self._explore(found.fget)
        elif isinstance(found, classmethod | staticmethod):
            self._explore(found.__func__)
        elif hasattr(type(found), "__get__") and not isinstance(found, types.MemberDescriptorType):
            self._explore(found)
        elif found is not _MISSING:
            self._step(owner, name, functools.partial(getattr, owner, name, _MISSING))

    def changed(self) -> bool:
        try:
            for read, old in self._values:
                new = read()
                if new is not old and not (type(new) is type(old) in _BY_VALUE and repr(new) == repr(old)):
                    return True
            for container, old in self._contents:
                if container != old:
                    return True
        except Exception:  # A cell was emptied, or the new contents cannot be compared.
            return True
        return False

    def _explore(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        self._reached.append(value)
        if isinstance(value, dict | list | set | tuple):
            if not isinstance(value, tuple):
                self._contents.append((value, copy.copy(value)))
            for item in value.values() if isinstance(value, dict) else value:
                self._explore(item)
        elif isinstance(value, types.FunctionType):
            if self._is_users(value.__globals__.get("__name__", "")):
                self._explore_function(value)
            self._explore(vars(value).get("__wrapped__"))
        elif isinstance(value, functools.partial):
            self._explore(value.func)
        elif isinstance(value, types.MethodType):
            self._explore(value.__func__)
        elif callable(value) and not isinstance(value, type):
            self._explore(getattr(value, "__dict__", {}).get("__wrapped__"))

    def _explore_function(self, function: types.FunctionType) -> None:
        codes = [function.__code__, *_annotations(function)]
        self._functions.append(function)
        self._attributes.update(*map(_attributes, codes))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for is_global, name, *attributes in (path for code in codes for path in _paths(code)):
            owner = cells.get(name, function.__globals__ if is_global else None)
            if isinstance(owner, dict) and name in owner:
                value = self._step(owner, name, functools.partial(owner.get, name, _MISSING))
            elif isinstance(owner, types.CellType):
                value = self._step(owner, name, functools.partial(getattr, owner, "cell_contents"))
            else:
                continue
            for attribute in attributes:
                if not self._holds(value, attribute):
                    break
                value = self._step(value, attribute, functools.partial(getattr, value, attribute, _MISSING))

    def _step(self, owner: object, name: str, read: Callable[[], Any]) -> Any:
        first = (id(owner), name) not in self._seen
        self._seen.add((id(owner), name))
        try:
            value = read()
        except Exception:
            return _MISSING
        if isinstance(value, types.ModuleType) and not self._is_users(value.__name__):
            return _MISSING
        if first:
            self._values.append((read, value))
            self._explore(value)
        return value

    def _holds(self, owner: Any, attribute: str) -> bool:
        """Whether the attribute is stored. One that is computed, like a bound method, is new at every read."""
        if attribute in getattr(owner, "__dict__", ()):
            return not isinstance(vars(owner)[attribute], classmethod)
        inherited = getattr(type(owner), attribute, _MISSING)
        if isinstance(inherited, types.FunctionType):
            self._explore(inherited)
        is_slot = isinstance(inherited, types.MemberDescriptorType)
        return is_slot or not (inherited is _MISSING or callable(inherited) or hasattr(inherited, "__get__"))

    def _is_users(self, module_name: str) -> bool:
        return is_users(module_name, self._home)


def is_users(module_name: str, home: str) -> bool:
    """Whether a module is in the same package as the module `home`, or else is not installed."""
    package = module_name.partition(".")[0]
    if package in _OURS or package in sys.builtin_module_names:
        return False
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return package == home.partition(".")[0] or not file.startswith(_LIBRARY_FOLDERS)


def _carried_by(value: Any, functions: list[types.FunctionType]) -> list[Any]:
    """The arguments that a callable supplies by itself."""
    if isinstance(value, functools.partial):
        return [*value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, types.FunctionType) and value in functions:
        return [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    return []


def _annotations(function: types.FunctionType) -> list[types.CodeType]:
    """Python leaves no bytecode for `X: T.Tensor(shape)` in a body, nor for postponed annotations."""
    try:
        return [] if function.__code__.co_name == "<lambda>" else [_compile_annotations(Source(function).tree)]
    except KernelError:
        return []


@functools.lru_cache(1024)
def _compile_annotations(tree: ast.FunctionDef) -> types.CodeType:
    found = (getattr(node, "annotation", None) for stmt in tree.body for node in ast.walk(stmt))
    bound = sorted(bound_in(tree))
    return compile(f"lambda {', '.join(bound)}: [{', '.join(map(ast.unparse, filter(None, found)))}]", "", "eval")


def bound_in(tree: ast.AST) -> set[str]:
    """The parameters and variables of a function, and of those inside it."""
    nodes = list(ast.walk(tree))
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return assigned | {node.arg for node in nodes if isinstance(node, ast.arg)}


@functools.lru_cache(1024)
def _attributes(code: types.CodeType) -> frozenset[str]:
    own = (each.argval for each in dis.get_instructions(code) if each.opname in _ATTRIBUTE_LOADS)
    return frozenset(own).union(*(_attributes(each) for each in code.co_consts if isinstance(each, types.CodeType)))


@functools.lru_cache(1024)
def _paths(code: types.CodeType) -> list[tuple[Any, ...]]:
    """Each `name.attribute...` that the code reads from outside, after a flag that says if the name may be global."""
    return list(dict.fromkeys(_read_paths(code)))


def _read_paths(code: types.CodeType) -> Iterator[tuple[Any, ...]]:
    path: tuple[Any, ...] = ()
    for instruction in dis.get_instructions(code):
        if path and instruction.opname in _ATTRIBUTE_LOADS:
            path += (instruction.argval,)
        elif instruction.opname != "EXTENDED_ARG":
            if path:
                yield path
            outside = instruction.opname in (*_GLOBAL_LOADS, *_CELL_LOADS)
            path = (instruction.opname in _GLOBAL_LOADS, instruction.argval) if outside else ()
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _read_paths(constant)
