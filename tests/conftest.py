import pytest


@pytest.fixture(autouse=True)
def _targets_as_written(monkeypatch):
    for variable in ("TILELANG_FORCE_TARGET", "TILELANG_DEFAULT_TARGET", "TILE_TARGET_ARCH"):
        monkeypatch.delenv(variable, raising=False)
