"""The call alone chooses the program, so a seed fixes the draws."""

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytest

from jaxlinker.linker.cache import store
from jaxlinker.pymc.calls import posterior_of
from jaxlinker.pytensor import get_mode, sample_many
from tests.pymc_.models import QUIET, compilations, data_set, regression, sample


def draws(trace):
    return trace.posterior["slope"].values


@pytest.mark.parametrize("rows", [300, 20_000])
def test_earlier_fits_change_no_draw(rows):
    model = regression(data := data_set(0, rows))
    first = draws(sample(model))
    for other in (data_set(1, rows), data_set(2, rows + 1), data_set(3, rows + 2)):
        pm.set_data(other, model)
        last = draws(sample(model))
    pm.set_data(data, model)
    np.testing.assert_array_equal(draws(sample(model)), first)
    store.clear()  # As in a new process, which starts with the last data.
    np.testing.assert_array_equal(draws(sample(regression(other))), last)


def test_with_data_draws_as_a_model_that_was_built_with_them():
    first, other = (regression(data_set(seed, 50 + seed)) for seed in (0, 1))
    compiled = nutpie.compile_pymc_model(first, backend="jaxlinker").with_data(**data_set(1, 51))
    found = draws(nutpie.sample(compiled, draws=50, chains=1, seed=0, progress_bar=False))
    store.clear()
    compiled = nutpie.compile_pymc_model(other, backend="jaxlinker")
    wanted = draws(nutpie.sample(compiled, draws=50, chains=1, seed=0, progress_bar=False))
    np.testing.assert_array_equal(found, wanted)


def test_earlier_batches_change_no_draw():
    model, options = regression(data_set(0)), QUIET | {"draws": 50, "tune": 50, "chains": 1}
    sets = [data_set(i, rows) for i, rows in enumerate([20, 70, 90])]
    first = list(map(draws, sample_many(model, sets, **options)))
    store.clear()
    sample_many(model, [data_set(0, rows) for rows in (120, 100, 5)], **options)
    np.testing.assert_array_equal(list(map(draws, sample_many(model, sets, **options))), first)


def with_loop():
    with pm.Model() as model:
        path = pytensor.scan(
            lambda x, total: total / 2 + x,
            sequences=pm.Data("x", np.ones(5)),
            outputs_info=pm.Normal("start"),
            return_updates=False,
        )
        pm.Normal("y", path, observed=np.ones(5))
    return model


def test_a_batch_compiles_a_loop_once():
    sets = [{"x": np.full(5, float(i))} for i in range(3)]
    with compilations() as seen:
        sample_many(with_loop(), sets, draws=20, tune=20, chains=1, **QUIET)
    assert seen.count({"fun_name": "jit(serve)"}) == 2  # The log density, and what is stored.


def with_kernel():
    with pm.Model() as model:
        places = pm.Data("x", np.linspace(0, 1, 100)[:, None])
        covariance = pm.gp.cov.ExpQuad(1, pm.LogNormal("scale"))(places) + np.eye(100)
        pm.MvNormal("y", 0, covariance, observed=np.zeros(100))
    return model


@pytest.mark.parametrize(
    ("build", "freeze", "takes_arguments"),
    [
        (lambda: regression(data_set(0, 300)), None, True),
        (lambda: regression(data_set(0, 300)), True, False),
        (lambda: regression(data_set(0, 20_000)), None, False),
        (lambda: regression(data_set(0, 20_000)), False, True),
        (with_loop, None, False),
        (with_kernel, None, False),
    ],
)
def test_only_a_cheap_log_density_takes_its_data_as_arguments(build, freeze, takes_arguments):
    posterior = posterior_of(build(), get_mode(), freeze_model=freeze)
    assert bool(posterior.logp_and_grad.pure(allow_python=False).arguments) == takes_arguments
