"""Compares results, allowing a fraction of the elements to miss."""

from __future__ import annotations

from typing import Any

import torch


def torch_assert_close(
    tensor_a: torch.Tensor,
    tensor_b: torch.Tensor,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    base_name: str = "LHS",
    ref_name: str = "RHS",
) -> bool:
    """Raises `AssertionError` if more than that fraction differ by over `atol + rtol * abs(tensor_b)`.

    Values are compared whatever their dtypes, devices and layouts, so those `check_` flags have no effect.
    """
    if tensor_a.shape != tensor_b.shape:
        raise AssertionError(f"{base_name} has shape {tuple(tensor_a.shape)}, and {ref_name} {tuple(tensor_b.shape)}")
    if check_stride and tensor_a.stride() != tensor_b.stride():
        raise AssertionError(f"{base_name} has strides {tensor_a.stride()}, and {ref_name} {tensor_b.stride()}")
    widest = max(tensor_a.element_size(), tensor_b.element_size())
    exact = not (tensor_a.is_floating_point() or tensor_b.is_floating_point())
    common = torch.int64 if exact else torch.float64 if widest > 4 else torch.float32
    a, b = tensor_a.detach().to(common), tensor_b.detach().to(tensor_a.device, common)
    missed = (a - b).abs() > atol + rtol * b.abs() if exact else ~torch.isclose(a, b, rtol, atol, equal_nan)
    count, total = int(missed.sum()), missed.numel()
    summary = f"{count} of {total} elements of {base_name} differ from {ref_name} (rtol {rtol}, atol {atol})"
    if verbose:
        print(summary)
    if count > max_mismatched_ratio * total:
        first = tuple(missed.nonzero()[0].tolist())
        raise AssertionError(
            f"{summary}, and only {max_mismatched_ratio:.2%} may.\n"
            f"The first is at {first}: {a[first].item()} against {b[first].item()}. "
            f"The largest difference is {(a - b)[missed].abs().max().item()}."
        )
    return True


def as_list(outputs: Any) -> list[Any]:
    return [] if outputs is None else list(outputs) if isinstance(outputs, list | tuple) else [outputs]
