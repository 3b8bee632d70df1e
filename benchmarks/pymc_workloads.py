"""The PyMC models that pymc_models.py times.

Their data are frozen into constants, since the stock JAX backend fails several of them otherwise.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.random import Generator
from pymc.blocking import DictToArrayBijection
from pymc.model.transform.optimization import freeze_dims_and_data
from pymc_wider import WIDER


def varying_slopes(rng: Generator, rows: int, groups: int) -> None:
    group, x = rng.integers(groups, size=rows), rng.normal(size=rows)
    a = pm.Normal("a") + pm.HalfNormal("sa") * pm.Normal("za", shape=groups)
    b = pm.Normal("b") + pm.HalfNormal("sb") * pm.Normal("zb", shape=groups)
    pm.Normal("y", a[group] + b[group] * x, pm.HalfNormal("s"), observed=rng.normal(size=rows))


def logistic(rng: Generator) -> None:
    eta = rng.normal(size=(5000, 20)) @ pm.Normal("beta", shape=20)
    pm.Bernoulli("y", logit_p=eta, observed=rng.integers(2, size=5000))


def negative_binomial(rng: Generator) -> None:
    mu = pt.exp(rng.normal(size=(3000, 4)) @ pm.Normal("beta", shape=4))
    pm.NegativeBinomial("y", mu, pm.Exponential("alpha", 1), observed=rng.poisson(5, 3000))


def mixture(rng: Generator) -> None:
    weights, mu = pm.Dirichlet("w", np.ones(3)), pm.Normal("mu", [-2, 0, 2])
    pm.NormalMixture("y", weights, mu, pm.HalfNormal("s", shape=3), observed=rng.normal(size=2000))


def covariance(rng: Generator) -> None:
    chol, _, _ = pm.LKJCholeskyCov("cov", n=4, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvNormal("y", pm.Normal("mu", shape=4), chol=chol, observed=rng.normal(size=(300, 4)))


def gaussian_process(rng: Generator) -> None:
    kernel = pm.HalfNormal("eta") ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("ls", 2, 1))
    x, y = rng.uniform(0, 10, (150, 1)), rng.normal(size=150)
    pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x, y, sigma=pm.HalfNormal("s"))


def loop_garch(rng: Generator) -> None:
    alpha, beta = pm.Uniform("alpha", 0, 0.4), pm.Uniform("beta", 0, 0.5)
    pm.GARCH11("y", pm.HalfNormal("omega"), alpha, beta, 1.0, observed=rng.normal(size=1000))


def loop_epidemic(rng: Generator) -> None:
    def step(susceptible: Any, infected: Any, beta: Any, gamma: Any) -> Any:
        new = 0.1 * beta * susceptible * infected
        return susceptible - new, infected + new - 0.1 * gamma * infected

    start = [np.float64(0.95), np.float64(0.05)]
    rates = [pm.Beta("beta", 5, 5), pm.Beta("gamma", 2, 8)]
    _, infected = pytensor.scan(step, None, start, rates, n_steps=500, return_updates=False)
    pm.Poisson("y", 100 * infected, observed=rng.poisson(12, 500))


def loop_hidden_markov(rng: Generator) -> None:
    def step(now: Any, past: Any, log_p: Any) -> Any:
        return now + pt.logsumexp(past[:, None] + log_p, axis=0)

    log_p = pt.log(pm.Dirichlet("transition", np.eye(3) * 3 + 1))
    emission = pm.Normal.dist(pm.Normal("mu", [-1, 0, 1]), 1)
    evidence = pm.logp(emission, rng.normal(size=(500, 1)))
    forward = pytensor.scan(step, evidence[1:], evidence[0], log_p, return_updates=False)
    pm.Potential("fit", pt.logsumexp(forward[-1]))


def loop_kalman(rng: Generator) -> None:
    states, seen = 4, 2
    design = rng.normal(size=(seen, states))

    def step(y: Any, mean: Any, cov: Any, move: Any, noise: Any) -> Any:
        error = y - design @ mean
        chol = pt.linalg.cholesky(design @ cov @ design.T + np.eye(seen))
        gain = pt.linalg.cho_solve((chol, True), design @ cov).T
        white = pt.linalg.solve_triangular(chol, error, lower=True)
        cov = move @ (cov - gain @ design @ cov) @ move.T + noise * np.eye(states)
        return move @ (mean + gain @ error), cov, -white @ white / 2 - pt.log(pt.diag(chol)).sum()

    free = [pm.Normal("move", 0.5 * np.eye(states), 0.1), pm.HalfNormal("noise")]
    start = [pt.zeros(states), pt.eye(states), None]
    data = pt.constant(rng.normal(size=(500, seen)))
    pm.Potential("fit", pytensor.scan(step, data, start, free, return_updates=False)[2].sum())


def loop_structural(rng: Generator) -> None:
    # This import takes seconds and memory, which the other models' processes can do without.
    from pymc_extras.statespace import structural

    parts = structural.LevelTrend(order=2) + structural.TimeSeasonality(4, name="season")
    space = (parts + structural.MeasurementError(name="obs")).build(verbose=False)
    pm.modelcontext(None).add_coords(space.coords)
    for name in space.param_names:
        dims = space.param_dims.get(name)
        if name == "P0":
            pm.Deterministic(name, pt.eye(space.k_states), dims=dims)
        else:
            (pm.HalfNormal if name.startswith("sigma") else pm.Normal)(name, dims=dims)
    days = pd.date_range("2020-01-01", periods=200, freq="D")
    space.build_statespace_graph(pd.DataFrame(rng.normal(size=200).cumsum(), days))


WORKLOADS: dict[str, Callable[[Generator], None]] = {
    "varying_slopes_small": partial(varying_slopes, rows=900, groups=85),
    "varying_slopes_large": partial(varying_slopes, rows=20000, groups=500),
    **{
        body.__name__: body
        for body in (
            logistic,
            negative_binomial,
            mixture,
            covariance,
            gaussian_process,
            loop_garch,
            loop_epidemic,
            loop_hidden_markov,
            loop_kalman,
            loop_structural,
        )
    },
}


def build(name: str) -> tuple[Any, Any, np.ndarray]:
    """Return a flat input, the model's log density in terms of it, and a point."""
    rng = np.random.default_rng(0)
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        with pm.Model() as model:
            (WORKLOADS | WIDER)[name](rng)
        model = freeze_dims_and_data(model)
        start = model.initial_point(random_seed=0)
    [logp], flat = pm.pytensorf.join_nonshared_inputs(start, [model.logp()], model.value_vars)
    point = DictToArrayBijection.map({v.name: start[v.name] for v in model.value_vars}).data
    return flat, logp, point + 0.05 * rng.normal(size=point.shape)
