"""Pretrained models with structured outputs. These download their weights."""

import jax
import pytest
import torch

import jaxlinker.torch
from tests.torch_.agree import assert_same

pytestmark = pytest.mark.slow


def tokens(length):
    return torch.randint(5, 1000, (1, length))


MODELS = {
    "google-t5/t5-small": lambda: dict(
        input_ids=tokens(9), decoder_input_ids=tokens(4), use_cache=False
    ),
    "openai/whisper-tiny": lambda: dict(
        input_features=torch.randn(1, 80, 3000), decoder_input_ids=tokens(4), use_cache=False
    ),
    "facebook/dinov2-small": lambda: dict(
        pixel_values=torch.randn(1, 3, 112, 140), output_hidden_states=True
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_agrees_with_eager_pytorch(name):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    model, kwargs = (
        transformers.AutoModel.from_pretrained(name, dtype=torch.float32),
        MODELS[name](),
    )
    found = jaxlinker.torch.compile(model, (), kwargs)(**kwargs)
    with torch.no_grad():
        expected = model(**kwargs)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert_same(found, expected, 5e-3)
