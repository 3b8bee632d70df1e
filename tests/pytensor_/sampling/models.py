"""A regression with a closed-form posterior, and a quiet `pm.sample`."""

from contextlib import contextmanager

import jax
import numpy as np
import pymc as pm
import scipy.stats

GROUPS = 3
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


def assert_posterior(trace, data, tolerance=0.3):
    """Compare means and quantiles with the closed form, in its standard deviations."""
    design = np.column_stack([np.eye(GROUPS)[data["group"]], data["x"]])
    covariance = np.linalg.inv(design.T @ design + np.eye(GROUPS + 1))
    draws = np.dstack([trace.posterior[name] for name in ("level", "slope")]).reshape(
        -1, GROUPS + 1
    )
    scores = (draws - covariance @ design.T @ data["y"]) / np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(scores.mean(0), 0, atol=tolerance)
    for share in (0.1, 0.5, 0.9):
        wanted = scipy.stats.norm.ppf(share)
        np.testing.assert_allclose(np.quantile(scores, share, 0), wanted, atol=1.5 * tolerance)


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
