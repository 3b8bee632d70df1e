"""What the gradients of dense layers keep in memory."""

import jax
import numpy as np
import pytest

from jaxlinker.numerics.nn.dense import normalize


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a tuning for the CPU")
def test_a_normalised_layer_keeps_two_arrays_for_its_gradient():
    def loss(weights, x):
        for weight in weights:
            x = jax.nn.relu(normalize(x @ weight, axes=(0,), epsilon=1e-5, centred=True)[0])
        return x.sum()

    weights, x = [np.ones((32, 32), "float32")] * 8, np.ones((4096, 32), "float32")
    memory = jax.jit(jax.grad(loss)).lower(weights, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2.6 * len(weights) * x.nbytes
