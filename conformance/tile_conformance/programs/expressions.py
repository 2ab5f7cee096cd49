"""Random scalar expressions, many to a kernel. They look for faults in printers and in vendors' optimisers.

An optimiser's patterns join an operation with its operands' other uses. So each expression is a few named steps that
reuse one another's operands and constants, and it ends in a branch on them. Other patterns put two operations and their
operands' signs into one instruction, so some steps are such a nest.
"""

from __future__ import annotations

import random
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from tile_conformance.tensors import Array
from tilelang_core import ir

ROWS = 1024
"""Each expression is evaluated on so many sets of inputs."""
INTEGER_INPUTS, FLOAT_INPUTS = ("a", "b", "c"), ("x", "y", "z")

_INTEGER_TYPES = (*["int32"] * 7, "uint32", "int64", "uint64", "int16", "uint16", "int8", "uint8")
_FLOAT_TYPES = ("float32", "float32", "float32", "float16", "bfloat16", "float64")
_CONSTANTS = (*[0] * 9, 1, 1, -1, 2, 3, 7, 8, 31, 64, 100, 127, -128, 128, 255, 1000, 4096, 65535, 1103515245)
_FLOAT_CONSTANTS = (0.0, 0.0, 1.0, -1.0, 0.5, 2.0, 6.0, -0.25, 448.0)
_COMPARISONS = ("==", "==", "!=", "<", "<=", ">", ">=")

# In a form, {0} is a variable, {1} and {2} are any operands, and {test} is a condition.
_FOR_ALL_TYPES = (
    *("T.min({0}, {1})", "T.max({0}, {1})", "T.min({1}, {0})", "T.max({1}, {0})") * 2,
    *("{0} + {1}", "{0} - {1}", "{1} - {0}") * 2,
    "T.max({2}, T.min({0}, {1}))",
    "T.min(T.max({0}, {1}), {2})",
    "T.if_then_else({test}, {0}, {1})",
    "T.if_then_else({0} > {1}, {0}, {1})",
    "T.if_then_else({0} < {1}, {0}, {1})",
    "T.abs({0})",
)
_FOR_INTEGERS = (
    *("{0} * {1}", "{0} * {1} + {2}", "{0} & {1}", "{0} | {1}", "{0} ^ {1}", "~{0}"),
    *("{0} << {shift}", "{0} >> {shift}", "{0} // {divisor}", "{0} % {divisor}"),
    *("T.truncdiv({0}, {divisor})", "T.truncmod({0}, {divisor})", "T.ceildiv({0}, {divisor})"),
    *("T.cast({0}, '{other}')", "{0} + T.cast({test}, '{own}')", "T.cast({float}, '{own}')"),
    *("T.popcount({0})", "T.clz({0})", "T.__ffs({0})"),
)
# Products have inputs for factors. They are then exact, and the same whether or not they are fused with a sum.
_FOR_FLOATS = (
    *("{input} * {factor}", "{input} * {factor} + {0}", "{0} / {input}", "T.sqrt({0})"),
    *("T.floor({0})", "T.ceil({0})", "T.trunc({0})", "T.round({0})", "T.cast({0}, '{other}')"),
    *("T.cast({integer}, '{own}')", "T.fmod({0}, {1})", "T.clamp_symmetric({0}, {1})"),
)
# A chip without lanes may refuse these.
_ROUNDED_ONCE = (
    *("T.fma({0}, {1}, {2})", "T.fmul({0}, {1}) + {2}", "T.ieee_fdiv({0}, {input})", "T.ieee_frcp({0})"),
    "T.extract_lane(T.max(T.Shuffle([{0}, {input}], [0, 1]), T.Broadcast({input}, 2)) - T.Broadcast({0}, 2), 0)",
    "T.extract_lane(T.fma(T.Shuffle([{0}, {input}], [1, 0]), T.Broadcast({input}, 2), T.Broadcast({0}, 2)), 1)",
)
_NESTED = ("T.min({}, {})", "T.max({}, {})", "({} + {})", "({} - {})")
_NESTED_FOR_INTEGERS = ("({} * {})", "({} & {})", "({} | {})", "({} ^ {})", "({} << ({} & 7))", "({} >> ({} & 7))")


@dataclass(frozen=True)
class Expression:
    lines: tuple[str, ...]
    """They store to row `ROW` of two outputs."""
    outputs: tuple[str, str]


@dataclass(frozen=True)
class Batch:
    integer_type: str
    float_type: str
    each_thread: int
    """How many sets of inputs a thread takes. With several, compilers pack and vectorise."""
    expressions: tuple[Expression, ...]

    @property
    def source(self) -> str:
        count, tile = len(self.expressions), 64 * self.each_thread
        lines = [
            "import tilelang.language as T\n\n",
            "@T.prim_func",
            "def main(",
            f"    IntegerInputs: T.Tensor((3, {ROWS}), '{self.integer_type}'),",
            f"    FloatInputs: T.Tensor((3, {ROWS}), '{self.float_type}'),",
        ]
        for name, dtype in (("Integer", self.integer_type), ("Float", self.float_type)):
            lines += [f"    {name}{part}: T.Tensor(({count}, {ROWS}), '{dtype}')," for part in ("Values", "Branches")]
        lines += [
            "    given: T.int32,",
            "):",
            f"    with T.Kernel({ROWS // tile}, threads=64) as block:",
            f"        for position in T.Parallel({tile}):",
        ]
        body = [f"i = block * {tile} + position", f"n = T.cast(given, '{self.integer_type}')"]
        body += [f"{name} = IntegerInputs[{row}, i]" for row, name in enumerate(INTEGER_INPUTS)]
        body += [f"{name} = FloatInputs[{row}, i]" for row, name in enumerate(FLOAT_INPUTS)]
        for row, expression in enumerate(self.expressions):
            body += [line.replace("ROW", str(row)) for line in expression.lines]
        return "\n".join([*lines, *(" " * 12 + line for line in body)]) + "\n"


def draw(seed: int, count: int, dtypes: Collection[str], has_lanes: bool = True) -> Batch:
    """A batch in types that the target has."""
    dice = random.Random(seed)
    integers = [dtype for dtype in _INTEGER_TYPES if dtype in dtypes]
    floats = [dtype for dtype in _FLOAT_TYPES if dtype in dtypes]
    integer_type, float_type = dice.choice(integers), dice.choice(floats)
    expressions = []
    for _ in range(count):
        own, others = dice.choice([(integer_type, integers)] * 3 + [(float_type, floats)])
        expressions.append(_Writer(dice, ir.as_dtype(own), others).expression(has_lanes))
    return Batch(integer_type, float_type, dice.choice([1, 1, 1, 2]), tuple(expressions))


class _Writer:
    def __init__(self, dice: random.Random, dtype: ir.DType, others: list[str]) -> None:
        self.dice, self.dtype, self.others = dice, dtype, others
        self.variables = [*FLOAT_INPUTS] if dtype.is_float else [*INTEGER_INPUTS, "n"]
        self.steps: list[str] = []
        self.used: list[str] = []

    def expression(self, has_lanes: bool) -> Expression:
        dice, lines = self.dice, []
        forms = _FOR_ALL_TYPES + (_FOR_FLOATS + _ROUNDED_ONCE * has_lanes if self.dtype.is_float else _FOR_INTEGERS)
        if self.dtype.kind != "uint":
            forms += ("-{0}",)
        for number in range(dice.choice([1, 2, 2, 3, 4])):
            step = self.nest() if dice.random() < 0.2 else self.fill(dice.choice(forms))
            lines.append(f"eROW_{number} = T.cast({step}, '{self.dtype}')")
            self.steps.append(f"eROW_{number}")
        kind = "Float" if self.dtype.is_float else "Integer"
        lines.append(f"{kind}Values[ROW, i] = {self.steps[-1]}")
        lines += [f"if {self.condition()}:", f"    {kind}Branches[ROW, i] = {self.operand()}"]
        if dice.random() < 0.25:
            lines += ["else:", f"    {kind}Branches[ROW, i] = {self.fill(dice.choice(forms))}"]
        return Expression(tuple(lines), (f"{kind}Values", f"{kind}Branches"))

    def fill(self, form: str) -> str:
        dice = self.dice
        operands = [self.variable(), *(self.operand() for slot in ("{1}", "{2}") if slot in form)]
        self.used += operands
        return form.format(
            *operands,
            test=self.condition(),
            own=self.dtype,
            other=dice.choice(self.others),
            shift=dice.choice(["1", "3", str(self.dtype.bits - 1), f"({self.variable()} & {self.dtype.bits - 1})"]),
            divisor=dice.choice(["2", "3", "7", "64", "100", f"T.max({self.variable()}, 1)"]),
            input=dice.choice(FLOAT_INPUTS),
            factor=dice.choice([*FLOAT_INPUTS, *_FLOAT_CONSTANTS]),
            integer=f"{dice.choice(INTEGER_INPUTS)} % 100",
            float=f"T.min(T.abs({dice.choice(FLOAT_INPUTS)}), 100.0)",
        )

    def nest(self) -> str:
        """Two operations on three different operands, any of which may be negated, inverted or made positive."""
        dice, dtype = self.dice, self.dtype
        operations = _NESTED * 2 + _NESTED_FOR_INTEGERS * dtype.is_integer
        signs = ["{}"] * 4 + ["(-{})", "(-{})", "T.abs({})"] * (dtype.kind != "uint") + ["(~{})"] * dtype.is_integer
        self.used += (variables := dice.sample(self.variables + self.steps, 3))
        operands = [dice.choice(signs).format(each) for each in variables]
        if dice.random() < 0.3:
            operands[dice.randrange(3)] = self.constant()
        inner = dice.choice(signs).format(dice.choice(operations).format(*operands[:2]))
        return dice.choice(operations).format(*dice.sample([inner, operands[2]], 2))

    def variable(self) -> str:
        """Most often the latest step, so that steps form a chain."""
        if self.steps and self.dice.random() < 0.75:
            return self.steps[-1]
        return self.dice.choice(self.variables + self.steps)

    def constant(self) -> str:
        if self.dtype.is_float:
            return str(self.dice.choice(_FLOAT_CONSTANTS))
        candidates = (*_CONSTANTS, self.dtype.lowest, self.dtype.largest)
        value = self.dice.choice([each for each in candidates if self.dtype.lowest <= each <= self.dtype.largest])
        return str(value) if abs(value) < 2**31 else f"T.{self.dtype}({value})"

    def operand(self) -> str:
        return self.constant() if self.dice.random() < 0.5 else self.dice.choice(self.variables + self.steps)

    def comparison(self) -> str:
        left = self.variable()
        earlier = [operand for operand in self.used if operand != left]
        right = self.dice.choice(earlier) if earlier and self.dice.random() < 0.7 else self.operand()
        return f"{left} {self.dice.choice(_COMPARISONS)} {right}"

    def condition(self) -> str:
        form = self.dice.choice(["{}"] * 5 + ["({} and {})", "({} or {})", "(not {})"])
        return form.format(self.comparison(), self.comparison())


def inputs(batch: Batch, seed: int) -> dict[str, Array | int]:
    """Values that meet the constants and one another, values at the type's ends, and arbitrary ones."""
    rng, dtype = np.random.default_rng(seed), ir.as_dtype(batch.integer_type)
    lowest, largest = int(dtype.lowest), int(dtype.largest)
    near = [constant + step for constant in _CONSTANTS for step in (-1, 0, 0, 1)]
    ends = [lowest, lowest + 1, largest - 1, largest, largest // 2, largest // 2 + 1]
    arbitrary = rng.integers(lowest, largest, 32, dtype.numpy, endpoint=True).tolist()
    integers = [dtype.nearest(value) for value in (*near, *range(-8, 9), *ends * 2, *arbitrary)]
    # Every float type holds these exactly, and float32 their products.
    floats = [*(np.arange(-24, 25) / 4), *_FLOAT_CONSTANTS * 3, -0.0, 96.0, -1024.0, 2.0**-6, np.inf, -np.inf, np.nan]
    return {
        "IntegerInputs": rng.choice(np.array(integers, dtype.numpy), (3, ROWS)),
        "FloatInputs": rng.choice(floats, (3, ROWS)),
        "given": int(rng.choice([0, 1, 5, 100, 127])),
    }
