"""PyTensor's default mode is one switch for all that a session compiles."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.optimize
import scipy.stats
from pytensor.compile.maker import FunctionMaker
from pytensor.link.numba.linker import NumbaLinker
from pytensor.tensor.signal import convolve1d

from jaxlinker.pytensor.linker import JaxlinkerLinker
from tests.pymc_.models import QUIET, data_set

DATA = data_set(0)


@pytest.fixture(autouse=True)
def made(monkeypatch):
    """The names of the outputs of each function that jaxlinker links. Numba may link none."""
    names, create = [], FunctionMaker.create

    def noting(maker, *args, **options):
        assert not isinstance(maker.linker, NumbaLinker)
        if isinstance(maker.linker, JaxlinkerLinker):
            names.append([output.variable.name for output in maker.outputs])
        return create(maker, *args, **options)

    monkeypatch.setattr(FunctionMaker, "create", noting)
    with pytensor.config.change_flags(mode="JAXLINKER"):
        yield names


@pytest.mark.filterwarnings("ignore:Passing `log_likelihood`")
@pytest.mark.parametrize("sampler", ["nutpie", pytest.param("pymc", marks=pytest.mark.slow)])
def test_the_log_likelihood_of_a_fit(made, sampler):
    options = {"idata_kwargs": {"log_likelihood": True}, "nuts_sampler": sampler}
    with pm.Model():
        pm.Normal("y", pm.Normal("level"), observed=DATA["y"])
        trace = pm.sample(50, tune=50, chains=1, **options, **QUIET)
    assert ["y_logprob"] in made
    expected = scipy.stats.norm.logpdf(DATA["y"], trace.posterior["level"].values[..., None])
    np.testing.assert_allclose(trace.log_likelihood["y"], expected, rtol=1e-12)


def test_bambis_predictions(made):
    bambi = pytest.importorskip("bambi")
    model = bambi.Model("y ~ x", pd.DataFrame(DATA))
    trace = model.fit(200, 100, chains=1, **QUIET)
    made.clear()
    new = model.predict(trace, "response", pd.DataFrame({"x": np.arange(9.0)}), inplace=False)
    assert len(made) == 1
    mean, sigma = new.posterior["mu"], new.posterior["sigma"]
    errors = (new.posterior_predictive["y"] - mean) / sigma
    assert scipy.stats.kstest(errors.values.ravel(), "norm").pvalue > 1e-6

    model.compute_log_likelihood(trace)
    at = {name: x.values[..., None] for name, x in trace.posterior.data_vars.items()}
    expected = scipy.stats.norm.logpdf(
        DATA["y"], at["Intercept"] + at["x"] * DATA["x"], at["sigma"]
    )
    assert len(made) == 2
    np.testing.assert_allclose(trace.log_likelihood["y"], expected, rtol=1e-9)


def test_an_optimiser_of_budgets(made):
    """As in pymc-marketing: an adstock with a kernel for each posterior draw and channel."""
    kernels = np.random.default_rng(0).dirichlet(np.ones(6), (3, 200)) * [[[1.0]], [[2.0]], [[3.0]]]
    budgets = pt.vector("budgets", shape=(3,))
    response = pt.tanh(convolve1d(budgets[:, None, None] * pt.ones(12), kernels, mode="valid"))
    loss = budgets.sum() - 3 * response.mean((1, 2)).sum()
    objective = pytensor.function([budgets], [loss, pt.grad(loss, budgets)])
    found = scipy.optimize.minimize(objective, np.full(3, 0.5), jac=True, tol=1e-9)
    gains = np.arange(1, 4)
    assert len(made) == 1
    np.testing.assert_allclose(found.x, np.arccosh(np.sqrt(3 * gains)) / gains, rtol=1e-5)
