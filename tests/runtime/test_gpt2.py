import subprocess
import sys

import pytest
import torch

from examples import gpt2


@torch.no_grad()
def test_a_small_model_gives_the_stock_logits(monkeypatch):
    monkeypatch.setenv("TILELANG_FORCE_TARGET", "reference")
    torch.manual_seed(0)
    stock = gpt2.random_model(n_layer=2, n_embd=32, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    tokens, ours = torch.randint(50, (2, 131)), gpt2.with_our_kernels(stock)
    torch.testing.assert_close(ours(tokens, use_cache=False).logits, stock(tokens).logits)
    with pytest.raises(ValueError, match="use_cache=False"):
        ours(tokens, use_cache=True)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_example_checks_distilgpt2():
    printed = subprocess.check_output([sys.executable, gpt2.__file__], text=True)
    assert "TileLang + torch.compile" in printed and "target reference" not in printed
