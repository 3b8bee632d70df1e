"""The forms that elementwise functions take on long arrays, against the plain ones."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlinker.numerics import arithmetic, special


@pytest.mark.parametrize("name", ["gammaln", "digamma", "trigamma", "erfc"])
@pytest.mark.halved
def test_a_special_function_gives_what_it_gives_for_short_parts(name):
    @jax.jit
    def with_slope(x):
        value, pullback = jax.vjp(getattr(special, name), x)
        return value, *pullback(jnp.ones_like(x))

    x = np.linspace(0.1, 30, 300).reshape(3, 100)
    with jax.enable_x64(True):
        for x[1, 7] in (0.5, -2.5, -3.0, 0.0, np.nan, np.inf, -np.inf):
            parts = np.stack([with_slope(row) for row in x], 1)
            np.testing.assert_allclose(with_slope(x), parts, 1e-13)
            np.testing.assert_allclose(jax.vmap(with_slope)(x[None]), parts[:, None], 1e-13)


def test_a_power_has_the_derivatives_of_the_plain_one():
    def derivatives(power):
        slopes = jax.grad(lambda x, y: power(x, y).sum(), (0, 1))
        curvature = jax.grad(lambda x, y: slopes(x, y)[0].sum())
        return jax.jit(lambda *a: (power(*a), *slopes(*a), curvature(*a)))

    ours, plain, x = derivatives(arithmetic.power), derivatives(jnp.power), np.linspace(1, 3, 300)
    bases = 2.0, 0.0, -1.0, 1e-300, 1e300, np.inf, np.nan
    with jax.enable_x64(True):
        for x[7], y in itertools.product(bases, (1.7, 0.5, 1.0, 0.0, -2.0)):
            found, wanted = (f(x, np.full(300, y)) for f in (ours, plain))
            np.testing.assert_allclose(found, wanted, 1e-13, 1e-14, err_msg=f"{x[7]} ** {y}")
