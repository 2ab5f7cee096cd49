"""The plain kernels. A wheel carries them; a checkout has them among its examples."""

from __future__ import annotations

import runpy
from pathlib import Path
from types import SimpleNamespace

_HERE = Path(__file__).resolve().parent
_FILE = next(
    path for folder in (_HERE, _HERE.parents[1] / "examples") if (path := folder / "plain_kernels.py").exists()
)
plain = SimpleNamespace(**runpy.run_path(str(_FILE)))
