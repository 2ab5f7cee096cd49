"""NumPy arrays as arguments. A call that has any runs on tensors over their memory, and returns arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch

from tilelang_core import ir
from tilelang_core.runtime import tensors
from tilelang_core.runtime.arguments import Checker
from tilelang_core.runtime.signature import Scalar, Tensor


def has_arrays(check: Checker, arguments: Sequence[Any]) -> bool:
    inputs = check.signature.inputs
    return check.device_type == "cpu" and len(inputs) == len(arguments) and any(map(_is_array, inputs, arguments))


def call_on_arrays(check: Checker, launcher: Callable[[Sequence[Any]], Any], arguments: Sequence[Any]) -> Any:
    signature = check.signature
    pairs = zip(signature.inputs, arguments, strict=True)
    results = launcher([_as_tensor(check, *pair) if _is_array(*pair) else pair[1] for pair in pairs])
    if len(signature.outputs) == 1:
        return tensors.as_numpy(results, signature.params[signature.outputs[0]].dtype)
    outputs = zip(results, signature.outputs, strict=True)
    return [tensors.as_numpy(result, signature.params[position].dtype) for result, position in outputs]


def _is_array(param: Tensor | Scalar, given: Any) -> bool:
    return isinstance(given, numpy.ndarray) and (isinstance(param, Tensor) or param.dtype == ir.HANDLE)


def _as_tensor(check: Checker, param: Tensor | Scalar, array: Any) -> torch.Tensor:
    name = param.label
    if param.name in check.signature.written and not array.flags.writeable:
        raise check.error(f"{name} is read-only, but the kernel writes it", f"pass {name}.copy()") from None
    if array.dtype.name not in ir.DTYPES or not array.dtype.isnative or ir.as_dtype(array.dtype.name).bits < 8:
        raise check.error(f"{name} has the dtype {array.dtype}, which no kernel takes", "convert it") from None
    if not array.flags.aligned or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        raise check.error(f"{name} is reversed or misaligned", f"pass {name}.copy()") from None
    return tensors.from_numpy(array)
