"""Pickles programs for the processes that compile them. Nothing pickled is ever stored."""

from __future__ import annotations

import io
from typing import Any

import cloudpickle

from tilelang_core import ir

_CORE_OPERATIONS = {id(value): name for name, value in vars(ir.operations).items() if isinstance(value, ir.Operation)}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, node: Any) -> Any:
        """Equal expressions must arrive as one object, so they go through their constructors."""
        match node:
            case ir.Const():
                return ir.Const, (node.value, node.dtype)
            case ir.Op():
                return ir.Op, (node.op, node.args, node.dtype)
            case ir.Load():
                return ir.Load, (node.buffer, node.indices)
            case ir.Address():
                return ir.Address, (node.buffer, node.indices, node.mode, node.count)
            case ir.Operation() if id(node) in _CORE_OPERATIONS:
                return getattr, (ir.operations, _CORE_OPERATIONS[id(node)])
        return super().reducer_override(node)


def dumps(value: object) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()
