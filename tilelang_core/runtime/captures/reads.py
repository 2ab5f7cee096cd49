"""The names that a function's code reads, with those of the functions inside it."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")


class Path(NamedTuple):
    """Such as `config.norm.eps`, where `config` comes from outside the function."""

    variable: str
    attributes: tuple[str, ...]


@dataclass
class Reads:
    paths: dict[Path, None] = field(default_factory=dict)
    attributes: set[str] = field(default_factory=set)
    """Those read from anything else: a parameter, an item, the result of a call."""
    imports: set[str] = field(default_factory=set)
    """Relative names keep their dots."""
    matches_classes: bool = False
    """A class pattern reads attributes that the code does not name."""


@functools.lru_cache(4096)
def reads_of(code: CodeType) -> Reads:
    reads = Reads()
    _scan(code, frozenset(code.co_freevars), reads)
    return reads


def _scan(code: CodeType, outside: frozenset[str], reads: Reads) -> None:
    instructions = _instructions(code)
    path: Path | None = None
    for position, (operation, argument, is_jump_target) in enumerate(instructions):
        # A jump may bring another object, as in `(a if c else b).x`.
        if path and operation in _ATTRIBUTE_LOADS and not is_jump_target:
            path = Path(path.variable, (*path.attributes, argument))
            continue
        if path:
            reads.paths[path] = None
        path = None
        if operation in _GLOBAL_LOADS or (operation in _CELL_LOADS and argument in outside):
            path = Path(argument, ())
        elif operation in _ATTRIBUTE_LOADS:
            reads.attributes.add(argument)
        elif operation == "IMPORT_NAME":
            level = int(instructions[position - 2][1])
            reads.imports.add("." * level + argument)
        elif operation == "MATCH_CLASS":
            reads.matches_classes = True
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _scan(constant, outside.intersection(constant.co_freevars), reads)


def _instructions(code: CodeType) -> list[tuple[str, str, bool]]:
    """Each with its argument, and whether a jump leads to it."""
    found = []
    is_jump_target = False
    for instruction in dis.get_instructions(code):
        is_jump_target = is_jump_target or instruction.is_jump_target
        if instruction.opname != "EXTENDED_ARG":
            found.append((instruction.opname, instruction.argval, is_jump_target))
            is_jump_target = False
    return found


@functools.lru_cache(1024)
def reads_of_annotations(tree: ast.FunctionDef) -> Reads:
    """Python leaves no bytecode for `X: T.Tensor(shape)` in a body, nor for postponed annotations."""
    reads = Reads()
    nodes = list(ast.walk(tree))
    own = _own_variables(tree)
    for node in nodes:
        if annotation := getattr(node, "annotation", None):
            quoted = annotation.value if isinstance(annotation, ast.Constant) else None
            with contextlib.suppress(SyntaxError):
                text = quoted if isinstance(quoted, str) else ast.unparse(annotation)
                if quoted is None and node in tree.body:  # There, these names hide the globals.
                    text = f"lambda {', '.join(own)}: ({text})"
                _scan(compile(text, "<annotation>", "eval"), frozenset(), reads)
    variables = {node.arg for node in nodes if isinstance(node, ast.arg)}
    variables |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    for path in reads.paths:
        if path.variable in variables:
            reads.attributes.update(path.attributes)
    return reads


def _own_variables(tree: ast.FunctionDef) -> set[str]:
    """Some of its local variables: those that it assigns to outside any block."""
    targets = (target for stmt in tree.body if isinstance(stmt, ast.Assign) for target in stmt.targets)
    parts = (node for target in targets for node in getattr(target, "elts", [target]))
    outer = {name for node in ast.walk(tree) if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    return {node.id for node in parts if isinstance(node, ast.Name)} - outer
