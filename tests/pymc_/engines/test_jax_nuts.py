import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytest
import scipy.sparse
from pytensor.scan.utils import until

from jaxlinker.pymc.calls import posterior_of
from jaxlinker.pymc.engines.jax_nuts import JaxEngine
from jaxlinker.pytensor import get_mode
from tests.pymc_.models import sample


@pytest.fixture
def bar_is_shown(monkeypatch):
    """NumPyro hides its progress bar where either of these is set."""
    for name in ("CI", "PYTEST_XDIST_WORKER"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    "sampler",
    ["numpyro", *(pytest.param(s, marks=pytest.mark.slow) for s in ("blackjax", "nutpie"))],
)
def test_sparse_data_and_deterministics_that_draw(sampler):
    design = pytensor.shared(scipy.sparse.csr_matrix(np.eye(2)[[0, 0, 1, 1]]), name="design")
    with pm.Model():
        effect = pm.Normal("effect", 0, 5, shape=2)
        mean = pm.Deterministic("mean", pytensor.sparse.dot(design, effect))
        pm.Normal("y", mean, 0.1, observed=[1.0, 1.0, -2.0, -2.0])
        for name in ("first", "second"):
            pm.Deterministic(name, effect[0] + pm.Normal.dist(0, 2))
        chains = {"nuts": {"chain_method": "vectorized"}} if sampler != "nutpie" else {}
        draws = sample(nuts_sampler=sampler, **chains).posterior
    np.testing.assert_allclose(draws["mean"].mean(["chain", "draw"]), [1, 1, -2, -2], atol=0.1)
    noise = np.array([draws[name] - draws["effect"][..., 0] for name in ("first", "second")])
    assert len(np.unique(noise.round(10))) == noise.size
    np.testing.assert_allclose(noise.std(axis=-1), 2, rtol=0.2)


def test_a_log_density_that_draws_is_refused():
    with pm.Model(), pytest.raises(ValueError, match="only a Deterministic may draw"):
        pm.Normal(
            "y",
            pm.Normal("level"),
            observed=pm.Minibatch(np.arange(9.0), batch_size=3),
            total_size=9,
        )
        sample(nuts_sampler="numpyro", chains=1)


def test_data_with_nan_that_the_model_skips():
    with pm.Model():
        y = pm.Data("y", np.zeros(3))
        terms = pm.logp(pm.Normal.dist(pm.Normal("level", 0, 5), 0.1), y)
        pm.Potential("seen", pm.math.switch(pytensor.tensor.isnan(y), 0, terms))
        pm.set_data({"y": [2, np.nan, 4]})
        draws = sample(nuts_sampler="numpyro", chains=1).posterior
    assert draws["level"].mean() == pytest.approx(3, abs=0.05)


def test_observations_with_nan_are_named():
    with pm.Model():
        pm.Normal("outcome", pm.Normal("level"), observed=pm.Data("y", np.zeros(3)))
        pm.set_data({"y": [2, np.nan, 4]})
        with pytest.raises(pm.exceptions.SamplingError, match="'y' .* hold NaN in row 1"):
            sample(nuts_sampler="numpyro", chains=1)


def test_pytensors_gradient_where_jax_has_none():
    with pm.Model():
        halves = pytensor.scan(
            lambda y, n: ([y / 2, n + 1], until(n >= 1)),
            outputs_info=[4 * pm.Normal("x", 0, 5), pytensor.tensor.zeros((), "int64")],
            n_steps=9,
            return_updates=False,
        )[0]
        pm.Normal("y", halves[-1], 0.1, observed=2.0)
        draws = sample(nuts_sampler="numpyro", chains=1).posterior
    assert draws["x"].mean() == pytest.approx(2, abs=0.05)


@pytest.mark.usefixtures("bar_is_shown")
def test_a_progress_bar_for_a_user_who_has_64_bits_off():
    """So has anyone who sets ``floatX="float32"``. The bar's callbacks run on XLA's threads."""
    import pymc.sampling.jax  # noqa: F401  It turns them on.

    jax.config.update("jax_enable_x64", False)
    with pm.Model():
        pm.Normal("x")
        trace = sample(nuts_sampler="numpyro", draws=20, tune=20, progressbar=True)
    assert trace.posterior["x"].shape == (2, 20)
    assert not jax.config.jax_enable_x64


def test_a_model_without_checks_calls_no_python():
    """JAX keeps a program that has a callback out of its cache."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("level"), observed=[1.0, 2.0])
    logp = JaxEngine(posterior_of(model, get_mode())).logp()
    with jax.enable_x64(True):
        assert not jax.make_jaxpr(jax.value_and_grad(logp))([np.float64(1)]).effects


def test_a_bad_index_that_is_seldom_drawn():
    with pm.Model(), pytest.raises(IndexError, match="index 2 is out of bounds"):
        index = pm.Categorical.dist([0.49, 0.49, 0.02])
        pm.Deterministic("pick", pm.Normal("level", shape=2)[index])
        sample(nuts_sampler="numpyro", chains=1)


@pytest.mark.filterwarnings("ignore::jaxlinker.FallbackWarning")
def test_nutpie_after_numpyro_on_python_code():
    with pm.Model():
        pm.Potential("shown", pytensor.printing.Print()(pm.Normal("x")))
        for sampler in ("numpyro", "nutpie"):
            trace = sample(nuts_sampler=sampler, chains=1, draws=5, tune=5)
            assert trace.posterior["x"].size == 5


@pytest.mark.usefixtures("bar_is_shown")
def test_the_error_of_a_progress_bar_ends_only_its_own_fit(monkeypatch):
    def broken(*args):
        raise OSError("the terminal is gone")

    monkeypatch.setattr("tqdm.auto.tqdm.update", broken)
    with pm.Model():
        pm.Normal("x")
        with pytest.raises(jax.errors.JaxRuntimeError, match="the terminal is gone"):
            sample(nuts_sampler="numpyro", draws=20, tune=20, progressbar=True)
        assert sample(nuts_sampler="numpyro", draws=20, tune=20).posterior["x"].shape == (2, 20)
