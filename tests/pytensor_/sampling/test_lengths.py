"""Fits of one model to data of many lengths share their programs."""

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
import pytest

from jaxlinker.pytensor import get_mode, sample_many
from jaxlinker.pytensor.sampling import ranges
from jaxlinker.pytensor.sampling.hosted import LOG_DENSITY
from tests.pytensor_.sampling.models import (
    QUIET,
    assert_posterior,
    compilations,
    data_set,
    regression,
    sample,
)

OPTIONS = QUIET | {"draws": 400, "tune": 200, "chains": 2, "cores": 2}


def test_many_lengths_take_one_program_and_a_seed_keeps_its_draws():
    sets = [data_set(i, rows) for i, rows in enumerate([70, 90, 75, 101, 128])]
    with compilations() as seen:
        traces = sample_many(regression(sets[0]), sets, **OPTIONS)
    assert len(seen) == 2  # The log density, and what is stored.
    again = sample_many(regression(sets[3]), sets, **OPTIONS | {"cores": 1})
    for trace, other, data in zip(traces, again, sets, strict=True):
        assert_posterior(trace, data)
        np.testing.assert_array_equal(trace.posterior["slope"], other.posterior["slope"])


def test_refits_stop_compiling_from_the_fourth_length():
    with pm.Model(coords={"row": range(3)}) as model:
        y = pm.Data("y", np.ones(3), dims="row")
        mu = pm.Normal("mu")
        pm.Deterministic("residual", y - mu, dims="row")
        pm.Deterministic("count", mu + y.size)
        pm.Normal("seen", mu, observed=y, dims="row")
    counts = []
    for rows in (20, 30, 40, 9, 64, 20):
        values = np.linspace(1, 3, rows)
        model.set_data("y", values, coords={"row": range(rows)})
        with compilations() as seen:
            posterior = sample(model).posterior
        counts.append(len(seen))
        mean = posterior["mu"].values
        np.testing.assert_allclose(posterior["residual"], values - mean[..., None])
        np.testing.assert_allclose(posterior["count"], mean + rows)
        assert mean.mean() == pytest.approx(values.sum() / (rows + 1), abs=0.4 / np.sqrt(rows))
    assert min(counts[:3]) > 0 and counts[3:] == [0, 0, 0]


def log_of_data(x, y):
    """Zeros in the padding make this NaN, and fail its checks."""
    pm.Gamma("seen", alpha=pm.Exponential("a") * x, beta=pm.Exponential("b") / x, observed=y)


def centred(x, y):
    mean = pm.Normal("a") * (x - x.mean()) / (1 + x.var())
    pm.StudentT("seen", nu=3, mu=mean, sigma=x.max(), observed=y)


def lagged(x, y):
    mean = pt.concatenate([x[-1:], pm.Normal("a") * y[:-1]]) + pt.cumsum(x * pm.Normal("b"))[::-1]
    pm.Normal("seen", mean, observed=y)


def mixture(x, y):
    parts = [pm.LogNormal.dist(pm.Normal("a") * x), pm.Exponential.dist(x)]
    pm.Mixture("seen", pm.Dirichlet("w", [1, 1]), parts, observed=y)


def unpaddable(x, y):
    pm.Potential(
        "seen", -pt.square(pt.linalg.svd(pt.outer(x, y), compute_uv=False)[0] * pm.Flat("a"))
    )


@pytest.mark.parametrize("build", [log_of_data, centred, lagged, mixture, unpaddable])
@pytest.mark.halved
def test_the_log_density_and_its_gradient_are_those_of_the_true_rows(build):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        build(pm.Data("x", np.ones(2)), pm.Data("y", np.ones(2)))
    reference = model.compile_fn([model.logp(), model.dlogp()], mode="FAST_COMPILE")
    for rows in (5, 6, 7, 31, 1):
        pm.set_data({name: rng.uniform(0.5, 2, rows) for name in "xy"}, model)
        sampled = nutpie.compile_pymc_model(model, backend="jaxlinker").sampled
        point = sampled.setting.start
        value, gradient = np.zeros(1), np.zeros_like(point)
        run = sampled.run(1)
        addresses = (array.ctypes.data for array in (point, gradient, value))
        LOG_DENSITY(run.log_density.address)(point.size, *addresses, run.log_density.user_data)
        run.close()
        wanted = reference(sampled.setting.layout.point(point))
        np.testing.assert_allclose([*value, *gradient], np.hstack(wanted), rtol=1e-9)
        is_padded = any(x.size > rows for x in sampled.programs[0]._values)
        assert is_padded == (rows in (7, 31) and build is not unpaddable)


def test_an_index_into_the_padding_fails():
    with pm.Model() as model:
        x, pick = pm.Data("x", np.ones(3)), pm.Data("pick", [0, 1])
        pm.Normal("seen", (pm.Normal("a") * x)[pick], observed=[1.0, 2.0])
    sets = [{"x": np.ones(rows), "pick": [0, 5]} for rows in (6, 5, 7)]
    with pytest.warns(RuntimeWarning, match="Data set 1 failed: IndexError: index 5 .* size 5"):
        results = sample_many(model, sets, **OPTIONS)
    assert [isinstance(result, IndexError) for result in results] == [False, True, False]


@pytest.mark.parametrize("options", [{"freeze_model": True}, {"mode": get_mode(pad=False)}])
def test_each_length_gets_its_own_program_on_request(options):
    sets = [data_set(i, 70 + i) for i in range(3)]
    with compilations() as seen:
        sample_many(regression(sets[0]), sets, **OPTIONS, compile_kwargs=options)
    assert len(seen) == 4 and not ranges.recent
