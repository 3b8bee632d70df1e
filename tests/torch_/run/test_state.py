"""The state that is passed to `apply`."""

import jax
import numpy as np
import pytest
import torch
from torch import nn, randn

import jaxlinker as jl
from jaxlinker.torch import compile, write_state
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


def test_the_random_key_may_be_typed(tmp_path):
    x = np.ones(64, "float32")
    f, key = compile(nn.Dropout(), (x,)), jax.random.key(3)
    f.state = {"random_key": jax.random.key_data(key)}
    expected = [f(x), f(x)]
    assert not np.array_equal(*expected)
    f.export(tmp_path / "f", x)
    for g in (f, jl.load(tmp_path / "f")):
        g.state = {"random_key": key}
        np.testing.assert_array_equal(g(x), expected[0])
        last, draws = jax.lax.scan(
            lambda state, _, g=g: g.apply(state, x)[::-1], {"random_key": key}, length=2
        )
        np.testing.assert_array_equal(draws, expected)
        assert last["random_key"].dtype == key.dtype
    mapped = jax.vmap(lambda key: f.apply({"random_key": key}, x)[0])(jax.random.split(key))
    assert not np.array_equal(*mapped)
    for bad in (jax.random.split(key), jax.random.key(0, impl="rbg")):
        with pytest.raises(TypeError, match="'random_key' is a key<"):
            f.state = {"random_key": bad}


def test_a_donated_state_is_named_until_it_is_replaced():
    module, x = nn.LayerNorm(2), randn(3, 2)
    f = compile(module, (x,))
    f(x)
    step = jax.jit(lambda state: jax.tree.map(lambda w: w / 2, state), donate_argnums=0)
    state = step(step(f.state))
    for call, given in ((f, x), (f, x[:2]), (f.jax_fn, x)):
        with pytest.raises(RuntimeError, match="state's 'weight' was donated"):
            call(given)
    assert_same(jax.jit(f.apply)(state, x[:1].numpy())[0], module(x[:1]) / 4)
    write_state(module, state)
    assert_same(f.apply(state, x)[0], module(x))
    f.state = state
    assert_same(f(x), module(x))
