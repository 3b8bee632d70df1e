"""Padded programs draw what exact ones do."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

from jaxlinker.linker.cache import store
from jaxlinker.pytensor import get_mode, link
from tests.linker.pad.padding import padding_early, poisoned

pytestmark = pytest.mark.filterwarnings("ignore:RandomVariable Ops")
x, random = pt.dvector("x"), pt.random
DISTRIBUTIONS = {
    "normal": lambda rng: random.normal(x, 1, size=(3, x.shape[0]), rng=rng),
    "poisson": lambda rng: random.poisson(8 * x, rng=rng),
    "beta": lambda rng: random.beta(x, 2, rng=rng),
    "categorical": lambda rng: random.categorical(pt.stack([x, 3 - x], 1) / 3, rng=rng),
    "binomial": lambda rng: random.binomial(100, x / 9, rng=rng),
    "truncated": lambda rng: pt.gammaincinv(x, random.uniform(0.2, 0.7, size=x.shape, rng=rng)),
    "dirichlet": lambda rng: random.dirichlet(pt.stack([x, x], 1), rng=rng),
}
SLOW = ("beta", "binomial", "truncated", "dirichlet")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in DISTRIBUTIONS],
)
def test_a_seed_gives_the_same_draws_whatever_came_before(name):
    y, last = (
        DISTRIBUTIONS[name](pytensor.shared(np.random.default_rng(0))),
        np.linspace(0.5, 2.5, 300),
    )
    f, expected = link([x], y), link([x], y, pad=False)(last)
    with padding_early(), poisoned():
        f(np.ones(310))
        np.testing.assert_allclose(f(last), expected, rtol=1e-12)
    assert "padded program" in str(f.explain(last))


def test_predictions_for_new_rows_share_a_program():
    store.clear_memory()
    with pm.Model():
        rows = pm.Data("rows", np.ones(5))
        pm.Normal("y", pm.Normal("slope") * rows, shape=rows.shape)

        def predict(n, mode):
            pm.set_data({"rows": np.arange(n)})
            trace = pm.sample_prior_predictive(3, random_seed=0, compile_kwargs={"mode": mode})
            return trace.prior["y"].values

        found = [predict(n, "JAXLINKER") for n in range(20, 26)]
        np.testing.assert_allclose(found[-1], predict(25, get_mode(pad=False)), rtol=1e-12)
    [history] = [graph.history for graph in store._objects.values() if graph.history.padded]
    assert (history.count, history.padded) == (2, 1)
