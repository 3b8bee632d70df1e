import jax
import numpy as np
import pytest

import jaxlinker as jl


@pytest.mark.parametrize("dtype, size", [("float32", 1e25), ("float32", 1e-25), ("float64", 1e200)])
@pytest.mark.parametrize("pattern", [1.0, [1.0, 1.0], [1.0, 2.0]], ids=["one", "same", "several"])
def test_extreme_factors_are_applied_in_order(pattern, dtype, size):
    factor = size if pattern == 1 else size * np.array(pattern, dtype)
    x, value = jl.tensor("x", dtype, (2,)), np.full(2, 1 / size, dtype)
    f = jl.function([x], [x * factor * factor, jl.square(x * factor)])
    expected = [value * factor * factor, np.square(value * factor)]
    with jax.enable_x64(True):
        for found in (f(value), jax.jit(f.jax_fn)(value)):
            np.testing.assert_allclose(found, expected, 1e-6, strict=True)
