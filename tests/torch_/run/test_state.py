"""The state that is passed to `apply`."""

import jax
import pytest
import torch
from torch import nn, randn

from jaxlinker.torch import compile
from tests.torch_.agree import assert_same


def test_entries_have_the_modules_shapes_and_dtypes():
    module, x = nn.Linear(2, 3).double(), randn(3, 2).double()
    f = compile(module, (x,))
    state = f.state
    with jax.enable_x64(True):
        with pytest.raises(ValueError, match=r"'bias' has shape \(1,\)"):
            f.apply(state | {"bias": state["bias"][:1]}, x)
        for dtype in ("bfloat16", "float32"):
            with pytest.raises(TypeError, match=f"'bias' has dtype {dtype}"):
                f.apply(state | {"bias": state["bias"].astype(dtype)}, x)
        nn.init.normal_(module.bias)
        spare = {"random_key": torch.zeros(2, dtype=torch.uint32)}
        assert_same(f.apply(dict(module.named_parameters()) | spare, x)[0], module(x))
    assert module.bias.untyped_storage().resizable()
