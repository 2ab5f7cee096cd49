"""`simdgroup_matrix`. Lanes load their own elements, which become matrices only for the product."""

from __future__ import annotations

from tilelang_core import ir
from tilelang_core.layout import Layout
from tilelang_core.plugin import MatrixInstruction, MatrixOperand

LANES = 32
TYPES = {ir.FLOAT16: "half", ir.BFLOAT16: "bfloat", ir.FLOAT32: "float"}

LANE_MAP = Layout.registers((8, 8), threads=[(2, 1, 2), (4, 0, 1), (2, 1, 4), (2, 0, 4)], slots=[(2, 1, 1)])
"""Of A, B and C alike. Apple leaves it unspecified, so `launch` checks it on the device."""

_PRODUCT = """
TL_FUNCTION void {name}(thread float* c, const thread {type}* a, const thread {type}* b) {{
  simdgroup_matrix<{type}, 8, 8> left, right;
  simdgroup_matrix<float, 8, 8> before, after;
  left.thread_elements()[0] = a[0], left.thread_elements()[1] = a[1];
  right.thread_elements()[0] = b[0], right.thread_elements()[1] = b[1];
  before.thread_elements()[0] = c[0], before.thread_elements()[1] = c[1];
  simdgroup_multiply_accumulate(after, left, right, before);
  c[0] = after.thread_elements()[0], c[1] = after.thread_elements()[1];
}}"""


def instruction(dtype: ir.DType) -> MatrixInstruction:
    name = f"simdgroup_8x8x8_{dtype}"
    operation = ir.Operation(name, True, _PRODUCT.format(name=name, type=TYPES[dtype]))
    operand = MatrixOperand(dtype=dtype, layout=LANE_MAP)
    return MatrixInstruction(
        name=name,
        shape=(8, 8, 8),
        threads=LANES,
        a=operand,
        b=operand,
        c=MatrixOperand(dtype=ir.FLOAT32, memories=(ir.FRAGMENT,), layout=LANE_MAP),
        expand=lambda ctx, tile: [ir.Call(operation, (tile.c, tile.a, tile.b))],
    )
