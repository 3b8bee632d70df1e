"""Models whose wrapped JAX functions hold JAX's own callbacks, as all of Diffrax's do."""

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
import pytensor
import pytest

from tests.pymc_.models import sample


def doubled_below(limit):
    def give_up():
        raise RuntimeError("the solver gave up")

    def doubled(x):
        jax.lax.cond(x > limit, lambda: jax.debug.callback(give_up), lambda: None)
        return 2 * x

    return pytensor.wrap_jax(doubled)


def test_a_point_at_which_a_callback_raises_is_refused():
    with jax.enable_x64(True), pm.Model():
        # Most first points are beyond the limit.
        mean = pm.Normal("mean", initval=0.6)
        pm.Normal("y", pm.Deterministic("twice", doubled_below(0)(mean)), observed=[-2.0] * 50)
        draws = sample(random_seed=0, chains=1).posterior
    assert abs(draws["mean"].mean() + 200 / 201) < 0.03
    np.testing.assert_allclose(draws["twice"], 2 * draws["mean"])


@pytest.mark.slow
def test_a_callback_that_raises_everywhere():
    with jax.enable_x64(True), pm.Model():
        pm.Normal("y", doubled_below(-jnp.inf)(pm.Normal("mean")), observed=[2.0])
        with pytest.raises(Exception, match="the solver gave up"):
            sample(chains=1)
