"""What attention needs no PyTorch for, and so is tested with every version of JAX."""

import jax
import numpy as np
import pytest

from jaxlinker.numerics.nn import attention


def attend(x, mask=None, causal=False):
    return attention.attention(x[0], x[1], x[2], mask, causal, None, None, False)


@pytest.mark.parametrize("causal", [False, True])
def test_the_memory_of_a_long_sequence_and_its_gradient_is_linear(causal):
    x = jax.ShapeDtypeStruct((3, 1, 2, 2**18, 8), "float32")
    mask = None if causal else jax.ShapeDtypeStruct((2**18,), bool)
    fn = jax.jit(jax.value_and_grad(lambda x, mask: attend(x, mask, causal).sum()))
    # Even one head's mask, in bytes, would take 64 GiB.
    assert fn.lower(x, mask).compile().memory_analysis().temp_size_in_bytes < 2**32


def test_blocks_have_the_derivatives_of_the_whole(monkeypatch):
    def derivatives(x):
        gradient = jax.grad(lambda x: (attend(x, causal=True) ** 2).sum())
        return jax.vmap(lambda x: jax.jvp(gradient, (x,), (x,)))(x)

    x = np.random.default_rng(0).normal(size=(2, 3, 2, 9, 3)).astype("float32")
    expected = jax.jit(lambda x: derivatives(x))(x)
    for name, value in {"_CPU_BLOCK": 1, "_BLOCK": 1, "_MIN_ROWS": 4, "_SPANS": 2}.items():
        monkeypatch.setattr(attention, name, value)
    np.testing.assert_allclose(jax.jit(lambda x: derivatives(x))(x), expected, atol=1e-4)
