"""Global memory, which is the caller's own: the bytes of its tensors, and whatever its pointers lead to."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilelang_core import ir
from tilelang_core.simulate import numerics
from tilelang_core.simulate.numerics import Value

Arguments = Mapping[Any, Any]
"""An array (or `None`) for each parameter and workspace buffer, and a number for each scalar and size variable."""


def scalars_of(arguments: Arguments) -> dict[ir.Var, Value]:
    return {key: numerics.scalar(value, key.dtype) for key, value in arguments.items() if isinstance(key, ir.Var)}


def address_of(array: Value) -> int:
    return int(array.__array_interface__["data"][0])


def tensors_of(arguments: Arguments) -> dict[ir.Buffer, Value]:
    """The bytes of each tensor that is present, from its first element to its last."""
    return {key: _bytes_of(array) for key, array in arguments.items() if isinstance(array, np.ndarray)}


def _bytes_of(array: Value) -> Value:
    reach = sum((extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True))
    return _bytes_at(address_of(array), reach + array.itemsize if array.size else 0)


def _bytes_at(address: int, size: int) -> Value:
    return np.asarray((ctypes.c_uint8 * size).from_address(address)) if size else np.empty(0, np.uint8)


def follow(addresses: Value, size: int) -> tuple[Value, Value] | None:
    """Bytes that cover `size` from each address, and each one's offset in them; `None` if one leads nowhere."""
    low, high = int(addresses.min()), int(addresses.max()) + size
    pages = np.unique(np.concatenate([np.ravel(addresses), np.ravel(addresses) + (size - 1)]) // 4096)
    # The system refuses to write unmapped bytes to a pipe, where touching them would end the process.
    reader, writer = os.pipe()
    try:
        for page in pages.tolist():
            os.write(writer, (ctypes.c_uint8 * 1).from_address(max(page * 4096, 1)))
            os.read(reader, 1)
    except OSError:
        return None
    finally:
        os.close(reader)
        os.close(writer)
    return _bytes_at(low, high - low), addresses - low


def typed(octets: Value, dtype: np.dtype[Any]) -> Value:
    """The whole elements in the last dimension of an array of bytes."""
    return octets[..., : octets.shape[-1] // dtype.itemsize * dtype.itemsize].view(dtype)


def unpack_nibbles(octets: Value, positions: Value, dtype: ir.DType) -> Value:
    """The half of each byte that its element's position selects: the low one at even positions."""
    return numerics.reinterpret((octets >> (positions % 2 * 4)).astype(np.uint8) & np.uint8(15), dtype)
