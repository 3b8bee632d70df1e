"""PyMC on jaxlinker, end to end. `install` lasts for a process, so each test undoes it."""

import inspect
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile import mode
from pytensor.graph import Op

import jaxlinker as jl
import jaxlinker.pytensor
from jaxlinker.linker.cache import store
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.pytensor.mode import undoing_install
from tests.pymc_.models import assert_normal

pytestmark = pytest.mark.filterwarnings("error::jaxlinker.FallbackWarning")
Y = np.random.default_rng(0).normal([[1.0], [-2.0]], 1, (2, 25)).ravel()
GROUP = np.repeat([0, 1], 25)
MEANS = Y.reshape(2, 25).sum(1) / 25.01  # Of the exact posterior, whose deviation is 0.2.
QUIET = {"progressbar": False, "random_seed": 0}
SHORT = {"draws": 200, "tune": 200, "compute_convergence_checks": False, **QUIET}


@pytest.fixture(autouse=True)
def linked(monkeypatch):
    """Fail a test in which jaxlinker linked nothing, and restore the stock backend after it."""
    store.clear_memory()
    graphs, build = [], StatefulGraph.__init__
    monkeypatch.setattr(StatefulGraph, "__init__", lambda *a, **k: graphs.append(build(*a, **k)))
    precision = jax.config.jax_enable_x64
    with undoing_install():
        jax.config.update("jax_enable_x64", True)
        yield
    jax.config.update("jax_enable_x64", precision)
    assert graphs


@pytest.fixture
def installed():
    jaxlinker.pytensor.install()


def groups(labels=GROUP):
    with pm.Model(coords={"group": ["a", "b"], "row": range(50)}) as model:
        effect = pm.Normal("effect", 0, 10, dims="group")
        index = pm.Data("index", labels, dims="row")
        pm.Normal("y", effect[index], 1, observed=pm.Data("data", Y, dims="row"), dims="row")
    return model


def assert_posterior(trace, worth=np.inf):
    assert_normal(trace.posterior["effect"].values, MEANS, np.eye(2) / 25.01, worth)


@pytest.mark.parametrize(
    "options",
    [
        {"nuts_sampler": "numpyro"},
        {"nuts_sampler": "blackjax"},
        {"nuts_sampler": "nutpie", "backend": "jax"},
        {"nuts_sampler": "nutpie", "backend": "jax", "compile_kwargs": {"gradient_backend": "jax"}},
        {"nuts_sampler": "pymc", "backend": "jax"},
    ],
    ids=str,
)
def test_samplers(installed, options):
    assert_posterior(pm.sample(model=groups(), chains=1, **SHORT | {"draws": 800}, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "jaxlinker"},
        {"compile_kwargs": {"mode": "JAXLINKER"}, "nuts_sampler": "pymc", "cores": 2},
    ],
    ids=str,
)
def test_the_mode_by_name(options):
    stock = mode.JAX.linker
    assert_posterior(pm.sample(model=groups(), chains=2, **SHORT | {"draws": 400}, **options))
    assert mode.JAX.linker is stock


def test_predictive_draws_follow_set_data(installed):
    with groups():
        prior = pm.sample_prior_predictive(400, backend="jax", random_seed=0)
        assert prior.prior["effect"].std() == pytest.approx(10, rel=0.1)
        pm.set_data({"index": [1, 1, 0], "data": np.zeros(3)}, coords={"row": range(3)})
        new = pm.sample_posterior_predictive(prior.prior.to_dataset(), backend="jax", **QUIET)
    noise = new.posterior_predictive["y"].values - prior.prior["effect"].values[..., [1, 1, 0]]
    assert noise.std() == pytest.approx(1, rel=0.1)


@pytest.mark.skipif(
    "backend" not in inspect.signature(pm.find_MAP).parameters,
    reason="find_MAP has no choice of backend before PyMC 6.4",
)
def test_find_map(installed):
    found = pm.find_MAP(model=groups(), backend="jax", progressbar=False)
    effect = found["effect"] if isinstance(found, dict) else found.posterior["effect"].squeeze()
    np.testing.assert_allclose(effect, MEANS, atol=1e-3)


def test_pathfinder(installed):
    import pymc_extras as pmx

    options = {"num_paths": 2, "compile_kwargs": {"mode": "JAX"}, "parallel": False}
    assert_posterior(pmx.fit(method="pathfinder", model=groups(), **options, **QUIET), worth=200)


@pytest.mark.slow
def test_statespace(installed):
    from pymc_extras.statespace import structural

    parts = structural.LevelTrend(order=1, innovations_order=1)
    space = (parts + structural.MeasurementError(name="obs")).build(verbose=False, mode="JAX")
    with pm.Model(coords=space.coords):
        pm.Deterministic("P0", pt.eye(1), dims=space.param_dims["P0"])
        pm.Normal("initial_level_trend", dims=space.param_dims["initial_level_trend"])
        pm.HalfNormal("sigma_level_trend", 0.1, dims=space.param_dims["sigma_level_trend"])
        pm.HalfNormal("sigma_obs", 2)
        space.build_statespace_graph(pd.DataFrame(Y[:25], pd.date_range("2020", periods=25)))
        trace = pm.sample(chains=1, nuts_sampler="numpyro", **SHORT)
    assert trace.posterior["sigma_obs"].mean() == pytest.approx(Y[:25].std(), rel=0.2)
    forecast = space.forecast(trace, start=-1, periods=3, **QUIET)["forecast_observed"]
    assert forecast.mean() == pytest.approx(Y[:25].mean(), abs=0.5)


def test_a_label_out_of_range_raises_before_sampling(installed):
    with pytest.raises(IndexError, match=r"(?s)index 2 is out of bounds.*effect"):
        pm.sample(model=groups(GROUP + 1), nuts_sampler="numpyro", chains=1, **SHORT)


def test_the_samplers_log_density_is_pymcs(installed):
    from pymc.sampling.jax import get_jaxified_logp

    with pm.Model() as model:
        scale = pm.Normal("scale", 1)
        pm.Normal("y", 0, scale, observed=Y)
        pm.Binomial("k", pm.Data("n", np.int32([900_000])), 0.5, observed=[450_100])
        pm.Interpolated("z", np.arange(4.0), np.array([1, 3, 2, 1.0]))
    logp, reference = jax.jit(get_jaxified_logp(model)), model.compile_logp(mode="FAST_COMPILE")
    for value in (2.0, -1.0):
        expected = reference({"scale": value, "z_interval__": 0.3})
        np.testing.assert_allclose(logp([value, 0.3]), expected, rtol=1e-10)


def test_lowerings_on_pytensors_registry(installed):
    from pytensor.link.jax.dispatch import jax_funcify

    class Steps(Op):
        itypes, otypes = (pt.lscalar,), (pt.dvector,)

        def perform(self, node, inputs, outputs):
            raise NotImplementedError

    jax_funcify.register(Steps)(lambda op, node, storage_map: lambda n: jnp.arange(n) / 2)
    n = pt.lscalar("n")
    result = pytensor.function([n], Steps()(n + 1), mode="JAX")(2)
    assert isinstance(result, jax.Array) and result.tolist() == [0, 0.5, 1]
    assert jl.jax_funcify.find(Steps) is None


def test_the_example(capsys):
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples/eight_schools.py"), run_name="__main__"
    )
    means = dict(re.findall(r"^(mu|tau) +(\S+)", capsys.readouterr().out, re.M))
    assert float(means["mu"]) == pytest.approx(4.4, abs=0.5)
    assert float(means["tau"]) == pytest.approx(3.6, abs=0.6)
