"""Settings for every test in the repository."""

import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Tests neither read nor fill the developer's own kernel cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILELANG_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        patch.delenv("TILELANG_DISABLE_CACHE", raising=False)
        yield


@pytest.fixture(scope="session")
def missing_tool():
    """Call it with what is missing: the test then skips on a developer's machine, and fails in CI."""
    return lambda what: (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
