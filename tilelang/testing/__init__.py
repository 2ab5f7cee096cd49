"""Helpers for testing kernels with pytest."""

import functools
import inspect
import operator
import random
import sys
from typing import Any, NoReturn

import numpy
import torch

from tilelang_core.runtime.compare import torch_assert_close

__all__ = [
    "main",
    "requires_cuda",
    "requires_cuda_compute_version",
    "requires_cuda_compute_version_eq",
    "requires_cuda_compute_version_ge",
    "requires_cuda_compute_version_gt",
    "requires_cuda_compute_version_le",
    "requires_cuda_compute_version_lt",
    "requires_rocm",
    "set_random_seed",
    "torch_assert_close",
]


def main() -> NoReturn:
    """Runs pytest on the calling file."""
    import pytest

    sys.exit(pytest.main([inspect.stack(0)[1].filename, *sys.argv[1:]]))


def set_random_seed(seed: int = 42) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def _unless(condition: object, reason: str) -> Any:
    import pytest

    return pytest.mark.skipif(not condition, reason=reason)


def _has_cuda() -> bool:
    return torch.version.cuda is not None and torch.cuda.is_available()


def requires_cuda(test: Any) -> Any:
    return _unless(_has_cuda(), "needs an NVIDIA GPU")(test)


def requires_rocm(test: Any) -> Any:
    return _unless(torch.version.hip is not None and torch.cuda.is_available(), "needs an AMD GPU")(test)


def requires_cuda_compute_version(major_version: int, minor_version: int = 0, mode: str = "ge") -> Any:
    """`mode` is one of ge, gt, le, lt and eq."""
    compare = {name: getattr(operator, name) for name in ("ge", "gt", "le", "lt", "eq")}[mode]
    met = _has_cuda() and compare(torch.cuda.get_device_capability(), (major_version, minor_version))
    return _unless(met, f"needs an NVIDIA GPU with compute capability {mode} {major_version}.{minor_version}")


requires_cuda_compute_version_ge = functools.partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = functools.partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_le = functools.partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = functools.partial(requires_cuda_compute_version, mode="lt")
requires_cuda_compute_version_eq = functools.partial(requires_cuda_compute_version, mode="eq")
