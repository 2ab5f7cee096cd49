"""A compiled kernel's PTX and machine code as text, for its methods such as `show_ptx` and `export_sass`."""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path
from typing import Any

from tilelang_core.errors import TargetError
from tilelang_core.plugin import Options, Target


def _ptx(source: str, binary: bytes, target: Target, options: Options) -> str:
    from tile_cuda.toolchain import ptx_of

    return ptx_of(source, target.arch, options)


def _sass(source: str, binary: bytes, target: Target, options: Options) -> str:
    from cuda import pathfinder

    if not binary.startswith(b"\x7fELF"):
        raise TargetError(f"a kernel for {target} has no machine code", fix="compile it for a card, such as sm_90a")
    if (tool := pathfinder.find_nvidia_binary_utility("nvdisasm")) is None:
        raise TargetError("listing machine code needs nvdisasm", fix="pip install nvidia-cuda-nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(binary)
        return subprocess.run([tool, "--print-code", cubin], check=True, capture_output=True, text=True).stdout


NAMES: dict[str, Any] = {"listing.cuda.ptx": _ptx, "listing.cuda.sass": _sass}
