import pytest

from tilelang_core.simulate.host import find_compiler


@pytest.fixture(scope="session")
def clang(missing_tool):
    return find_compiler() or missing_tool("clang, lld and llvm, version 22")
