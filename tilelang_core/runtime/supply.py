"""A kernel's parameters as users see them, and made-up tensors to fill them."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilelang_core import ir
from tilelang_core.errors import ArgumentError
from tilelang_core.language.dtypes import DataType
from tilelang_core.plugin.targets import device_type_of, resolve
from tilelang_core.runtime.formula import expression
from tilelang_core.runtime.signature import Scalar, Signature, Tensor

if TYPE_CHECKING:
    import torch


class TensorSupplyType(enum.Enum):
    Integer = 1
    """Whole numbers from -2 to 2; from 0 if unsigned, and from -128 to 127 for 8-bit floats."""
    Uniform = 2
    """From -1 to 1."""
    Normal = 3
    """With mean -1 and deviation 1."""
    Randn = 4
    Zero = 5
    One = 6
    Auto = 7
    """`Uniform` for float16, bfloat16 and float32, and otherwise `Integer`."""


@dataclass(frozen=True)
class KernelParam:
    """A parameter. A dynamic extent or stride is an expression, and a scalar has no dimensions."""

    dtype: Any
    shape: list[Any]
    name: str = ""
    strides: list[Any] | None = None
    _scalar: bool = False

    def is_scalar(self) -> bool:
        return self._scalar

    def torch_dtype(self) -> torch.dtype:
        import torch

        from tilelang_core.runtime.tensors import torch_dtype

        return self.dtype if isinstance(self.dtype, torch.dtype) else torch_dtype(DataType(self.dtype).element)


def param_of(param: ir.Buffer | ir.Var) -> KernelParam:
    def plain(exprs: tuple[ir.Expr, ...]) -> list[Any]:
        return [expr.value if isinstance(expr, ir.Const) else expr for expr in exprs]

    if isinstance(param, ir.Var):
        return KernelParam(DataType(param.dtype), [], param.name, _scalar=True)
    strides = None if param.strides is None else plain(param.strides)
    return KernelParam(DataType(param.dtype), plain(param.shape), param.name, strides)


def params_in(signature: Signature) -> list[KernelParam]:
    """For a kernel that has no program."""
    scalars = (value for value in (*signature.params, *signature.sizes) if isinstance(value, Scalar))
    variables = {scalar.name: ir.Var(scalar.label, ir.as_dtype(scalar.dtype)) for scalar in scalars}

    def buffer(tensor: Tensor) -> ir.Buffer:
        shape = tuple(expression(extent, variables) for extent in tensor.shape)
        strides = tuple(expression(stride, variables) for stride in tensor.strides or ())
        return ir.Buffer(tensor.label, shape, ir.as_dtype(tensor.dtype), ir.GLOBAL, strides or None)

    return [param_of(buffer(p) if isinstance(p, Tensor) else variables[p.name]) for p in signature.params]


def get_tensor_supply(
    supply_type: TensorSupplyType = TensorSupplyType.Integer, device: torch.device | str | None = None
) -> Callable[[KernelParam], torch.Tensor]:
    """A function that makes a tensor for a parameter, by default on the best device present."""
    return lambda param: _supply(param, supply_type, device or device_type_of(resolve()))


def _supply(param: KernelParam, kind: TensorSupplyType, device: torch.device | str) -> torch.Tensor:
    import torch

    from tilelang_core.runtime import tensors

    if not isinstance(param, KernelParam):  # libraries pass stand-ins of their own
        param = KernelParam(param.dtype, list(param.shape))
    if param.is_scalar():
        raise ArgumentError(f"a value for the scalar {param.name} cannot be made up", fix="pass input_tensors")
    if dynamic := [n for n in (*param.shape, *(param.strides or ())) if isinstance(n, ir.Expr)]:
        raise ArgumentError(
            f"{param.name} cannot be made up, because `{dynamic[0]}` is dynamic",
            fix="pass input_tensors, or dynamic_symbolic_constraints",
        )
    dtype = DataType(param.dtype).element
    tensor = tensors.allocate(param.shape, param.strides, dtype, torch.device(device))
    if tensors.is_packed(dtype):
        one = 0x22 if dtype.is_float else 0x11
        low, high = {TensorSupplyType.Zero: (0, 1), TensorSupplyType.One: (one, one + 1)}.get(kind, (0, 256))
        tensor.view(torch.uint8).random_(low, high)
        return tensor
    if kind == TensorSupplyType.Auto:
        kind = TensorSupplyType.Uniform if dtype in (ir.FLOAT16, ir.BFLOAT16, ir.FLOAT32) else TensorSupplyType.Integer
    values = torch.empty(param.shape, device=device)
    match kind:
        case TensorSupplyType.Integer if dtype.is_float and dtype.bits == 8:
            values.random_(-128, 128)
        case TensorSupplyType.Integer:
            values.random_(-2 if dtype.lowest < 0 else 0, 2 if dtype == ir.BOOL else 3)
        case TensorSupplyType.Uniform:
            values.uniform_(-1, 1)
        case TensorSupplyType.Normal | TensorSupplyType.Randn:
            values.normal_(-1 if kind == TensorSupplyType.Normal else 0, 1)
        case _:
            values.fill_(kind == TensorSupplyType.One)
    return tensor.copy_(values)
