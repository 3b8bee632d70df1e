"""Twenty further models, for ``pymc_models.py --wider``: how far the tunings carry."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.random import Generator

WIDER: dict[str, Callable[[Generator], None]] = {}


def workload(body: Callable[[Generator], None]) -> Callable[[Generator], None]:
    WIDER[body.__name__] = body
    return body


def predictor(rng: Generator, rows: int, *shape: int) -> Any:
    return rng.normal(size=(rows, shape[0])) @ pm.Normal("beta", shape=shape)


def by_group(rng: Generator, name: str, rows: int, groups: int) -> Any:
    return pm.Normal(name, shape=groups)[rng.integers(groups, size=rows)]


def scan(*arguments: Any, **options: Any) -> Any:
    return pytensor.scan(*arguments, return_updates=False, **options)


@workload
def eight_schools(rng: Generator) -> None:
    effects = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=8)
    pm.Normal("y", effects, rng.uniform(9, 18, 8), observed=10 * rng.normal(size=8))


@workload
def item_response(rng: Generator) -> None:
    item = rng.integers(40, size=6000)
    gap = by_group(rng, "ability", 6000, 300) - pm.Normal("difficulty", shape=40)[item]
    eta = pm.LogNormal("slope", shape=40)[item] * gap
    pm.Bernoulli("y", logit_p=eta, observed=rng.integers(2, size=6000))


@workload
def crossed_effects(rng: Generator) -> None:
    mu = by_group(rng, "a", 10000, 200) + by_group(rng, "b", 10000, 30) + predictor(rng, 10000, 3)
    pm.Normal("y", mu, pm.HalfNormal("s"), observed=rng.normal(size=10000))


@workload
def grouped_counts(rng: Generator) -> None:
    rate = pt.exp(by_group(rng, "a", 2500, 50) + predictor(rng, 2500, 6))
    pm.Poisson("y", rate, observed=rng.poisson(3, 2500))


@workload
def robust(rng: Generator) -> None:
    nu, sigma = pm.Gamma("nu", 2, 0.1), pm.HalfNormal("s")
    pm.StudentT("y", nu, mu=predictor(rng, 1500, 8), sigma=sigma, observed=rng.normal(size=1500))


@workload
def categorical(rng: Generator) -> None:
    pm.Categorical("y", logit_p=predictor(rng, 1500, 6, 4), observed=rng.integers(4, size=1500))


@workload
def ordinal(rng: Generator) -> None:
    start = np.array([-1.0, 0, 1])
    cuts = pm.Normal("cuts", start, transform=pm.distributions.transforms.ordered, initval=start)
    grades = rng.integers(4, size=1200)
    pm.OrderedLogistic("y", predictor(rng, 1200, 3), cuts, observed=grades, compute_p=False)


@workload
def proportions(rng: Generator) -> None:
    mu = pt.sigmoid(predictor(rng, 1000, 3))
    pm.Beta("y", mu=mu, nu=pm.Gamma("nu", 4, 1), observed=rng.beta(2, 3, 1000))


@workload
def probit(rng: Generator) -> None:
    p = pm.math.invprobit(0.3 * predictor(rng, 4000, 10))
    pm.Bernoulli("y", p, observed=rng.integers(2, size=4000))


@workload
def zero_inflated(rng: Generator) -> None:
    rate = pt.exp(predictor(rng, 3000, 4))
    pm.ZeroInflatedPoisson("y", pm.Beta("psi", 2, 2), rate, observed=rng.poisson(2, 3000))


@workload
def survival(rng: Generator) -> None:
    times = pm.Weibull.dist(pm.Gamma("shape", 2, 1), pt.exp(predictor(rng, 2000, 4)))
    pm.Censored("y", times, None, 2.0, observed=np.minimum(1.5 * rng.weibull(2, 2000), 2))


@workload
def heavy_components(rng: Generator) -> None:
    parts = pm.StudentT.dist(4, mu=pm.Normal("mu", np.arange(5)), sigma=pm.HalfNormal("s", shape=5))
    pm.Mixture("y", pm.Dirichlet("w", np.ones(5)), parts, observed=rng.normal(size=1500))


@workload
def volatility(rng: Generator) -> None:
    step = pm.Exponential("step", 10)
    level = pm.GaussianRandomWalk("level", sigma=step, init_dist=pm.Normal.dist(), steps=999)
    nu = pm.Exponential("nu", 0.1)
    pm.StudentT("y", nu, lam=pt.exp(-2 * level), observed=rng.normal(size=1000))


@workload
def multivariate_student(rng: Generator) -> None:
    chol, _, _ = pm.LKJCholeskyCov("cov", n=8, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvStudentT(
        "y", 5, mu=pm.Normal("mu", shape=8), chol=chol, observed=rng.normal(size=(400, 8))
    )


@workload
def latent_process(rng: Generator) -> None:
    kernel = pm.HalfNormal("eta") ** 2 * pm.gp.cov.ExpQuad(2, pm.Gamma("ls", 2, 4, shape=2))
    f = pm.gp.Latent(cov_func=kernel).prior("f", rng.uniform(0, 10, (80, 2)))
    pm.Bernoulli("y", logit_p=f, observed=rng.integers(2, size=80))


@workload
def loop_arma(rng: Generator) -> None:
    def step(now: Any, before: Any, error: Any, phi: Any, theta: Any) -> Any:
        return now - phi * before - theta * error

    y = pt.constant(rng.normal(size=800))
    free = [pm.Uniform("phi", -1, 1), pm.Normal("theta", 0, 0.3)]
    errors = scan(step, [y[1:], y[:-1]], [np.float64(0)], free)
    pm.Potential("fit", pm.logp(pm.Normal.dist(0, pm.HalfNormal("s")), errors).sum())


@workload
def loop_predators(rng: Generator) -> None:
    def step(x: Any, y: Any, p: Any) -> Any:
        return x + 0.02 * x * (p[0] - p[1] * y), y + 0.02 * y * (p[2] * x - p[3])

    start, rates = [np.float64(1.5), np.float64(0.7)], pm.LogNormal("p", 0, 0.2, shape=4)
    sizes = pt.stack(scan(step, None, start, [rates], n_steps=400))
    pm.LogNormal("y", pt.log(sizes), pm.HalfNormal("s"), observed=rng.lognormal(size=(2, 400)))


@workload
def loop_learning(rng: Generator) -> None:
    def step(action: Any, reward: Any, values: Any, rate: Any) -> Any:
        return values[action].inc(rate * (reward - values[action]))

    actions, rewards = rng.integers(2, size=(2, 300))
    trials, start = [pt.constant(actions), pt.constant(1.0 * rewards)], pt.constant(np.full(2, 0.5))
    values = scan(step, trials, [start], [pm.Beta("rate", 1, 1)])[:-1]
    eta = pm.HalfNormal("beta") * (values[:, 1] - values[:, 0])
    pm.Bernoulli("y", logit_p=eta, observed=actions[1:])


@workload
def loop_scaled_forward(rng: Generator) -> None:
    def step(evidence: Any, belief: Any, transition: Any) -> Any:
        joint = (belief @ transition) * evidence
        return joint / joint.sum(), pt.log(joint.sum())

    emission = pm.Poisson.dist(pm.Gamma("rate", 2 * np.arange(1.0, 6), 1))
    evidence = pt.exp(pm.logp(emission, rng.poisson(5, (400, 1))))
    transition = pm.Dirichlet("transition", np.eye(5) * 3 + 1)
    pm.Potential("fit", scan(step, evidence, [pt.ones(5) / 5, None], transition)[1].sum())


@workload
def loop_sarima(rng: Generator) -> None:
    from pymc_extras.statespace import BayesianSARIMAX  # Slow, so only where it is used.

    space = BayesianSARIMAX(order=(2, 0, 1), verbose=False)
    pm.modelcontext(None).add_coords(space.coords)
    for name in space.param_names:
        prior = pm.HalfNormal if name.startswith("sigma") else pm.Normal
        prior(name, sigma=0.2, dims=space.param_dims.get(name))
    days = pd.date_range("2020-01-01", periods=200, freq="D")
    space.build_statespace_graph(pd.DataFrame(rng.normal(size=200), days))
