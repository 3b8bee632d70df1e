"""Fits of one model to data of many lengths share their programs."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from jaxlinker.pymc.calls import posterior_of
from jaxlinker.pymc.engines.nutpie.compiled import CompiledModel
from jaxlinker.pymc.engines.nutpie.plan import Plan
from jaxlinker.pytensor import get_mode, sample_many
from tests.pymc_.models import (
    QUIET,
    assert_posterior,
    compilations,
    data_set,
    regression,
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


def test_lengths_of_dims_and_stored_rows_follow_the_data():
    with pm.Model(coords={"row": range(3)}) as model:
        y = pm.Data("y", np.ones(3), dims="row")
        mu = pm.Normal("mu")
        pm.Deterministic("residual", y - mu, dims="row")
        pm.Deterministic("count", mu + y.size)
        pm.Normal("seen", mu, observed=y, dims="row")
    sets = [{"y": np.linspace(1, 3, rows)} for rows in (20, 30, 40, 9, 64)]
    coords = [{"row": range(len(data["y"]))} for data in sets]
    with compilations() as seen:
        traces = sample_many(model, sets, coords=coords, **OPTIONS)
    assert seen.count({"fun_name": "jit(serve)"}) == 2  # The loops.
    for trace, (values,) in zip(traces, map(dict.values, sets), strict=True):
        mean, rows = trace.posterior["mu"].values, len(values)
        np.testing.assert_allclose(trace.posterior["residual"], values - mean[..., None])
        np.testing.assert_allclose(trace.posterior["count"], mean + rows)
        assert mean.mean() == pytest.approx(values.sum() / (rows + 1), abs=0.4 / np.sqrt(rows))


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
    for rows in (7, 31, 1):
        pm.set_data({name: rng.uniform(0.5, 2, rows) for name in "xy"}, model)
        exact = posterior_of(model, get_mode())
        options = replace(exact.options, padded_axes=frozenset([("x", 0), ("y", 0)]))
        compiled = CompiledModel.of(replace(exact, options=options))
        with closing(compiled.open(Plan(1))) as run:
            _, value, gradient = run.logp.logp(exact.start)
        wanted = reference(exact.layout.point(exact.start))
        np.testing.assert_allclose([value, *gradient], np.hstack(wanted), rtol=1e-9)
        is_padded = any(x.size > rows for x in compiled.logp.pure.arguments)
        assert is_padded == (rows > 1 and build is not unpaddable)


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
    assert len(seen) == 4
