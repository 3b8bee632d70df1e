"""Hugging Face models with their default ``use_cache=True``."""

import pytest
import torch

from tests.torch_.agree import agree, assert_same


@pytest.mark.slow
def test_a_cache_is_returned_and_can_be_passed_back():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=2, vocab_size=9)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2, 3]])
    f = agree(model, tokens)
    found, expected = (g(tokens[:, :1], g(tokens).past_key_values) for g in (f, model))
    assert_same(found, expected)
