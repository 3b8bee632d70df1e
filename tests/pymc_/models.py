"""A regression with a closed-form posterior, and a quiet `pm.sample`."""

from contextlib import contextmanager

import jax
import numpy as np
import pymc as pm
import scipy.stats
from arviz_stats.base import array_stats

GROUPS = 3
# For each comparison. With fewer effective draws than `MIN_ESS`, almost anything would pass.
FALSE_ALARMS, MIN_ESS = 1e-6, 25
QUIET = {"progressbar": False, "compute_convergence_checks": False, "random_seed": 0}


def sample(model=None, **options):
    usual = {"draws": 300, "tune": 200, "chains": 2, "cores": 2, "backend": "jaxlinker"}
    return pm.sample(model=model, **QUIET | usual | options)


def data_set(seed, rows=300):
    rng = np.random.default_rng(seed)
    x, group = rng.normal(size=rows), rng.integers(GROUPS, size=rows).astype("int32")
    return {"x": x, "group": group, "y": rng.normal(rng.normal(size=GROUPS)[group] + 2 * x)}


def regression(data):
    with pm.Model(coords={"site": list("abc")}) as model:
        x, group, y = (pm.Data(name, data[name]) for name in ("x", "group", "y"))
        mean = pm.Normal("level", dims="site")[group] + pm.Normal("slope") * x
        pm.Normal("outcome", mean, 1, observed=y, shape=x.shape)
    return model


def closed_form(data):
    """Return the posterior's mean and covariance: the levels, and then the slope."""
    design = np.column_stack([np.eye(GROUPS)[data["group"]], data["x"]])
    covariance = np.linalg.inv(design.T @ design + np.eye(GROUPS + 1))
    return covariance @ design.T @ data["y"], covariance


def assert_posterior(trace, data, worth=np.inf):
    """Compare a fit of `regression` with the closed form."""
    draws = np.dstack([trace.posterior[name] for name in ("level", "slope")])
    assert_normal(draws, *closed_form(data), worth)


def assert_normal(draws, mean, covariance, worth=np.inf):
    """Compare chains of vectors with a normal distribution, as closely as their ESS allows.

    The draws count as at most `worth` independent ones, for repeats that their order cannot show.
    """
    scores = (draws - mean) @ np.linalg.inv(np.linalg.cholesky(covariance)).T

    def check(name, values, distribution):
        """`distribution` is that of the mean of so many independent values."""
        size = min(float(array_stats.ess(values, method="mean")), values.size, worth)
        assert size >= MIN_ESS, f"{name} has only {size:.0f} effective draws"
        low, high = distribution(size).interval(1 - FALSE_ALARMS)
        assert low < values.mean() < high, f"{name} is {values.mean():.3f}: {low=:.3f} {high=:.3f}"

    def squares(count):
        return lambda size: scipy.stats.chi2(count * size, scale=1 / (count * size))

    for i, score in enumerate(np.moveaxis(scores, -1, 0)):
        check(f"the mean of score {i}", score, lambda size: scipy.stats.norm(0, size**-0.5))
        check(f"the variance of score {i}", score**2, squares(1))
    check("the variance of all scores", (scores**2).mean(-1), squares(len(mean)))


@contextmanager
def compilations():
    """Collect an entry for each program that XLA compiles."""
    seen = []

    def listen(name, seconds, **details):
        if "backend_compile" in name:
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
