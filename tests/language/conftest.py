import pytest
import torch

import tilelang


@pytest.fixture(autouse=True)
def on_reference(monkeypatch):
    monkeypatch.setenv("TILELANG_FORCE_TARGET", "reference")
    torch.manual_seed(0)


@pytest.fixture
def run():
    """Calls a program whose last parameter is its output."""
    return lambda program, *inputs: tilelang.compile(program, out_idx=-1)(*inputs)
