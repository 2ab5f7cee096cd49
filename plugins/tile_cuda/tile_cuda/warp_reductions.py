"""Reduces over a whole warp with one `redux.sync`, in place of five shuffles and five operations."""

from __future__ import annotations

from tile_cuda import ptx
from tilelang_core import ir
from tilelang_core.lowering import Context

SINCE = 80
"""The first compute capability with the instruction."""
_DISTANCES = (1, 2, 4, 8, 16)
_STATEMENTS = 2 * len(_DISTANCES)


def _operation(op: str, dtype: ir.DType) -> ir.Operation:
    element, kind = ("int", "s32") if dtype == ir.INT32 else ("unsigned", "u32")
    reduce = ptx.asm(f"redux.sync.{op}.{kind} %0, %0, 0xffffffff;", ['"+r"(value)'], memory=False)
    name = f"tl_redux_{op}_{kind}"
    return ptx.operation(name, f"{element} value", reduce, "return value;", result=element, pure=True)


def _float_operation(op: str) -> ir.Operation:
    """Floats are ordered as integers once the bits of negative ones are flipped. A NaN loses to everything."""
    body = (
        "int key = __float_as_int(value);",
        f"key = value == value ? key ^ (key >> 31 & 0x7fffffff) : {'~' * (op == 'max')}0x7fffffff;",
        ptx.asm(f"redux.sync.{op}.s32 %0, %0, 0xffffffff;", ['"+r"(key)'], memory=False),
        "return __int_as_float(key ^ (key >> 31 & 0x7fffffff));",
    )
    return ptx.operation(f"tl_redux_{op}_f32", "float value", *body, result="float", pure=True)


_OPERATIONS = {(op, dtype): _operation(op, dtype) for op in ("min", "max", "add") for dtype in (ir.INT32, ir.UINT32)}
_OPERATIONS |= {(op, ir.FLOAT32): _float_operation(op) for op in ("min", "max")}


def reduce_at_once(ctx: Context, body: ir.Block) -> ir.Block:
    def shortened(block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            result.append(ir.map_blocks(stmt, shortened))
            if isinstance(stmt, ir.Store) and (operation := _butterfly(result[-_STATEMENTS:], stmt)):
                total = ir.Var("total", stmt.buffer.dtype)
                call = ir.Call(operation, (stmt.buffer[stmt.indices],), total)
                result[-_STATEMENTS:] = ir.located([call, ir.Store(stmt.buffer, stmt.indices, total)], stmt)
        return tuple(result)

    changed = shortened(body)
    # An author's own butterfly may leave lanes out, or use the values on its way.
    dropped = {var for stmt in ir.walk(body) for var in ir.bound_by(stmt)}
    dropped -= {var for stmt in ir.walk(changed) for var in ir.bound_by(stmt)}
    returns = any(isinstance(stmt, ir.Jump) and stmt.kind == "return" for stmt in ir.walk(body))
    return body if returns or ctx.launch.threads % ptx.WARP or dropped & ir.vars_in(*ir.walk(changed)) else changed


def _butterfly(statements: list[ir.Stmt], last: ir.Store) -> ir.Operation | None:
    """The instruction that does what these do, if each pair merges a register with that of another lane."""
    own = last.buffer[last.indices]
    if len(statements) < _STATEMENTS or last.buffer.memory != ir.LOCAL or ir.loads_in(last.indices):
        return None
    ops = set()
    for distance, call, store in zip(_DISTANCES, statements[::2], statements[1::2], strict=True):
        if not isinstance(call, ir.Call) or call.operation != ir.operations.SHUFFLE_XOR:
            return None
        numbers = [ir.as_int(arg) for arg in call.args[1:] if isinstance(arg, ir.Expr)]
        if call.args[0] is not own or numbers != [distance, ptx.WARP, 2**ptx.WARP - 1]:
            return None
        if not isinstance(store, ir.Store) or store.buffer[store.indices] is not own:
            return None
        if not isinstance(store.value, ir.Op) or store.value.args != (own, call.result):
            return None
        ops.add(store.value.op)
    return _OPERATIONS.get((ops.pop(), own.dtype)) if len(ops) == 1 else None
