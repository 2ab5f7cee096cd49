import runpy
from pathlib import Path

import pytest

from tilelang_core.simulate.host import find_compiler


@pytest.fixture(scope="session")
def clang(missing_tool):
    return find_compiler() or missing_tool("clang, version 22")


@pytest.fixture
def plain(monkeypatch):
    """The plain kernels, for the host's stand-in."""
    monkeypatch.setenv("TILELANG_FORCE_TARGET", "host:metal")
    return runpy.run_path(str(Path(__file__).parents[3] / "examples/plain_kernels.py"))
